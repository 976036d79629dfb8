"""In reverse mode, NaN in a branch that isn't taken gets past no primitive that mixes entries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

GOOD = np.diag([2.0, 3, 4, 5]) + 0.1

ON_MATRICES = {
    "cholesky": gd.linalg.cholesky,
    "inv": gd.linalg.inv,
    "eigvalsh": gd.linalg.eigvalsh,
    "slogdet": lambda a: gd.linalg.slogdet(a).logabsdet,
    "svd": lambda a: gd.linalg.svd(a).U,
    "expm": gd.linalg.expm,
    "matmul": lambda a: a @ a,
    "einsum": lambda a: gd.einsum("...ij,...ji->...", a, a),
    "cumprod": lambda a: gd.cumprod(gd.tile(a, 9), -1),
    "fft": lambda a: gd.fft.irfft(gd.fft.rfft(a)),
    "norm": gd.linalg.matrix_norm,
}


def two_orders(loss, x):
    x = gd.to_tensor(x, stop_gradient=False)
    (first,) = gd.grad(loss(x), x, create_graph=True)
    return gd.stack([first, *gd.grad(gd.sum(first * first), x)]).detach()


@pytest.mark.parametrize("mode", ["eager", "numpy"], indirect=True)
@pytest.mark.parametrize("name", ON_MATRICES)
def test_a_matrix_not_taken_gets_zeros_and_spoils_no_other(mode, name):
    def squares(x):
        return ON_MATRICES[name](gd.sqrt(x)) ** 2

    def guarded(x):
        y, taken = squares(x), x[..., 0, 0] > 0
        return gd.sum(gd.where(taken[(..., *[None] * (y.ndim - taken.ndim))], y, 0))

    run = mode(lambda x: two_orders(guarded, x))
    unguarded = two_orders(lambda x: gd.sum(squares(x)), GOOD).numpy()
    found = run(np.stack([GOOD, -GOOD])).numpy()
    assert_allclose(found[:, 0], unguarded, rtol=1e-9, atol=1e-12)
    assert not found[:, 1].any()
    assert not run(-GOOD).numpy().any()


def test_a_row_not_taken_adds_nothing_to_the_gradient_of_a_weight(mode, rng):
    x, w, v = rng.normal(size=(50, 2)), rng.normal(size=(2, 5)), rng.normal(size=(5, 3))

    def gradients(x, w, v):
        x, w, v = inputs = [gd.to_tensor(a, stop_gradient=False) for a in (x, w, v)]
        y = gd.tanh(gd.log(x) @ w) @ v
        return gd.grad(gd.sum(gd.where(gd.all(x > 0, axis=1, keepdims=True), y, 0)), inputs)

    taken = (x > 0).all(axis=1)
    hidden = np.tanh(np.log(x[taken]) @ w)
    back = (1 - hidden**2) * v.sum(axis=1)
    for_x = np.zeros_like(x)
    for_x[taken] = back @ w.T / x[taken]
    expected = for_x, np.log(x[taken]).T @ back, np.outer(hidden.sum(axis=0), np.ones(3))
    for found, right in zip(mode(gradients)(x, w, v), expected, strict=True):
        assert_allclose(found.numpy(), right, rtol=1e-9)


def test_nan_in_a_matrix_that_is_taken_still_shows(mode):
    def loss(x):
        return gd.sum(gd.where(np.eye(4, dtype=bool), gd.linalg.cholesky(x), 0))

    assert np.isnan(mode(lambda x: two_orders(loss, x))(-GOOD).numpy()).all()


@pytest.mark.parametrize("length", [4, 100])
def test_running_sums_that_are_not_taken_add_nothing_to_the_gradient(length, mode):
    def clipped(x):
        return gd.clip(gd.cumulative_sum(x), 0, 2.5).sum()

    gradient = mode(gd.func.grad(clipped))(np.ones(length))
    np.testing.assert_array_equal(gradient, [2, 1] + [0] * (length - 2))


def test_a_long_running_sum_hides_the_slopes_past_the_last_entry_taken(mode):
    def first_two(x):
        return gd.where(gd.arange(100) < 2, gd.cumulative_sum(gd.sqrt(x)), 0).sum()

    gradient = mode(gd.func.grad(first_two))(np.array([1.0, 1.0] + [0.0] * 98))
    np.testing.assert_array_equal(gradient, [1, 0.5] + [0] * 98)


def test_a_laplacian_loss_holds_outside_the_support_of_a_factor(mode, rng):
    points, w = rng.uniform(-1, 1, (40, 2)), np.array([0.3, -0.7])

    def gradients(points, w, radius, factor):
        x, w, radius = map(gd.variable, (points, w, radius))
        u = factor(radius - gd.sum(x * x, axis=1)) ** 1.5 * gd.tanh(x @ w)
        return gd.grad(gd.sum(gd.calculus.laplacian(u, x) ** 2), [w, radius])

    inside = (points**2).sum(axis=1) < 1
    assert not inside.all()
    expected = gradients(points[inside], w, 1.0, gd.positive)
    found = mode(lambda *args: gradients(*args, gd.nn.functional.relu))(points, w, np.array(1.0))
    for actual, right in zip(found, expected, strict=True):
        assert_allclose(actual.numpy(), right.numpy(), rtol=1e-9)


def test_an_infinite_slope_does_not_meet_a_mixed_derivative_that_vanishes(mode):
    def slope_in_time(points):
        x = gd.variable(points)
        u_x = gd.calculus.partial(x[:, 0] ** 2 + x[:, 1] ** 2, x, 0)
        return gd.calculus.partial(gd.sqrt(u_x) + x[:, 1], x, 1).detach()

    assert mode(slope_in_time)(np.array([[0.0, 1], [0, 2], [1, 3]])).tolist() == [1, 1, 1]


@pytest.mark.parametrize("rows", [slice(0, 30), np.array([3, 4, 4, 20, 9])], ids=["slice", "list"])
def test_rows_that_indexing_leaves_out_add_nothing_to_the_gradient_of_a_weight(mode, rng, rows):
    x, w = rng.normal(size=(50, 2)), rng.normal(size=(2, 5))
    x[30:] = np.nan

    def gradient(x, w):
        return gd.func.grad(lambda w: gd.sum(gd.tanh(x @ w)[rows]))(w)

    expected = x[rows].T @ np.cosh(x[rows] @ w) ** -2
    assert_allclose(mode(gradient)(x, w).numpy(), expected, rtol=1e-9)


def test_nan_in_an_entry_that_is_read_still_shows(mode):
    gradient = mode(gd.func.grad(lambda x: gd.sum(gd.sqrt(x)[[0, 1, 1]])))(-np.ones(3))
    np.testing.assert_array_equal(gradient, [np.nan, np.nan, 0])
