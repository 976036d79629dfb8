"""Even functions of `abs(t)` or of a length have their true derivatives at zero."""

import math

import numpy as np
import pytest
import sympy

import gradatim as gd

X = np.array([0.0, -0.5, 1.5])
T = sympy.Symbol("t", real=True)


@gd.operator
def in_a_body(t):
    return abs(t) ** 2


def squared_by_halves(t):
    r = abs(t)
    return -0.5 * r * r


def pair(t):
    return gd.stack([3 * t, 4 * t], axis=-1)


def norm(t):
    return gd.linalg.norm(pair(t), axis=-1)


@gd.operator
def norm_in_a_body(t):
    r = norm(t)
    return r * r + gd.cos(r / 5)


def norm_squared_by_halves(t):
    r = norm(t / 5)
    return -0.5 * r * r


SPELLINGS = [
    (lambda t: abs(t) ** 2, T**2),
    (lambda t: gd.square(gd.fabs(t)), T**2),
    (lambda t: abs(t) * abs(t), T**2),
    (lambda t: abs(t) ** 4.0, T**4),
    (lambda t: abs(t) ** gd.to_tensor(np.array(2.0)), T**2),
    (lambda t: gd.sum(abs(t)[:, None] ** np.array([2, 4]), axis=1), T**2 + T**4),
    (lambda t: (gd.exp(t) * abs(t) / 3) ** 2, sympy.exp(2 * T) * T**2 / 9),
    (lambda t: gd.cos(2 * abs(t)) + gd.cosh(abs(t)), sympy.cos(2 * T) + sympy.cosh(T)),
    (lambda t: gd.special.j0(abs(t)), sympy.besselj(0, T)),
    (squared_by_halves, -(T**2) / 2),
    (in_a_body, T**2),
    (lambda t: gd.hypot(abs(t), 1), sympy.sqrt(T**2 + 1)),
    (lambda t: gd.square(gd.hypot(t, 2 * t)), 5 * T**2),
    (lambda t: gd.exp(-((gd.exp(t) * norm(t) / 5) ** 2)), sympy.exp(-sympy.exp(2 * T) * T**2)),
    (lambda t: gd.sqrt(gd.sum(pair(t) ** 2, axis=-1)) ** 4, 625 * T**4),
    (lambda t: gd.std(pair(t), axis=-1) ** 2, T**2 / 4),
    (lambda t: gd.cdist(pair(t / 5)[:, None], np.zeros((1, 2)))[:, 0, 0] ** np.array(2.0), T**2),
    (lambda t: gd.cos(norm(t)) + gd.cosh(norm(t) / 5), sympy.cos(5 * T) + sympy.cosh(T)),
    (lambda t: gd.special.j0(norm(t)), sympy.besselj(0, 5 * T)),
    (lambda t: gd.special.i0(norm(t) / 5), sympy.besseli(0, T)),
    (lambda t: t * gd.sinc(norm(t) / 5), sympy.sin(sympy.pi * T) / sympy.pi),
    (lambda t: gd.hypot(t, t) * gd.hypot(t, t), 2 * T**2),
    (lambda t: gd.linalg.norm(abs(pair(t / 5)), axis=-1) ** 2, T**2),
    (norm_in_a_body, 25 * T**2 + sympy.cos(T)),
    (norm_squared_by_halves, -(T**2) / 2),
]


def nested(y, x, order):
    series = [y]
    for _ in range(order):
        series += gd.grad(series[-1], x, create_graph=True)
    return gd.stack(series).detach()


@pytest.mark.parametrize(("f", "expression"), SPELLINGS)
def test_derivatives_match_sympy(mode, f, expression):
    def both_ways(x):
        t = gd.to_tensor(x, stop_gradient=False)
        return nested(f(t), t, 4), gd.stack(gd.func.taylor(f, x, 4))

    expected = [[float(expression.diff(T, n).subs(T, x)) for x in X] for n in range(5)]
    for found in mode(both_ways)(X):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-12, atol=1e-13)


def test_the_magnitude_keeps_its_own_derivatives(mode):
    def for_both(x):
        t = gd.to_tensor(x, stop_gradient=False)
        r = abs(t)
        y = r**2 + 3 * r
        return nested(y, r, 2), nested(y, t, 2)

    for_r, for_t = mode(for_both)(X)
    assert for_r.tolist()[1:] == [[3, 4, 6], [2, 2, 2]]
    assert for_t.tolist()[1:] == [[0, -4, 6], [2, 2, 2]]


def test_true_kinks_keep_their_convention(mode):
    def slopes(x):
        t, u = (gd.to_tensor(x, stop_gradient=False) for _ in range(2))
        odd = abs(t) ** np.array(1.0) + (abs(t) + 1) ** 2 + abs(t) * abs(u) + t * abs(t)
        return nested(odd + abs(t).detach() ** 2, t, 2)

    assert mode(slopes)(np.zeros(1)).tolist() == [[1], [0], [0]]


def test_values_are_unchanged_where_a_scale_is_zero_or_infinite(mode):
    def squares(x, scale):
        t = gd.to_tensor(x, stop_gradient=False)
        return nested((abs(t) / scale) ** 2, t, 2)

    found = mode(squares)(X, np.array([2, 0, math.inf])).numpy()
    assert found[0].tolist() == [0, math.inf, 0]
    assert found[2, [0, 2]].tolist() == [0.5, 0]


def test_the_hessian_of_a_squared_error_holds_at_an_exact_fit(mode):
    def loss(w):
        return gd.sum(abs(w * np.array([1.0, 3.0])) ** 2)

    hessians = mode(gd.func.vmap(gd.func.hessian(loss)))(np.array([[0.0, 0.0], [0.0, 1.0]]))
    assert hessians.tolist() == [[[2, 0], [0, 18]]] * 2


def test_a_length_keeps_its_own_derivatives(mode):
    def for_the_length(x):
        r = norm(gd.variable(x))
        return nested(r**2 + gd.cos(r), r, 2)

    r = 5 * abs(X)
    expected = [2 * r - np.sin(r), 2 - np.cos(r)]
    np.testing.assert_allclose(mode(for_the_length)(X).numpy()[1:], expected)


@pytest.mark.parametrize(("magnitude", "by_hook"), [(abs, False), (abs, True), (norm, False)])
def test_a_magnitude_that_is_cut_later_passes_nothing_on(mode, magnitude, by_hook):
    def cut(x):
        t = gd.variable(x)
        r = magnitude(t)
        y = r**2 + t**3
        if by_hook:
            r.register_hook(gd.zeros_like)
        else:
            r.stop_gradient = True
        return nested(y, t, 2)

    assert mode(cut)(X).tolist()[2] == (6 * X).tolist()


def test_products_of_different_entries_of_a_length_are_no_squares(mode):
    def mixed(x):
        t = gd.variable(x)
        r = norm(t)
        return nested(r[::-1] * r, t, 1)

    assert mode(mixed)(np.array([0.0, 1.0])).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("magnitude", [abs, lambda t: gd.hypot(t, 0)])
def test_one_entry_of_a_large_magnitude(magnitude):
    t = gd.variable(np.zeros(100_000))
    assert nested(magnitude(t)[1] ** 2 * gd.ones(100_000), t, 2)[2, 1].item() == 200_000
