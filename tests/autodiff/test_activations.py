"""Faà di Bruno's formula for whole activations, and the short way back through it."""

import mpmath
import numpy as np
import pytest

import gradatim as gd

ACTIVATIONS = {
    "tanh": lambda xp, z: xp.tanh(z),
    "logistic": lambda xp, z: (gd.nn.functional if xp is gd else xp).sigmoid(z),
    "silu": lambda xp, z: z / (1 + xp.exp(-z)),
    "gelu": lambda xp, z: z * (1 + xp.tanh(0.8 * (z + 0.04 * z * z * z))) / 2,
    "gaussian": lambda xp, z: xp.exp(-z * z),
    "the identity in disguise": lambda xp, z: -xp.log(xp.exp(-z)),
    "a pole": lambda xp, z: xp.log(3 + z * z),
    "two arguments": lambda xp, z: xp.sin(z) / (2 + xp.cos(z * z)),
}
WEIGHTS = [0.7, -0.4, 0.3, 1.1]


def field(xp, activation, x, y, w):
    inner = activation(xp, w[0] * x + w[1] * y + w[2])
    return activation(xp, w[3] * inner + x * y)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("orders", [(2, 0), (2, 2), (1, 2)])
def test_a_derivative_and_its_gradient_match_mpmath(name, orders):
    def gradient(x, y, w):
        x, y, w = (gd.to_tensor(a, stop_gradient=False) for a in (x, y, w))
        u = field(gd, ACTIVATIONS[name], x, y, w)
        for leaf in [x] * orders[0] + [y] * orders[1]:
            (u,) = gd.grad(u, leaf, create_graph=True)
        return u[0], gd.grad(u[0], w)[0]

    def exact(*extra):
        def u(x, y, *w):
            return field(mpmath, ACTIVATIONS[name], x, y, w)

        return float(mpmath.diff(u, (0.3, -0.6, *WEIGHTS), (*orders, *extra)))

    args = np.array([0.3, 1.0]), np.array([-0.6, 2.0]), np.array(WEIGHTS)
    value, slopes = gd.jit(gradient, backend="numpy")(*args)
    want = [exact(0, 0, 0, 0), *[exact(*unit) for unit in np.eye(4, dtype=int).tolist()]]
    np.testing.assert_allclose([value.item(), *slopes.numpy()], want, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", ["tanh", "logistic"])
def test_a_saturated_layer_keeps_the_digits_of_its_gradient(name):
    # The slope's derivatives come from those of the value, which is 1 to the last digit here.
    def inner(xp, x, w):
        return xp.exp(ACTIVATIONS[name](xp, w * x * x + 40))

    def gradient(x, w):
        x, w = gd.variable(x), gd.variable(w)
        u = inner(gd, x, w) * x
        for _ in range(3):
            (u,) = gd.grad(u, x, create_graph=True)
        return gd.grad(u[0], w)[0]

    with mpmath.workdps(80):
        want = float(mpmath.diff(lambda x, w: inner(mpmath, x, w) * x, (0.7, 1.3), (3, 1)))
    got = gd.jit(gradient)(np.array([0.7, 0.1]), np.array(1.3))
    np.testing.assert_allclose(got, want, rtol=1e-12)


def operations(activation):
    def step(x, first, second):
        x, *weights = (gd.to_tensor(a, stop_gradient=False) for a in (x, first, second))
        u = gd.sum(activation(gd, activation(gd, x @ weights[0]) @ weights[1]), axis=1)
        for _ in range(2):
            (du,) = gd.grad(u, x, create_graph=True)
            u = sum(gd.grad(du[:, i], x, create_graph=True)[0][:, i] for i in range(2))
        return gd.grad(gd.mean(u * u), weights)

    return len(gd.jit(step).program(np.ones((9, 2)), np.ones((2, 5)), np.ones((5, 5))).ops)


def test_an_activation_of_many_steps_costs_little_more_than_tanh():
    assert operations(ACTIVATIONS["gelu"]) < 1.6 * operations(ACTIVATIONS["tanh"])


def test_the_logarithm_of_a_tiny_field_keeps_its_derivatives_in_range():
    def step(x, w):
        x, w = (gd.to_tensor(a, stop_gradient=False) for a in (x, w))
        u = gd.log(gd.exp(w * x * x) @ gd.ones((1, 1), dtype="float32"))
        for _ in range(2):
            (u,) = gd.grad(u, x, create_graph=True)
        return gd.grad(u, w)[0]

    # The field is 1e-14, whose cube float32 can't hold. u is w x², so the answer is 2 a row.
    got = gd.jit(step)(np.ones((3, 1), "float32"), np.float32(-32))
    np.testing.assert_allclose(got, 6, rtol=1e-3)
