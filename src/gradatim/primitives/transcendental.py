"""Exponentials, logarithms, roots and waves. Each rule stays accurate in the tails."""

import math
from typing import Any

import numpy as np

from gradatim.ir import Array
from gradatim.primitives.elementwise import Elementwise, mul, neg, reciprocal, scale, shift

__all__ = [
    "cbrt",
    "cos",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sech2",
    "sin",
    "sqrt",
    "tanh",
]


def _spell_sech2(xp: Any, x: Any) -> Any:
    # Either branch is the whole function, so unlike with abs its derivatives hold at zero too.
    decay = xp.exp(xp.where(xp.real(x) < 0, x, -x))
    return xp.square(2 * decay / (1 + xp.square(decay)))


def _sech2(x: Array) -> Any:
    if x.dtype.kind == "c":
        return _spell_sech2(np, x)
    # The reciprocal comes first, or the square would overflow before the result underflows.
    return np.square(np.reciprocal(np.cosh(x)))


def _expm1(x: Array) -> Any:
    if x.dtype.kind != "c":
        return np.expm1(x)
    # NumPy's special cases for complex numbers are not the Array API's.
    return np.where(np.isfinite(x) & (x != 0), np.expm1(x), np.exp(x) - 1)


def _log1p(x: Array) -> Any:
    result = np.log1p(x)
    if x.dtype.kind != "c":
        return result
    # NumPy rounds 1 + x first, if x is complex.
    near_zero = 0.5 * np.log1p(x.real * (2 + x.real) + x.imag**2) + 1j * result.imag
    return np.where(np.abs(x) < 0.5, near_zero, result)


def _spell_cbrt(xp: Any, x: Any) -> Any:
    root = xp.pow(xp.abs(x), xp.full_like(x, 1 / 3))
    root = xp.where(x < 0, -root, root)
    # A step of Newton's method makes up for the rounding of one third.
    return xp.where((x == 0) | xp.isinf(x), x, root - (root - x / (root * root)) / 3)


exp: Elementwise = Elementwise("exp", np.exp, lambda x, y: y)
exp2 = Elementwise(
    "exp2",
    np.exp2,
    lambda x, y: scale(y, math.log(2)),
    spelling=lambda xp, x: xp.pow(xp.full_like(x, 2), x),
)
expm1 = Elementwise("expm1", _expm1, lambda x, y: exp(x))
log = Elementwise("log", np.log, lambda x, y: reciprocal(x))
log2 = Elementwise("log2", np.log2, lambda x, y: scale(reciprocal(x), 1 / math.log(2)))
log10 = Elementwise("log10", np.log10, lambda x, y: scale(reciprocal(x), 1 / math.log(10)))
log1p = Elementwise("log1p", _log1p, lambda x, y: reciprocal(shift(x, 1)))
sqrt = Elementwise("sqrt", np.sqrt, lambda x, y: scale(reciprocal(y), 0.5))
cbrt = Elementwise(
    "cbrt",
    np.cbrt,
    lambda x, y: scale(mul(reciprocal(y), reciprocal(y)), 1 / 3),
    kinds="f",
    spelling=_spell_cbrt,
)
sin: Elementwise = Elementwise("sin", np.sin, lambda x, y: cos(x))
cos: Elementwise = Elementwise("cos", np.cos, lambda x, y: neg(sin(x)))
# 1 - tanh² would lose every digit in the tails.
tanh: Elementwise = Elementwise("tanh", np.tanh, lambda x, y: sech2(x))
sech2: Elementwise = Elementwise(
    "sech2", _sech2, lambda x, y: mul(scale(tanh(x), -2), y), spelling=_spell_sech2
)
