"""Functions that onnxruntime lacks, or has for float32 alone, made of those that it has.

Each takes the place of a primitive's spelling. Only its values matter: the derivatives are
already in the graph.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.backends import special
from gradatim.backends.corrections import on_finite_matrices
from gradatim.export import matrices

_LN2 = math.log(2)
# Beyond this, x * x + 1 is x * x in any precision.
_LARGE = 2.0**28


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + float(c), reversed(coefficients), 0.0)


def _negative(xp: Any, x: Any) -> Any:
    """Return where the sign bit is set. Of the zeros, only the reciprocal shows it."""
    return (x < 0) | (1 / x < 0)


def _odd(xp: Any, x: Any, magnitude: Any) -> Any:
    return xp.where(_negative(xp, x), -magnitude, magnitude)


def _log1p(xp: Any, x: Any) -> Any:
    # The quotient undoes the rounding of the sum (Kahan).
    u = 1 + x
    return xp.where((u == 1) | (u == math.inf), x, xp.log(u) * (x / (u - 1)))


def _expm1(xp: Any, x: Any) -> Any:
    series = x * _polynomial([1 / math.factorial(k + 1) for k in range(15)], x)
    return xp.where(xp.abs(x) < 0.5, series, xp.exp(x) - 1)


def _cosh(xp: Any, x: Any) -> Any:
    # By halves, since exp overflows a little earlier than cosh does.
    half = xp.exp(0.5 * xp.abs(x))
    return 0.5 * half * half + 0.5 / (half * half)


def _asinh(xp: Any, x: Any) -> Any:
    a = xp.abs(x)
    near = xp.log1p(a + a * a / (1 + xp.sqrt(1 + a * a)))
    return _odd(xp, x, xp.where(a > _LARGE, xp.log(a) + _LN2, near))


def _acosh(xp: Any, x: Any) -> Any:
    near = xp.log1p(x - 1 + xp.sqrt(x - 1) * xp.sqrt(x + 1))
    return xp.where(x > _LARGE, xp.log(x) + _LN2, near)


def _atanh(xp: Any, x: Any) -> Any:
    return 0.5 * (xp.log1p(x) - xp.log1p(-x))


def _atan(xp: Any, x: Any) -> Any:
    # From float32's answer, one step of a method of third order gives all the digits.
    x = xp.clip(x, -1e30, 1e30)
    guess = xp.astype(xp.atan(xp.astype(x, "float32")), x.dtype)
    sine, cosine = xp.sin(guess), xp.cos(guess)
    return guess - (sine - x * cosine) / (cosine + x * sine)


def _atan2(xp: Any, y: Any, x: Any) -> Any:
    a, b = xp.abs(y), xp.abs(x)
    angle = xp.atan(xp.where(a == b, xp.sign(a), a / b))
    angle = xp.where(_negative(xp, x), math.pi - angle, angle)
    return xp.where(_negative(xp, y), -angle, angle)


def _hypot(xp: Any, x: Any, y: Any) -> Any:
    a, b = xp.abs(x), xp.abs(y)
    large = xp.maximum(a, b)
    scaled = large * xp.sqrt(1 + xp.square(xp.where(a == b, 1, xp.minimum(a, b) / large)))
    return xp.where((a == math.inf) | (b == math.inf), math.inf, scaled)


def _logaddexp(xp: Any, a: Any, b: Any) -> Any:
    return xp.maximum(a, b) + xp.log1p(xp.exp(-xp.where(a == b, 0, xp.abs(a - b))))


def _remainder(xp: Any, a: Any, b: Any) -> Any:
    rest = xp.fmod(a, b)
    return _odd(xp, b, xp.abs(xp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)))


def _floor_divide(xp: Any, a: Any, b: Any) -> Any:
    plain = xp.isinf(a) | xp.isinf(b) | (b == 0)
    floor = _odd(xp, a / b, xp.abs(xp.round((a - xp.remainder(a, b)) / b)))
    return xp.where(plain, a / b, floor)


def _clip(choose: str) -> Callable[..., Any]:
    return lambda xp, x, bound: getattr(xp, choose)(x, bound)


def _shift(move: Callable[[Any, int], Any]) -> Callable[..., Any]:
    def shift(xp: Any, x: Any, count: Any) -> Any:
        bits = 8 * x.dtype.itemsize
        beyond = move(move(x, 2 ** (bits // 2)), 2 ** (bits // 2))
        for step in _doublings(bits // 2):
            x = xp.where(count & step != 0, move(x, 2**step), x)
        return xp.where((count < 0) | (count >= bits), beyond, x)

    return shift


_PIVOT = 3.75


@functools.cache
def _erfcx_polynomial() -> Any:
    """Fit (1 + 2x) erfcx(x), which is smooth in t = (x - 3.75) / (x + 3.75) for all x ≥ 0."""
    from scipy.special import erfcx

    def target(t: Any) -> Any:
        x = _PIVOT * (1 + t) / (1 - t)
        return (1 + 2 * x) * erfcx(x)

    return np.polynomial.chebyshev.chebinterpolate(target, 26)


def _erfc_of_magnitude(xp: Any, x: Any) -> Any:
    a = xp.minimum(xp.abs(x), 30)
    t = (a - _PIVOT) / (a + _PIVOT)
    first, *others = map(float, _erfcx_polynomial())
    later, latest = 0.0, 0.0
    for coefficient in reversed(others):
        later, latest = 2 * t * later - latest + coefficient, later
    # The square of `head` is exact, so the exponential doesn't magnify a rounding error.
    head = xp.floor(a * 64) / 64
    decay = xp.exp(-head * head) * xp.exp((head - a) * (head + a))
    return decay * (t * later - latest + first) / (1 + 2 * a)


def _erfc(xp: Any, x: Any) -> Any:
    tail = _erfc_of_magnitude(xp, x)
    return xp.where(x < 0, 2 - tail, tail)


def _erf(xp: Any, x: Any, order: int) -> Any:
    if order:
        return p.erf.spelled(xp, x, order=order)
    terms = [(-1) ** k / (math.factorial(k) * (k + 0.5) * math.sqrt(math.pi)) for k in range(18)]
    far = _odd(xp, x, 1 - xp.special.erfc(xp.abs(x)))
    return xp.where(xp.abs(x) < 1, x * _polynomial(terms, x * x), far)


def _ndtr(xp: Any, x: Any, order: int) -> Any:
    return p.ndtr.spelled(xp, x, order=order) if order else special.ndtr(xp, x)


def _times(logarithm: str) -> Callable[..., Any]:
    return lambda xp, x, y: xp.where((x == 0) & (y == y), 0, x * getattr(xp, logarithm)(y))


def _doublings(size: Any) -> list[int]:
    """Return the powers of two up to `size`, or up to the most rows that a model can take."""
    return [2**bit for bit in range(size.bit_length() if isinstance(size, int) else 31)]


def _scan(xp: Any, a: Any, b: Any = None, *, axis: int) -> Any:
    """Return the running product of `a`, or the solution of y[i] = a[i] * y[i - 1] + b[i]."""
    place = xp.cumulative_sum(xp.ones(a.shape, dtype="int64"), axis=axis) - 1
    for reach in _doublings(a.shape[axis]):
        inside, earlier = place >= reach, xp.maximum(place - reach, 0)
        if b is not None:
            b = xp.where(inside, a * xp.take_along_axis(b, earlier, axis=axis) + b, b)
        a = xp.where(inside, a * xp.take_along_axis(a, earlier, axis=axis), a)
    return a if b is None else b


def _search(side: str) -> Callable[..., Any]:
    def bisect(xp: Any, table: Any, values: Any) -> Any:
        *lead, size = table.shape
        x = xp.reshape(values, (*lead, math.prod(values.shape[len(lead) :])))
        count = xp.zeros(x.shape, dtype="int64")
        for step in reversed(_doublings(size)):
            more = xp.minimum(count + step, size)
            entry = xp.take_along_axis(table, more - 1, axis=-1)
            if side == "left":
                before = (entry < x) | ((x != x) & (entry == entry))
            else:
                before = (entry <= x) | (x != x)
            count = xp.where(before, more, count)
        return xp.reshape(count, values.shape)

    return bisect


def _of_matrices(name: str) -> Callable[..., Any]:
    formula = getattr(matrices, name)
    return lambda xp, *args: on_finite_matrices(xp, functools.partial(formula, xp), *args)


FORMULAS: dict[str, Callable[..., Any]] = {
    "acos": lambda xp, x: xp.atan2(xp.sqrt((1 - x) * (1 + x)), x),
    "acosh": _acosh,
    **{name: _of_matrices(name) for name in ("adjugate", "cholesky", "det", "slogdet", "solve")},
    "asin": lambda xp, x: xp.atan2(x, xp.sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "at_least": _clip("maximum"),
    "at_most": _clip("minimum"),
    "atan": _atan,
    "atan2": _atan2,
    "atanh": _atanh,
    "bitwise_invert": lambda xp, x: x ^ np.invert(np.zeros((), x.dtype)).item(),
    "bitwise_left_shift": _shift(operator.mul),
    "bitwise_right_shift": _shift(operator.floordiv),
    "cosh": _cosh,
    "cumulative_prod": _scan,
    "erf": _erf,
    "erfc": _erfc,
    "expm1": _expm1,
    "floor_divide": _floor_divide,
    "hypot": _hypot,
    "isfinite": lambda xp, x: xp.abs(x) < math.inf,
    "isinf": lambda xp, x: xp.abs(x) == math.inf,
    "isnan": lambda xp, x: x != x,
    "log10": lambda xp, x: xp.log(x) / math.log(10),
    "log1p": _log1p,
    "log2": lambda xp, x: xp.log(x) / _LN2,
    "logaddexp": _logaddexp,
    "logit": special.logit,
    "ndtr": _ndtr,
    "recurrence": _scan,
    "remainder": _remainder,
    "search_left": _search("left"),
    "search_right": _search("right"),
    "signbit": _negative,
    "sinh": lambda xp, x: xp.tanh(x) * xp.cosh(x),
    "tan": lambda xp, x: xp.sin(x) / xp.cos(x),
    "trunc": lambda xp, x: xp.where(x < 0, xp.ceil(x), xp.floor(x)),
    "xlog1py": _times("log1p"),
    "xlogy": _times("log"),
}
