"""Cases that give a plausible wrong number, in every mode."""

import mpmath
import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import gradatim as gd


def leaf(value):
    return gd.to_tensor(value, stop_gradient=False)


def d(y, x, order=1, **options):
    for _ in range(order):
        (y,) = gd.grad(y, x, create_graph=True, **options)
    return y


class Square(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensor()[0] * gradient


def maximum(a, b):
    return gd.where(a > b, a, b)


def layer_norm(t):
    x = gd.stack([t, gd.ones_like(t), 3 * gd.ones_like(t)], axis=-1)
    centred = x - x.mean(axis=-1, keepdims=True)
    return (centred / gd.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5))[..., 0]


def written_twice(t):
    z = gd.zeros((2, *t.shape))
    z[0] = 2 * t
    z[0] = 3 * t
    return z[0] ** 2


def product_with_zeros(t):
    factors = gd.stack([2 + 0 * t, 3 + 0 * t, t, t])
    return factors[0] * factors[1] * factors[2] * factors[3]


HARD = {
    "zero powers": (lambda t: gd.sum(t[..., None] ** np.arange(3.0), axis=-1), 0, 2, 2),
    "constant powers": (lambda t: t**0.0 + t**1.0 + t**2.0 + t**9, 0, 2, 2),
    "factorial": (lambda t: 1 / t, 4, 6, 45 / 1024),
    "branch": (lambda t: gd.where(t > 0, gd.sqrt(t), t * t), -1, 2, 2),
    "branch under a function": (
        lambda t: gd.exp(gd.where(t > 0, gd.log(t), 2 * t)),
        -1,
        3,
        8 / np.e**2,
    ),
    "floor": (lambda t: maximum(gd.sqrt(t * t), 1e-10), 0, 1, 0),
    "product": (product_with_zeros, 0, 2, 12),
    "determinant": (lambda t: (1 + t) * (4 + t) - 4, 0, 1, 5),
    "softplus": (lambda t: gd.log(1 + gd.exp(t)), 0, 4, -1 / 8),
    "tail": (gd.tanh, 20, 2, -3.3986834042332711e-17),
    "far tail": (gd.tanh, -800, 3, 0),
    "statistics": (layer_norm, 0.5, 3, 0.23032518258030562),
    "last write": (written_twice, 1, 2, 18),
    "custom rule": (lambda t: Square.apply(Square.apply(t)), 3, 2, 108),
    "constant": (lambda t: 2 * t, 1, 2, 0),
    "kink": (gd.abs, 0, 1, 0),
}


@pytest.mark.parametrize("shape", [(), (5,)])
@pytest.mark.parametrize("name", HARD)
def test_hard_derivative(mode, name, shape):
    function, point, order, expected = HARD[name]

    def derivative(t):
        t = leaf(t)
        return d(function(t), t, order)

    result = mode(derivative)(np.full(shape, float(point)))
    assert_allclose(result.numpy(), np.full(shape, expected), rtol=1e-9)


def test_tanh_keeps_its_digits_at_every_order(mode):
    def derivatives(t):
        t = leaf(t)
        return [d(gd.tanh(t), t, order) for order in (1, 3, 5)]

    points = np.array([-30, -12, 1e-8, 0.4, 15, 40])
    with mpmath.workdps(120):
        expected = [[float(mpmath.diff(mpmath.tanh, t, n)) for t in points] for n in (1, 3, 5)]
    assert_allclose([r.numpy() for r in mode(derivatives)(points)], expected, rtol=1e-11)


def test_a_norm_at_zero_is_right_or_visibly_not(mode):
    def curvature(t):
        t = leaf(t)
        return d(gd.sqrt(gd.sum(gd.stack([t, 2 * t]) ** 2)) ** 2, t, 2)

    result = mode(curvature)(np.array(0.0)).item()
    assert result == 10 or np.isnan(result)


def test_equal_values_are_not_the_same_variable(mode):
    def gradients(points):
        x, twin = leaf(points), leaf(points)
        a, b = 2 * x, 2 * x
        return [
            d(a * b, a),
            d(x * x.detach(), x, 1),
            d(x * twin**2, twin, 2),
            d(d(a * b * b, b), a),
        ]

    x = np.array([1.0, 2.0, 3.0])
    assert_allclose([g.numpy() for g in mode(gradients)(x)], [2 * x, x, 2 * x, 4 * x])


