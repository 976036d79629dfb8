"""A write gives a tensor a new value. It goes through views, and corrupts nothing saved."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd

X = np.arange(1.0, 7.0).reshape(2, 3)

WRITES = [
    "x[0] = 5",
    "x[0][1] = 5",
    "x[:, ::-2] = x[:, :2] * 2",
    "x[..., None][1, 2] = 5",
    "x.T[0] = [7, 8]",
    "x.T[1:][0][1] = 5",
    "x.reshape(-1)[4] = 5",
    "x[0] += 1",
    "x[1][1:] *= x[0][:2]",
    "x -= x[0]",
    "x /= 4",
    "x **= 2",
    "x @= np.eye(3)[::-1]",
    "row = x[1]; row += 1",
    "a, b = x[0], x[1]; a[0] = 7; b[1] = 8",
    "a, b = x[0], x[:, 1]; a += 7; b += 8",
    "for row in x: row *= 2",
    "x[:0] = 5",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_does_what_it_does_in_numpy(mode, statement):
    def write(x):
        exec(statement, {"x": x, "np": np})

    expected, tensor = X.copy(), gd.to_tensor(X)
    write(expected)
    mode(lambda: write(tensor))()
    assert_array_equal(tensor, expected)


def test_a_write_is_differentiated(mode):
    def f(x, v):
        x, v = (gd.to_tensor(a, stop_gradient=False) for a in (x, v))
        h = x * 2
        h[0][1:] = v * v
        h[1] *= v
        return gd.grad(h, [x, v])

    for_x, for_v = mode(f)(X, np.array(3.0))
    assert_allclose(for_x, [[2, 0, 0], [6, 6, 6]])
    assert_allclose(for_v, 12 + 30)


def test_an_entry_that_was_overwritten_gives_no_nan(mode):
    def f(x):
        x.stop_gradient = False
        root = gd.sqrt(x)
        root[0] = 0.0
        return gd.grad(root, x)[0]

    assert_allclose(mode(f)(np.array([-1.0, 4.0])), [0, 0.25])


def test_a_write_leaves_saved_values_whole(mode):
    def f(x):
        x = gd.to_tensor(x, stop_gradient=False)
        h = gd.exp(x)
        y = h * x
        h[...] = 0
        with gd.no_grad():
            x += 1
        return gd.grad(y, x)[0]

    assert_allclose(mode(f)(X), np.exp(X) * (X + 1))


@pytest.mark.parametrize("statement", ["x[0] = 1", "x[0][1] = 1", "x += 1", "x.copy_(1)"])
def test_a_leaf_that_needs_a_gradient_is_written_only_under_no_grad(mode, statement):
    x = gd.to_tensor(X, stop_gradient=False)

    def write():
        exec(statement, {"x": x})

    with pytest.raises(RuntimeError, match="no_grad"):
        mode(write)()
    assert_array_equal(x.numpy(), X)
    mode(gd.no_grad()(write))()
    assert x.is_leaf and x.requires_grad and (x.numpy() != X).any()
    (x * x).backward()
    assert_array_equal(x.grad, 2 * x.numpy())


def test_copy_keeps_shape_and_dtype():
    x = gd.zeros((2, 3), "float32")
    assert x.copy_(X[0]) is x
    assert_array_equal(x.numpy(), X[[0, 0]].astype("float32"), strict=True)


def test_copies_and_detached_tensors_are_not_views():
    x = gd.to_tensor(X)
    for other in (x.detach(), gd.to_tensor(x), gd.asarray(x, copy=True), +x, x.astype(x.dtype)):
        other[0] = 0
    assert_array_equal(x, X)


def test_a_history_that_was_set_aside_does_not_return_for_a_new_value():
    x = gd.to_tensor(X, stop_gradient=False)
    h = x * 2
    h.stop_gradient = True
    h[0] = 0
    h.stop_gradient = False
    assert h.is_leaf


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x[0] = [1, 2]", ValueError),
        ("x[2] = 1", IndexError),
        ("x += np.ones((2, 2, 3), int)", ValueError),
        ("x += 0.5", TypeError),
        ("x /= 2", TypeError),
        ("x.copy_(np.ones(4))", ValueError),
        ("x[0] = None", TypeError),
    ],
)
def test_a_write_that_does_not_fit_changes_nothing(statement, error):
    x = gd.to_tensor(X, "int64")
    with pytest.raises(error):
        exec(statement, {"x": x, "np": np})
    assert_array_equal(x, X)
