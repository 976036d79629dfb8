"""Elementwise derivatives at the points where the usual rules fail, in every mode."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest

import gradatim as gd

INF = math.inf


def in_reverse(f, x, order):
    t = gd.to_tensor(x, stop_gradient=False)
    series = [f(t)]
    for _ in range(order):
        series += gd.grad(series[-1], t, create_graph=True)
    return series[1:]


def by_nested_tangents(f, x, order):
    series = []
    for _ in range(order):
        f = lambda t, f=f: gd.func.jvp(f, (t,), (gd.ones_like(t),))[1]  # noqa: E731
        series.append(f(x))
    return series


def assert_derivatives(mode, f, expected):
    """`expected` gives, for each point, the derivatives from the first on."""
    want = np.array(list(expected.values()), float).T
    order = len(want)

    def every_way(x):
        taylor = gd.func.taylor(f, x, order)[1:]
        ways = in_reverse(f, x, min(order, 4)), by_nested_tangents(f, x, min(order, 2)), taylor
        return gd.func.stop_gradient(ways)

    for series in mode(every_way)(np.array(list(expected), float)):
        got = np.array([term.numpy() for term in series])
        np.testing.assert_allclose(got, want[: len(got)], rtol=1e-9, atol=1e-305)


@functools.cache
def from_mpmath(f, order, *points):
    with mp.workdps(170):
        steps = {x: mp.mpf(10) ** -30 * max(1, abs(x)) for x in points}
        return {
            x: [float(mp.diff(f, x, n, h=h)) for n in range(1, order + 1)] for x, h in steps.items()
        }


def powers(t):
    return gd.sum(t[:, None] ** np.array([0.0, 1.0, 2.0, 3.0]), axis=1)


KNOWN = {
    "zero bases and exponents": (powers, dict.fromkeys([0, 1e-200], (1, 2, 6, 0, 0))),
    "a constant power": (lambda t: t**0 + t**1.0 + t**9 + t**3.5, {0: [1, 0, 0]}),
    "a zero base": (lambda t: 0.0**t, {2: [0, 0], 0: [0, 0]}),
    "both vary from a zero base": (lambda t: t ** (3 + t), {0: [0, 0]}),
    "both vary from a zero exponent": (lambda t: (1 + t) ** t, {0: [0, 2, -3, 20]}),
    "factorials": (
        lambda t: 1 / t,
        {4: [(-1) ** n * math.factorial(n) / 4 ** (n + 1) for n in range(1, 15)]},
    ),
    "where": (lambda t: gd.where(t > 0, gd.sqrt(t), t * t), {-1: [-2, 2], 0: [0, 2]}),
    "maximum": (lambda t: gd.maximum(gd.sqrt(t * t), 1e-10), {0: [0, 0], -2: [-1, 0]}),
    "minimum": (lambda t: gd.minimum(3.0, -gd.log(t) * 2), {0: [0, 0], 1: [-2, 2]}),
    "clip": (lambda t: gd.clip(1 / t + gd.sqrt(t), -5, 5), {0: [0, 0], 1: [-0.5, 1.75]}),
    "fmax": (lambda t: gd.fmax(gd.log(t), t * t), {-1: [-2, 2]}),
    "nan_to_num": (lambda t: gd.nan_to_num(gd.log(t), neginf=0) + t, {-1: [1, 0], 0: [1, 0]}),
    "a gathered branch": (
        lambda t: gd.where(t > 0, gd.sqrt(t)[np.array([0, 1])], t),
        {-1: [1, 0], 1: [0.5, -0.25]},
    ),
    "ties": (lambda t: gd.maximum(t, 0) + gd.minimum(2 * t, 6 * t), {0: [4.5, 0]}),
    "a tie with itself": (lambda t: gd.maximum(t * t, t * t), {3: [6, 2]}),
    "bounds": (lambda t: gd.clip(t, 0, 1) + gd.clip(0.0, 3 * t, 5), {0: [1, 0], 1: [4, 0]}),
    "abs": (lambda t: abs(t) + gd.hypot(t, 0) + abs(t * 1j) + gd.copysign(t, -1), {0: [0]}),
    "steps": (
        lambda t: gd.floor(t) + gd.ceil(t) + gd.round(t) + gd.sign(t) + t // 2,
        {0: [0, 0], 0.5: [0, 0]},
    ),
    "softplus from logaddexp": (
        lambda t: gd.logaddexp(t, 0),
        {0: [0.5, 0.25, 0, -0.125], -800: [0] * 4, INF: [1, 0, 0, 0], -INF: [0] * 4},
    ),
    "equal infinities": (lambda t: gd.logaddexp(t, t), {-INF: [1, 0], INF: [1, 0]}),
    "flat at infinity": (
        lambda t: gd.tanh(t) + gd.atan(t) + gd.asinh(t) + gd.sinc(t) + gd.atan2(2, t) + gd.cbrt(t),
        {INF: [0] * 3, -INF: [0] * 3},
    ),
    "logarithms at infinity": (
        lambda t: gd.acosh(t) + gd.log1p(t) + gd.log10(t) + gd.rsqrt(t) + gd.expm1(-t) + t**-1.5,
        {INF: [0] * 3},
    ),
    "hypot at infinity": (lambda t: gd.hypot(t, 2), {INF: [1, 0, 0], -INF: [-1, 0, 0]}),
    "tiny lengths": (lambda t: gd.hypot(t, 4e-200), {3e-200: [0.6, 0.128e200]}),
    "huge angles": (lambda t: gd.atan2(t, 4e200), {3e200: [0.16e-200, 0]}),
    "tiny angles": (lambda t: gd.atan2(t, 4e-200), {3e-200: [0.16e200]}),
}
_NEAR_ZERO = [0, 1e-12, -1e-5]
PRECISE = {
    "sinc": (gd.sinc, mp.sincpi, [*_NEAR_ZERO, 0.03, 0.6, 1.2, -2.3, 3.1, 1e9 + 0.25], 8),
    "tanh": (gd.tanh, mp.tanh, [*_NEAR_ZERO, 20, -300], 4),
    "logaddexp": (
        lambda t: gd.logaddexp(0, t),
        lambda t: mp.log1p(mp.exp(t)),
        [*_NEAR_ZERO, 40, -40, 600],
        4,
    ),
    "logaddexp2": (
        lambda t: gd.logaddexp2(t, 1e12),
        lambda t: mp.log(1 + 2 ** (t - 10**12), 2),
        [1e12 + 1, 1e12 - 30],
        3,
    ),
    "std beside an outlier": (
        lambda t: gd.std(gd.stack([t, 0 * t + 1, 0 * t + 2, 0 * t + 4]), axis=0),
        lambda t: mp.sqrt((t * t + 21) / 4 - ((t + 7) / 4) ** 2),
        [0.5, 3, 1e4, -1e8, 1e15],
        3,
    ),
    "expm1": (gd.expm1, mp.expm1, [-40, -600], 2),
    "atan": (gd.atan, mp.atan, [*_NEAR_ZERO, 1e60, 1e100, -1e160], 4),
    "asinh": (gd.asinh, mp.asinh, [*_NEAR_ZERO, 1e100, -1e200], 4),
    "acosh": (gd.acosh, mp.acosh, [1 + 1e-12, 1e100, 1e200], 3),
    "asin": (gd.asin, mp.asin, [*_NEAR_ZERO, 1 - 1e-12], 4),
    "atanh": (gd.atanh, mp.atanh, [*_NEAR_ZERO, 1e-12 - 1], 4),
    "hypot": (lambda t: gd.hypot(1, t), lambda t: mp.hypot(1, t), [*_NEAR_ZERO, 1e9, -1e200], 4),
}


@pytest.mark.parametrize("name", KNOWN)
def test_closed_forms(name, mode):
    assert_derivatives(mode, *KNOWN[name])


@pytest.mark.parametrize("name", PRECISE)
def test_tails_and_removable_points_match_mpmath(name, mode):
    f, reference, points, order = PRECISE[name]
    assert_derivatives(mode, f, from_mpmath(reference, order, *points))


@pytest.mark.parametrize("length", [lambda t: gd.hypot(t, 2 * t), lambda t: abs(t * (1 + 2j))])
def test_the_square_of_a_length_is_smooth_at_the_origin(length, mode):
    second = mode(lambda x: in_reverse(lambda t: length(t) ** 2, x, 2)[1].detach())
    assert second(np.zeros(1)).item() == 10
