"""Derivatives of special functions, each written once for NumPy, other engines and native code.

`xp` is a namespace like `gradatim`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

#: Beyond these, the Gaussian and the slope of the logistic function are zero in every dtype.
#: Their factors are held there, so that an infinite argument gives no 0 · ∞.
GAUSSIAN_REACH = 40.0
LOGISTIC_REACH = 800.0

# B₂, B₄, …, B₁₆.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _horner(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate a polynomial, lowest coefficient first. A constant one gives a number."""
    return functools.reduce(lambda total, c: x * total + c, reversed(coefficients))


def whole_power(x: T, exponent: int, times: Callable[[T, T], T] = operator.mul) -> T:
    """Return the product of `exponent` copies of `x`, at least one, by repeated squaring."""
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = times(result, result)
        if bit == "1":
            result = times(result, x)
    return result


def _gaussian_derivatives(xp: Any, x: Any, rate: float, order: int) -> list[Any]:
    """Return the derivatives of exp(-rate · x² / 2), from the 0th to `order`."""
    x = xp.clip(x, -GAUSSIAN_REACH, GAUSSIAN_REACH)
    found = [xp.exp(x * x * (-rate / 2))]
    for n in range(order):
        term = x * found[n]
        found.append((term + found[n - 1] * n if n else term) * -rate)
    return found


def erf(xp: Any, x: Any, order: int) -> Any:
    if order == 0:
        return xp.special.erf(x)
    return _gaussian_derivatives(xp, x, 2.0, order - 1)[-1] * (2 / math.sqrt(math.pi))


def ndtr(xp: Any, x: Any, order: int) -> Any:
    if order == 0:
        return xp.special.ndtr(x)
    return _gaussian_derivatives(xp, x, 1.0, order - 1)[-1] * (1 / math.sqrt(2 * math.pi))


def erfcx(xp: Any, x: Any, order: int) -> Any:
    """Return y⁽ⁿ⁾ for y = exp(x²) erfc(x), from y⁽ⁿ⁺¹⁾ = 2x y⁽ⁿ⁾ + 2n y⁽ⁿ⁻¹⁾."""
    value = xp.special.erfcx(x)
    if order == 0:
        return value
    last, upwards = value, 2 * x * value - 2 / math.sqrt(math.pi)
    for n in range(1, order):
        last, upwards = upwards, 2 * (x * upwards + n * last)
    # Upwards, that cancels ever more to the right. There the ratios of neighbouring derivatives
    # converge quickly downwards, as a continued fraction.
    depth, downwards = 7 * order + 12, value
    ratio = -2 * (depth + 1) / (x + xp.sqrt(x * x + 2 * (depth + 1)))
    for n in range(depth, 0, -1):
        ratio = 2 * n / (ratio - 2 * x)
        downwards = downwards * ratio if n <= order else downwards
    return xp.where(x > 7 / math.sqrt(2 * order + 2), downwards, upwards)


def gelu(xp: Any, x: Any, order: int) -> Any:
    if order == 0:
        return xp.clip(x, -GAUSSIAN_REACH, None) * xp.special.ndtr(x)
    # The slope is Φ + x Φ', which is Φ - Φ''.
    return ndtr(xp, x, order - 1) - ndtr(xp, x, order + 1)


@functools.cache
def _logistic_coefficients(order: int) -> tuple[float, ...]:
    """Return P, where that derivative of σ is σ' P(σ'), times tanh(x / 2) if `order` is even."""
    if order == 1:
        return (1.0,)
    last = _logistic_coefficients(order - 1)
    if order % 2 == 0:
        return tuple(-k * c for k, c in enumerate(last, 1))
    pairs = enumerate(zip((0.0, *last), (*last, 0.0), strict=True), 1)
    return tuple((4 * k - 2) * lower - k * same for k, (lower, same) in pairs)


def silu_derivative(x: Any, logistic: Any, slope: Any, half_tanh: Any, order: int) -> Any:
    """Return x σ⁽ⁿ⁾ + n σ⁽ⁿ⁻¹⁾ for n = `order`, from σ(x), σ'(x) and tanh(x / 2)."""

    def derivative(n: int) -> Any:
        if n < 2:
            return slope if n else logistic
        even = slope * _horner(slope, _logistic_coefficients(n))
        return even if n % 2 else even * half_tanh

    return x * derivative(order) + derivative(order - 1) * order


def silu(xp: Any, x: Any, order: int) -> Any:
    if order == 0:
        return xp.clip(x, -LOGISTIC_REACH, None) * xp.special.expit(x)
    x = xp.clip(x, -LOGISTIC_REACH, LOGISTIC_REACH)
    logistic = xp.special.expit(x)
    half_tanh = xp.tanh(x * 0.5) if order > 1 else None
    return silu_derivative(x, logistic, logistic * xp.special.expit(-x), half_tanh, order)


@functools.cache
def _cotangent_coefficients(order: int) -> tuple[float, ...]:
    """Return P, where that derivative of π cot(πx) is ±order! P(π cot(πx))."""
    if order == 0:
        return (0.0, 1.0)
    slope = [k * c for k, c in enumerate(_cotangent_coefficients(order - 1))][1:]
    pairs = zip((0.0, 0.0, *slope), (*slope, 0.0, 0.0), strict=True)
    return tuple((lower + math.pi**2 * same) / order for lower, same in pairs)


def _hurwitz_zeta(s: int, x: Any) -> Any:
    """Return the sum of (x + k)⁻ˢ over k ≥ 0, for x ≥ 0, by Euler and Maclaurin's formula."""
    count = 10 + s
    first = [whole_power(1 / (x + k), s) for k in reversed(range(count))]
    step = 1 / (x + count)
    series = [b * math.comb(s + 2 * k - 2, 2 * k) / (s - 1) for k, b in enumerate(_BERNOULLI, 1)]
    rest = (step * _horner(step * step, series) + 0.5) * step + 1 / (s - 1)
    return sum(first, rest * whole_power(step, s - 1))


def polygamma(xp: Any, x: Any, order: int) -> Any:
    """Return a derivative of the digamma function, from the first on, in double precision."""
    reflected = x < 0
    near = _hurwitz_zeta(order + 1, xp.where(reflected, 1 - x, x))
    # The sum over all the integers is a derivative of the cotangent. Both of its parts are sines
    # of exact differences, so that they vanish where they should.
    offset = x - xp.round(x)
    cotangent = xp.sin((0.5 - abs(offset)) * math.pi) / xp.sin(offset * math.pi) * math.pi
    whole = _horner(cotangent, _cotangent_coefficients(order))
    zeta = xp.where(reflected, whole - near if order % 2 else whole + near, near)
    factorial = float(math.factorial(order)) if order <= 170 else math.inf
    return zeta * (factorial if order % 2 else -factorial)


def over_power(xp: Any, x: Any, y: Any, order: int) -> Any:
    """Return x / y ** order, in which 0 / 0 is zero. The power alone might underflow."""
    y = xp.where((abs(x) <= 0) & (y <= 0), xp.ones_like(y), y)
    return functools.reduce(lambda quotient, _: quotient / y, range(order), x)
