"""A value that is computed twice has the same bits, or a maximum would lose its gradient."""

import numpy as np
import pytest

import gradatim as gd


def leaves(*arrays):
    return [gd.to_tensor(array, stop_gradient=False) for array in arrays]


def winners(values):
    return values == values.max(axis=0)


@pytest.fixture
def data(rng):
    return rng.normal(size=(1000, 40)), rng.normal(size=40)


def test_a_product_has_another_reader_in_the_second_pass(data):
    def gradient(x, w):
        x, w = leaves(x, w)
        return gd.grad(gd.sum(gd.max(x * w + x, axis=0) * (x * w)), x)[0]

    x, w = data
    want = winners(x * w + x) * (x * w).sum(axis=0) * (w + 1) + (x * w + x).max(axis=0) * w
    np.testing.assert_allclose(gd.jit(gradient)(x, w).numpy(), want, rtol=1e-9)


def test_an_operator_ends_in_a_maximum(data):
    x, w = leaves(*data)
    largest = gd.operator(lambda x, w: gd.max(x * w + x, axis=0, keepdims=True))
    (got,) = gd.grad(largest(x, w), x)
    x, w = data
    np.testing.assert_allclose(got.numpy(), winners(x * w + x) * (w + 1))


def test_a_range_of_a_comparison_with_a_maximum(rng):
    def function(x, w):
        (x,) = leaves(x)
        scaled = x * (x @ w)
        found = scaled + x == gd.max(scaled + x, axis=0)
        return found[:900], scaled, gd.grad(gd.sin(x), x)[0]

    x = rng.normal(size=(4000, 60))
    got, *_ = gd.jit(function)(x, np.eye(60))
    np.testing.assert_array_equal(got.numpy(), winners(x * x + x)[:900])


def test_a_product_over_two_axes_of_a_view_that_is_also_a_result(rng):
    def function(x, w):
        y = gd.sin(x)
        values = gd.einsum("nij,ijk->nk", y[:, :, 1:].mT, w)
        return y, gd.sum(values == gd.max(values, axis=0), axis=0)

    _, counts = gd.jit(function)(rng.normal(size=(500, 3, 5)), rng.normal(size=(4, 3, 30)))
    assert counts.tolist() == [1] * 30


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["tanh", "exp", "expm1", "sinh", "erf", "expit", "log1p"])
def test_a_function_is_rounded_alike_whatever_its_kernel_holds(name, dtype, rng):
    function = getattr(gd, name, None) or getattr(gd.special, name)

    def crowded(x):
        (x,) = leaves(x)
        y = function(x)
        return gd.log1p(y), y, gd.grad(y, x)[0], gd.cosh(x)

    x = rng.uniform(0, 2, 5000).astype(dtype)
    alone = gd.jit(lambda x: gd.log1p(function(x)))(x)
    np.testing.assert_array_equal(alone.numpy(), gd.jit(crowded)(x)[0].numpy())


def test_equal_products_cancel(rng):
    x, y = rng.normal(size=(2, 1000))
    assert not gd.jit(lambda a, b, c, d: a * b - c * d)(x, y, x.copy(), y.copy()).numpy().any()


def test_a_maximum_of_a_few_entries(rng):
    def gradient(x):
        (x,) = leaves(x)
        return gd.grad(gd.max(x[:, 0] * x[:, 0] - x[:, 1]), x, create_graph=True)[0]

    compiled = gd.jit(gradient)
    for x in rng.uniform(-1, 1, (40, 3, 2)):
        taken = winners(x[:, 0] ** 2 - x[:, 1])
        np.testing.assert_allclose(compiled(x).numpy(), np.c_[2 * x[:, 0] * taken, -1 * taken])
