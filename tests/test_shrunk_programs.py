"""Faults that the random programs found, each at its smallest and with its right value."""

import numpy as np
from operator_harness.executions import EXECUTIONS

import gradatim as gd

X = np.array([[0.3, -0.8], [0.5, 0.1], [-0.4, 0.9]])


def leaf(x):
    return gd.to_tensor(x, stop_gradient=False)


def test_a_program_with_taylor_coefficients_of_an_activation_can_be_saved():
    found = EXECUTIONS["saved"].run(lambda x: gd.func.taylor(gd.sin, x, 2), X)
    np.testing.assert_allclose(found, [np.sin(X), np.cos(X), -np.sin(X)], rtol=1e-15)


def test_a_gradient_that_is_zero_still_depends_on_its_seed(mode):
    def f(x, seed):
        x, seed = leaf(x), leaf(seed)
        (constant,) = gd.grad(2 * x, x, create_graph=True)
        (zero,) = gd.grad(constant, x, seed, create_graph=True)
        return gd.grad(zero, seed)[0]

    np.testing.assert_array_equal(mode(f)(X, X).numpy(), np.zeros((3, 2)), strict=True)


def test_a_weight_made_of_sizes_gives_the_bits_of_its_constant(rng):
    def program(x, w):
        x, w = gd.variable(x), gd.variable(w)
        slopes = gd.func.vmap(gd.func.grad(lambda row: gd.sum(gd.tanh(row @ w))))(x)
        (curvature,) = gd.grad(slopes.sum() - slopes.mean(), x, create_graph=True)
        return gd.grad(curvature, w)[0]

    w, compiled = rng.normal(size=(3, 1)), gd.jit(program)
    for rows in (5, 7, 11, 13, 30):
        x = rng.normal(size=(rows, 3))
        assert compiled(x, w).tolist() == gd.jit(program)(x, w).tolist()
