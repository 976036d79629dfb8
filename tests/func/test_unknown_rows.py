"""In a static program each None is a size of its own, until the feeds show that two are equal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import func

A, B = np.random.default_rng(0).normal(size=(2, 5, 1))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda a, b: gd.grad(a**3, a, b)[0], 3 * A**2 * B),
        (lambda a, b: func.jvp(gd.sin, (a,), (b,))[1], np.cos(A) * B),
        (lambda a, b: func.vjp(gd.sin, a)[1](b)[0], np.cos(A) * B),
        (lambda a, b: func.vmap(gd.multiply)(a, b), A * B),
        (lambda a, b: gd.calculus.laplacian(b**3 * a**2, [a, b]), 2 * B**3 + 6 * B * A**2),
        (lambda a, b: gd.calculus.partial(b * a**3, a, 0, 0), 6 * A * B),
    ],
)
def test_two_feeds_share_their_rows(build, expected):
    with gd.static.program_guard(gd.static.Program()) as program:
        a, b = (gd.static.data(name, [None, 1]).requires_grad_() for name in "ab")
        result = build(a, b)
    executor = gd.static.Executor("numpy")
    assert_allclose(executor.run(program, {"a": A, "b": B}, [result])[0], expected)
    with pytest.raises(ValueError):
        executor.run(program, {"a": A, "b": B[:1]}, [result])
