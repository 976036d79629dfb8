"""Rounding, and division with a remainder."""

import math

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import applied, binary, unary
from gradatim.ops.arithmetic import copysign
from gradatim.ops.axes import integer
from gradatim.ops.comparison import isinf, where
from gradatim.ops.operands import Operand, aligned, cast

__all__ = [
    "ceil",
    "divmod",
    "floor",
    "floor_divide",
    "fmod",
    "heaviside",
    "modf",
    "remainder",
    "rint",
    "round",
    "trunc",
]


def _rounded(name: str, primitive: p.Elementwise, x: Tensor) -> Tensor:
    return applied(name, primitive, x) if x.dtype.kind in "fc" else x


@unary
def floor(x: Tensor, /) -> Tensor:
    """Return `x` rounded down."""
    return _rounded("floor", p.floor, x)


@unary
def ceil(x: Tensor, /) -> Tensor:
    """Return `x` rounded up."""
    return _rounded("ceil", p.ceil, x)


@unary
def trunc(x: Tensor, /) -> Tensor:
    """Return `x` rounded toward zero."""
    return _rounded("trunc", p.trunc, x)


@unary
def rint(x: Tensor, /) -> Tensor:
    """Return `x` as floats, rounded to the nearest integer, and halves to the even one."""
    return applied("rint", p.round_, x)


@operator
def _round(x: Tensor, decimals: int) -> Tensor:
    if x.dtype.kind not in "fc":
        return x if decimals >= 0 else cast(_round(cast(x, dtypes.float64), decimals), x.dtype)
    most = int(math.log10(np.finfo(x.dtype).max))
    if abs(decimals) > most:
        raise ValueError(
            f"round: {x.dtype} has at most {most} decimals either way, got {decimals}."
        )
    factor = 10.0 ** abs(decimals)
    if decimals < 0:
        return rint(x / factor) * factor
    # What overflows has no digits that far down.
    scaled = x * factor
    return where(isinf(scaled), x.detach(), rint(scaled) / factor) if decimals else rint(x)


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """Return `x` rounded to `decimals` places, and halves to the even digit."""
    return _round(as_tensor(x), integer("round", "decimals", decimals))


@binary
def floor_divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 // x2`."""
    return applied("floor_divide", p.floor_divide, x1, x2)


@binary
def remainder(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 % x2`, which has the sign of `x2`."""
    return applied("remainder", p.remainder, x1, x2)


@binary
def fmod(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the remainder of `x1 / x2` that has the sign of `x1`."""
    return applied("fmod", p.fmod, x1, x2)


def divmod(x1: Operand, x2: Operand, /) -> tuple[Tensor, Tensor]:
    """Return `x1 // x2` and `x1 % x2`."""
    return floor_divide(x1, x2), remainder(x1, x2)


@operator
def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    whole = applied("modf", p.trunc, x)
    return where(isinf(x), copysign(0, whole), fmod(x, 1.0)), whole


def modf(x: Operand, /) -> tuple[Tensor, Tensor]:
    """Return the fractional and the whole part of `x`, both with its sign."""
    return _modf(as_tensor(x))


@binary
def heaviside(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return 0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x1, x2 = aligned("heaviside", x1, x2, inexact=True)
    return where(x1 == 0, x2, (applied("heaviside", p.sign, x1) + 1) / 2)
