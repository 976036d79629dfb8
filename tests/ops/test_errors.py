"""Bad input raises an ordinary error that names the operator and the shapes."""

import numpy as np
import pytest

import gradatim as gd

BAD_CALLS = [
    ("x + x.T", ValueError, r"add.*\(2, 3\).*\(3, 2\)"),
    ("x < x.T", ValueError, r"less.*\(2, 3\).*\(3, 2\)"),
    ("gd.where(x > 0, x.T, 0)", ValueError, r"where.*\(2, 3\).*\(3, 2\)"),
    ("x @ x", ValueError, r"matmul.*\(2, 3\) and \(2, 3\)"),
    ("x @ 2", ValueError, r"matmul.*\(\)"),
    ("x + 'text'", TypeError, "str"),
    ("x & x", TypeError, "bitwise_and.*float64"),
    ("-(x > 0)", TypeError, "neg.*bool"),
    ("x.astype('int64') ** -1", ValueError, "pow.*negative"),
    ("x.astype('float16')", TypeError, "float16"),
    ("x.sum(axis=2)", ValueError, "sum.*axis 2"),
    ("x.mean(axis=(0, -2))", ValueError, "mean.*repeated"),
    ("x.sum(axis=0.5)", TypeError, "integer"),
    ("x.reshape(4, -1)", ValueError, r"reshape.*\(2, 3\).*\(4, -1\)"),
    ("x.reshape(-1, -1)", ValueError, "reshape"),
    ("x.reshape(2.0, 3)", TypeError, "reshape.*integers"),
    ("gd.permute_dims(x, (0,))", ValueError, r"permute_dims.*\(2, 3\)"),
    ("gd.matrix_transpose(x[0])", ValueError, r"matrix_transpose.*\(3,\)"),
    ("gd.squeeze(x, 0)", ValueError, r"squeeze.*\(2, 3\)"),
    ("gd.expand_dims(x, 3)", ValueError, "expand_dims.*axis 3"),
    ("gd.broadcast_to(x, (3,))", ValueError, r"broadcast_to.*\(2, 3\).*\(3,\)"),
    ("gd.concat([x, x.T])", ValueError, r"concat.*\(2, 3\), \(3, 2\)"),
    ("gd.concat([])", ValueError, "concat.*at least one"),
    ("gd.stack([x, x[0]])", ValueError, r"stack.*\(2, 3\), \(3,\)"),
    ("gd.zeros(-1)", ValueError, r"\(-1,\)"),
    ("x.sum(True)", TypeError, "sum.*axis.*True"),
    ("gd.zeros((2, True))", TypeError, "zeros.*integers"),
    ("gd.repeat(x, 10**20)", MemoryError, "limit"),
    ("gd.repeat(x, [1, 10**20], axis=0)", MemoryError, "limit"),
    ("gd.repeat(x, [2**63 - 1, 2**63], axis=0)", MemoryError, "limit"),
    ("gd.repeat(x, -(10**20))", ValueError, "repeat.*negative"),
    ("gd.repeat(x, 2.0)", TypeError, "repeat.*integers"),
    ("gd.pad(x, 10**20)", MemoryError, "limit"),
    ("gd.pad(x, 10**13, 'reflect')", MemoryError, "limit"),
    ("gd.tril_indices(10**20)", MemoryError, "limit"),
    ("gd.array_split(x, 10**13)", RuntimeError, "array_split.*limit"),
    ("gd.roll(x, 0.5)", TypeError, "roll.*shift"),
    ("gd.round(x, 400)", ValueError, "round.*308"),
    ("gd.special.jv(10**20, x)", ValueError, "order"),
    ("x[2]", IndexError, r"2.*\(2, 3\)"),
    ("x[0, 0, 0]", IndexError, r"\(2, 3\)"),
    ("x[0.5]", IndexError, "float"),
    ("x[::0]", ValueError, "zero"),
    ("len(x[0, 0])", TypeError, "no axes"),
]


@pytest.mark.parametrize(("source", "error", "message"), BAD_CALLS)
def test_bad_input_is_named(mode, source, error, message):
    with pytest.raises(error, match=message):
        mode(lambda x: eval(source, {"gd": gd, "x": x}))(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("gd.tril(x, 10**20)", "x"),
        ("gd.triu(x, 10**20)", "0 * x"),
        ("gd.diagonal(x, -(10**20))", "x[0, :0]"),
        ("gd.roll(x, 6 * 10**20 + 1)", "np.roll(x, 1)"),
        ("x[:: 10**20, :: -(10**20)]", "x[:1, 2:]"),
        ("gd.pad(x[0], 10**5, 'reflect')", "np.pad(x[0], 10**5, 'reflect')"),
        ("gd.round(x * 1e300, 20)", "x * 1e300"),
    ],
)
def test_a_huge_argument_that_has_a_meaning_keeps_it(mode, source, expected):
    x = np.arange(6.0).reshape(2, 3)
    found = mode(lambda x: eval(source, {"gd": gd, "x": x}))(x)
    np.testing.assert_array_equal(found.numpy(), eval(expected, {"np": np, "x": x}), strict=True)
