"""The relatives of exp and log, on vectors, within 4 ulps."""

import math

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.maths.vector_math import (
    FORMATS,
    bounded,
    exp,
    exp_parts,
    expm1_near_zero,
    hyperbolic_parts,
    log,
    nearest,
    polynomial,
    power_of_two,
    sech2,
    tanh,
    times_power_of_two,
)


def exp2(x: Value) -> Value:
    low, high = FORMATS[x.element].exp_range
    x = bounded(x, low / math.log(2), high / math.log(2))
    k, bits = nearest(x, 1)
    return times_power_of_two(expm1_near_zero((x - k) * math.log(2)), bits, x < 0)


def _eighth_of_exp(x: Value) -> tuple[Value, Value]:
    """Return exp(x) / 8, which is finite wherever cosh is, and expm1(x) / 8."""
    k, q = exp_parts(bounded(x, -50, FORMATS[x.element].exp_range[1] + 1))
    scale = power_of_two(k, x.element, -3)
    return q * scale + scale, q * scale + (scale - 0.125)


def _or_tiny(x: Value, result: Value) -> Value:
    """Return `result`, or `x` where that is all of a series that starts with it."""
    return (abs(x) < 2.0 ** -(FORMATS[x.element].mantissa + 2)).select(x, result)


def expm1(x: Value) -> Value:
    return _or_tiny(x, _eighth_of_exp(x)[1] * 8)


def _halves(x: Value) -> tuple[Value, Value]:
    """Return exp(|x|) / 2 and exp(-|x|) / 2."""
    half = _eighth_of_exp(abs(x))[0] * 4
    return half, 0.25 / half


def cosh(x: Value) -> Value:
    large, small = _halves(x)
    return large + small


def sinh(x: Value) -> Value:
    large, small = _halves(x)
    excess = _eighth_of_exp(abs(x))[1] * 8
    magnitude = (abs(x) < 1).select(excess * small + excess * 0.5, large - small)
    return _or_tiny(x, magnitude.intrinsic("copysign", x))


def log1p(x: Value) -> Value:
    rounded = x + 1
    # What the sum lost goes back in, to first order.
    correction = (x - (rounded - 1)) / rounded
    return _or_tiny(x, log(rounded) + (abs(correction) < 1).select(correction, 0))


def _inverse_hyperbolic(x: Value, excess: Value) -> Value:
    """Return log(1 + excess), or log(2x) where the square in `excess` could overflow."""
    large = x > 2.0 ** (FORMATS[x.element].mantissa + 2)
    return log1p(large.select(x, excess)) + large.select(x.like(math.log(2)), 0)


def asinh(x: Value) -> Value:
    excess = abs(x) + x * x / (1 + (x * x + 1).intrinsic("sqrt"))
    return _inverse_hyperbolic(abs(x), excess).intrinsic("copysign", x)


def acosh(x: Value) -> Value:
    t = (x < 1).select(x.like(math.nan), x - 1)
    return _inverse_hyperbolic(x, t + (t * t + (t + t)).intrinsic("sqrt"))


def atanh(x: Value) -> Value:
    return (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).intrinsic("copysign", x)


def cbrt(x: Value) -> Value:
    magnitude = abs(x)
    root = exp(log(magnitude) * (1 / 3))
    # One step of Newton's method doubles the digits.
    root = (magnitude / (root * root) - root) * (1 / 3) + root
    return ((magnitude > 0) & (magnitude < math.inf)).select(root.intrinsic("copysign", x), x)


def logistic(x: Value) -> Value:
    four_e, _, e = hyperbolic_parts(x, 1)
    return (x < 0).select(four_e * 0.25, 1) / (e + 1)


def logistic_slope(x: Value) -> Value:
    return sech2(x, 1) * 0.25


def tanh_half(x: Value) -> Value:
    return tanh(x, 1)


def _softplus_tail(x: Value) -> Value:
    """Return log(1 + e) for e = exp(-|x|). It is 2 atanh(s), where 2s = e - s e and s ≤ 1 / 3."""
    e = (hyperbolic_parts(x, 1)[0] * 0.25).rounded()
    s = e / (e + 2)
    # Each term is at most a ninth of the one before.
    series = [2 / (2 * n + 1) for n in range(1, FORMATS[x.element].mantissa // 3 + 1)]
    return s * (s * s * polynomial(s * s, series) - e) + e


def softplus(x: Value) -> Value:
    return (x > 0).select(x, 0) + _softplus_tail(x)


def logaddexp(a: Value, b: Value) -> Value:
    gap = a.compare("oeq", b).select(a.like(0), a - b)
    return (a > b).select(a, b) + _softplus_tail(gap)
