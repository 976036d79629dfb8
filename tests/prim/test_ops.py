import numpy as np
import pytest
from static_programs import assert_close, assert_every_spelling_gives, names, run, variable

import gradatim as gd
from gradatim import primitives
from gradatim.prim import ops

A, B = np.array([[0.5, 2.0, 1.0], [3.0, 0.25, 1.5]]), np.array([[1.5, 2.0, 0.5], [1.0, 4.0, 2.0]])
CASES = {
    **{n: ([A], {}, getattr(np, n)(A)) for n in ["exp", "log", "sqrt", "sin", "cos", "tanh"]},
    **{
        n: ([A, B], {}, getattr(np, n)(A, B))
        for n in ["add", "pow", "equal", "not_equal", "less", "less_equal"]
    },
    "sub": ([A, B], {}, A - B),
    "mul": ([A, B], {}, A * B),
    "div": ([A, B], {}, A / B),
    "neg": ([A], {}, -A),
    "abs": ([A - 1], {}, np.abs(A - 1)),
    "sign": ([A - 1], {}, np.sign(A - 1)),
    "sech2": ([-20 * A], {}, np.cosh(20 * A) ** -2),
    "stop_gradient": ([A], {}, A),
    "logical_and": ([A > 1, B > 1], {}, (A > 1) & (B > 1)),
    "logical_or": ([A > 1, B > 1], {}, (A > 1) | (B > 1)),
    "logical_not": ([A > 1], {}, A <= 1),
    "where": ([A > 1, A, B], {}, np.where(A > 1, A, B)),
    "convert": ([A], {"dtype": "int32"}, A.astype("int32")),
    "broadcast": ([A], {"shape": [2, 2, 3]}, np.stack([A, A])),
    "reshape": ([A], {"shape": (3, 2)}, A.reshape(3, 2)),
    "permute": ([A], {"axes": (1, 0)}, A.T),
    "slice": ([A], {"window": ((1, 2, -1), (0, 2, 2))}, A[::-1, ::2]),
    "pad": ([A[0]], {"window": ((4, 3, -2),), "shape": (6,)}, [1, 0, 2, 0, 0.5, 0]),
    "concat": ([A, B], {"axis": 1}, np.hstack([A, B])),
    "sum": ([A > 2], {"axes": (1,)}, [False, True]),
    "contract": ([A, B], {"left": (-1, 1), "right": (-1, 0)}, B.T @ A),
}


def test_every_primitive_is_offered():
    assert set(ops.__all__) == primitives.BY_NAME.keys() - {"fit_p", "size_p"}
    for name in ops.__all__:
        with pytest.raises(TypeError, match=f"{name} takes .* operands and the keywords"):
            getattr(ops, name)(A, unknown=0)


@pytest.mark.parametrize("name", CASES)
def test_a_primitive_matches_numpy_eagerly_in_a_program_and_from_a_file(name, tmp_path):
    arrays, params, expected = CASES[name]
    function, feed = getattr(ops, f"{name}_p"), dict(zip("abc", arrays, strict=False))
    assert_close([function(*arrays, **params).numpy()], [expected])
    with gd.static.program_guard(gd.static.Program()) as program:
        y = function(*[gd.static.data(k, x.shape, x.dtype) for k, x in feed.items()], **params)
    assert names(program) == [f"{name}_p"] * (name != "stop_gradient")
    assert_every_spelling_gives(program, [y], [expected], **feed)
    gd.static.save(program, tmp_path / "program", [y])
    assert_close(run(*gd.static.load(tmp_path / "program"), **feed), [expected])


def test_primitives_can_be_differentiated(program, switch):
    x = variable("x", [None, 3])
    found = gd.static.gradients(ops.mul_p(ops.sin_p(x), ops.stop_gradient_p(x)), x)
    assert_every_spelling_gives(program, found, [np.cos(A) * A], x=A)


def test_primitives_neither_broadcast_nor_guess():
    with pytest.raises(TypeError, match=r"add_p.*one type"):
        ops.add_p(A, A[0])
    with pytest.raises(TypeError, match="add_p takes 2 operands"):
        ops.add_p(A)
    with pytest.raises(TypeError, match=r"keywords \['axes'\]"):
        ops.sum_p(A, axis=0)