def test_nested_derivatives_in_one_variable(mode):
    def outer(points):
        x = leaf(points)
        y = x + 0
        return d(d(y * (x - y), y), x)

    assert mode(outer)(np.array([1.0, 2.0])).tolist() == [-1, -1]


INTERACTING = {
    "centred": lambda xp, x: (x - x.mean(axis=0)) ** 3,
    "batch norm": lambda xp, x: x / ((x * x).mean(axis=0) + 1),
    "rolled": lambda xp, x: x * x * xp.concat([x[1:], x[:1]]),
    "reversed": lambda xp, x: x * x * x[::-1],
    "gram": lambda xp, x: (x @ x.T) ** 2,
    "square batch": lambda xp, x: x * x * x.T,
    "sum along the wrong axis": lambda xp, x: x * x * x.sum(axis=1),
    "squared total": lambda xp, x: x * x.sum() ** 2,
}


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_that_interact(mode, name, rng):
    def second(points):
        x = leaf(points)
        return d(d(INTERACTING[name](gd, x).sum(), x)[:, 0].sum(), x)[:, 1]

    symbols = np.array(sympy.symbols("x:4")).reshape(2, 2)
    total = INTERACTING[name](np, symbols).sum()
    first = sum(total.diff(s) for s in symbols[:, 0])
    x = rng.normal(size=(2, 2))
    at = dict(zip(symbols.flat, x.flat, strict=True))
    expected = [float(first.diff(s).subs(at)) for s in symbols[:, 1]]
    assert_allclose(mode(second)(x).numpy(), expected, rtol=1e-11, atol=1e-13)


def test_seeds_hooks_and_cuts(mode):
    def gradients(points):
        x = leaf(points)
        seeded = d(gd.grad(x**3, x, x * x, create_graph=True)[0], x)
        square = x * x
        cut = d(d(square * x**2, x, no_grad_vars=[square]), x)
        hooked = leaf(points)
        hooked.register_hook(lambda gradient: 2 * gradient)
        return seeded, cut, d(5 * hooked, hooked), d(hooked**3, hooked, 2)

    x = np.array([1.0, 2.0, 3.0])
    expected = [12 * x**3, 6 * x**2, 10 + 0 * x, 24 * x]
    assert_allclose([g.numpy() for g in mode(gradients)(x)], expected)


def test_the_branch_not_taken_spares_parameter_gradients(mode):
    def gradient(points, scale):
        x, w = leaf(points), leaf(scale)
        u = gd.where(x > 0, gd.sqrt(w * x), w * x * x)
        return gd.grad(d(u, x, 2).sum(), w)[0]

    assert mode(gradient)(np.array([-1.0, 0.0, 4.0]), np.array(1.0)).item() == 4 - 1 / 64


def test_an_infinite_slope_stays_in_its_own_column(mode):
    def slopes(points):
        x = leaf(points)
        first = d(gd.sqrt(x[:, 0]) + x[:, 1] ** 3, x)
        return first[:, 1], d(first[:, 1] ** 2, x)[:, 1]

    results = mode(slopes)(np.array([[0.0, 1.0], [4.0, 2.0]]))
    assert [r.tolist() for r in results] == [[3, 12], [36, 288]]


def test_simplification_keeps_ieee_meaning(mode):
    def honest(points):
        x = leaf(points)
        slope = d(gd.sqrt(x), x)
        return 0 * slope, slope - slope, d(0 * gd.sqrt(x), x), 0 / x

    assert all(np.isnan(r.numpy()[0]) for r in mode(honest)(np.array([0.0, 1.0])))


def test_a_gradient_for_a_value_made_from_derivatives(mode, rng):
    def force(points):
        x = leaf(points)
        strain = 1 + d(gd.sin(x), x)
        return d(d(strain**3, strain), x)

    x = rng.normal(size=(5, 1))
    assert_allclose(mode(force)(x).numpy(), -6 * (1 + np.cos(x)) * np.sin(x), rtol=1e-13)


def test_checks_happen_at_the_call(mode):
    def function(points):
        x, unused = leaf(points), leaf(points)
        y = gd.exp(x)
        with pytest.raises(ValueError, match="allow_unused"):
            gd.grad(y, unused)
        gradients = gd.grad(y, [x, unused], allow_unused=True)
        with pytest.raises(RuntimeError, match="retain_graph"):
            gd.grad(y, x)
        return gradients

    first, second = mode(function)(np.zeros(2))
    assert (first.tolist(), second) == ([1, 1], None)
