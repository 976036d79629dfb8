import numpy as np
import pytest

import gradatim as gd


@pytest.mark.parametrize("rows", [3, 5000])
def test_small_and_large_eager_operators_match_the_closed_form(rows, rng):
    values, w = rng.normal(size=(3, rows)).T, rng.normal(size=(3, 7))
    x = gd.to_tensor(values.T, stop_gradient=False)
    u = gd.tanh(x.T @ w)
    (slope,) = gd.grad(u, x, create_graph=True)
    (bend,) = gd.grad(slope[0], x)
    y = np.tanh(values @ w)
    np.testing.assert_allclose(slope.numpy().T, (1 - y * y) @ w.T, atol=1e-13)
    np.testing.assert_allclose(bend.numpy().T, (-2 * y * (1 - y * y) * w[0]) @ w.T, atol=1e-13)


def test_the_branch_not_taken_stays_out_of_a_large_second_derivative():
    values = np.linspace(-1, 1, 20_000)
    t = gd.to_tensor(values, stop_gradient=False)
    (first,) = gd.grad(gd.where(t > 0, gd.sqrt(t), t * t), t, create_graph=True)
    want = np.where(values > 0, -0.25 * np.abs(values) ** -1.5, 2)
    np.testing.assert_allclose(gd.grad(first, t)[0], want, rtol=1e-13)


def test_a_large_operator_that_detaches_keeps_its_cut():
    values = np.linspace(-1, 1, 20_000)
    x = gd.to_tensor(values, stop_gradient=False)
    y = gd.operator(lambda x: gd.sin(x.detach()) * x)(x)
    np.testing.assert_allclose(y.numpy(), np.sin(values) * values, rtol=1e-14)
    np.testing.assert_allclose(gd.grad(y, x)[0], np.sin(values), rtol=1e-14)
