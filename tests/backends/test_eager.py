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


def test_a_large_backward_step_passes_its_cotangent_on_without_a_copy(rng):
    x, bias = gd.variable(rng.normal(size=(3000, 4))), gd.variable(rng.normal(size=4))
    seed = gd.to_tensor(rng.normal(size=(3000, 4)))
    for_x, for_bias = gd.grad(x + bias, [x, bias], seed)
    assert for_x._value is seed._value
    np.testing.assert_allclose(for_bias, seed.numpy().sum(0), rtol=1e-12)


def test_large_results_may_be_views_repeats_and_constants(rng):
    @gd.operator
    def several(x, y, unused):
        z = gd.exp(x)
        return (
            z.T,
            z,
            z[1:, 0],
            gd.broadcast_to(z.sum(0), x.shape),
            z,
            y[::2],
            gd.ones(3),
            z.ravel(),
        )

    x, y = rng.normal(size=(3000, 4)), rng.normal(size=6)
    z = np.exp(x)
    want = z.T, z, z[1:, 0], np.broadcast_to(z.sum(0), x.shape), z, y[::2], np.ones(3), z.ravel()
    found = several(x, y, y)
    for result, expected in zip(found, want, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-12)
    found[1][0, 0] = -1
    assert found[0][0, 0] == found[4][0, 0] == found[7][0] > 0


def test_the_rows_not_taken_stay_out_of_a_large_product(rng):
    values, weights = rng.normal(size=(3000, 4)), rng.normal(size=(4, 5))
    values[0] = np.nan
    x, w = gd.variable(values), gd.variable(weights)
    for_x, for_w = gd.grad(gd.tanh(x @ w)[1:, :2], [x, w])
    slopes = np.pad(np.cosh(values[1:] @ weights[:, :2]) ** -2, ((0, 0), (0, 3)))
    np.testing.assert_allclose(for_x, np.pad(slopes @ weights.T, ((1, 0), (0, 0))), atol=1e-13)
    np.testing.assert_allclose(for_w, values[1:].T @ slopes, atol=1e-11)


def test_many_passes_over_middling_arrays_match_the_closed_form():
    values = np.linspace(-2, 2, 2000)
    x = gd.variable(values)
    derivative = gd.tanh(x)
    for _ in range(4):
        (derivative,) = gd.grad(derivative, x, create_graph=True)
    t = np.tanh(values)
    np.testing.assert_allclose(
        derivative.numpy(), 8 * t * (1 - t * t) * (2 - 3 * t * t), atol=1e-13
    )


LAYOUTS = {
    "plain": lambda xp, x: x,
    "rotated": lambda xp, x: xp.permute_dims(xp.reshape(x, (34, 36, 32)), (2, 0, 1)),
    "rotated back": lambda xp, x: xp.permute_dims(xp.reshape(x, (36, 32, 34)), (1, 2, 0)),
    "repeated": lambda xp, x: xp.broadcast_to(x[:, :1], x.shape),
    "one entry": lambda xp, x: xp.broadcast_to(x[0, 0, 0], x.shape),
    "all at once": lambda xp, x: xp.broadcast_to(
        xp.permute_dims(xp.reshape(x, (17, 72, 32))[:1, ::-2], (2, 0, 1)), x.shape
    ),
}


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", ["plain", "rotated", "repeated"])
def test_large_operands_may_lie_in_any_order(first, second, rng):
    values = rng.normal(size=(2, 32, 34, 36))
    x, y = (gd.variable(v) for v in values)
    a, b = LAYOUTS[first](gd, x), LAYOUTS[second](gd, y)
    u, v = LAYOUTS[first](np, values[0]), LAYOUTS[second](np, values[1])
    result = gd.sin(a * b)
    np.testing.assert_allclose(result.numpy(), np.sin(u * v), atol=1e-15)
    np.testing.assert_allclose(result.sum(1).numpy(), np.sin(u * v).sum(1), atol=1e-13)
    for_a, for_b = gd.grad(result.sum(), [a, b])
    np.testing.assert_allclose(for_a, np.cos(u * v) * v, atol=1e-14)
    np.testing.assert_allclose(for_b, np.cos(u * v) * u, atol=1e-14)


def test_transposed_products_serve_changing_sizes(rng):
    for rows in (190, 200, 210, 220, 192, 180):
        values, weights = rng.normal(size=(192, rows)), rng.normal(size=(180, 192)) / 14
        x, w = gd.variable(values), gd.variable(weights)
        for_x, for_w = gd.grad(gd.sin(x.T @ w.T).sum(), [x, w])
        slopes = np.cos(weights @ values)
        np.testing.assert_allclose(for_x, weights.T @ slopes, atol=1e-12)
        np.testing.assert_allclose(for_w, slopes @ values.T, atol=1e-11)


def test_a_result_that_repeats_one_entry_can_be_written_to():
    x = gd.variable(np.ones((200, 200)))
    (slope,) = gd.grad((3 * x).sum(), x)
    slope[0, 1] = 5
    assert slope.numpy().sum() == 3 * x.size + 2
