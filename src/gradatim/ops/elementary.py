"""Exponentials, logarithms and roots."""

import math

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import applied, binary, unary
from gradatim.ops.arguments import require_kinds
from gradatim.ops.comparison import isfinite, where
from gradatim.ops.extrema import clip, maximum
from gradatim.ops.operands import Operand, aligned, cast

__all__ = [
    "cbrt",
    "exp",
    "exp2",
    "expm1",
    "ldexp",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "rsqrt",
    "sqrt",
]


@unary
def exp(x: Tensor, /) -> Tensor:
    """Return e to the power `x`."""
    return applied("exp", p.exp, x)


@unary
def log(x: Tensor, /) -> Tensor:
    """Return the natural logarithm of `x`."""
    return applied("log", p.log, x)


@unary
def sqrt(x: Tensor, /) -> Tensor:
    """Return the square root of `x`."""
    return applied("sqrt", p.sqrt, x)


@unary
def expm1(x: Tensor, /) -> Tensor:
    """Return `exp(x) - 1`, accurately near zero."""
    return applied("expm1", p.expm1, x)


@unary
def log1p(x: Tensor, /) -> Tensor:
    """Return `log(1 + x)`, accurately near zero."""
    return applied("log1p", p.log1p, x)


@binary
def logaddexp(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, without overflow."""
    return applied("logaddexp", p.logaddexp, x1, x2)


@unary
def exp2(x: Tensor, /) -> Tensor:
    """Return 2 to the power `x`."""
    return applied("exp2", p.exp2, x)


@unary
def log2(x: Tensor, /) -> Tensor:
    """Return the logarithm of `x` to base 2."""
    return applied("log2", p.log2, x)


@unary
def log10(x: Tensor, /) -> Tensor:
    """Return the logarithm of `x` to base 10."""
    return applied("log10", p.log10, x)


@binary
def logaddexp2(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `log2(2**x1 + 2**x2)`, without overflow."""
    x1, x2 = aligned("logaddexp2", x1, x2, inexact=True)
    require_kinds("logaddexp2", x1, "f")
    # Large operands are subtracted before they are scaled, which would round their difference.
    largest = maximum(x1, x2).detach()
    shift, rate = where(isfinite(largest), largest, 0), math.log(2)
    return shift + logaddexp((x1 - shift) * rate, (x2 - shift) * rate) / rate


@unary
def cbrt(x: Tensor, /) -> Tensor:
    """Return the real cube root of `x`."""
    return applied("cbrt", p.cbrt, x)


@unary
def rsqrt(x: Tensor, /) -> Tensor:
    """Return `1 / sqrt(x)`."""
    return 1 / applied("rsqrt", p.sqrt, x)


@operator
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    require_kinds("ldexp", x, "biuf")
    require_kinds("ldexp", exponent, "biu")
    dtype = dtypes.inexact(x.dtype)
    x, rest = aligned("ldexp", cast(x, dtype), cast(exponent, dtype))
    # Three normal powers of two span the range. The farthest from one comes last, so that a
    # subnormal result is rounded once.
    limits, factors = np.finfo(dtype), []
    for _ in range(3):
        part = clip(rest, limits.minexp, limits.maxexp - 1)
        factors.append(applied("ldexp", p.power_of_two, part))
        rest = rest - part
    return x * factors[2] * factors[1] * factors[0]


def ldexp(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 * 2**x2` exactly, for integers `x2`."""
    return _ldexp(as_tensor(x1), as_tensor(x2))
