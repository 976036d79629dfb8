"""Rounding, and division with a remainder."""

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.operands import aligned, binary, unary

__all__ = ["ceil", "floor", "floor_divide", "fmod", "remainder", "round", "trunc"]


def _rounded(primitive: p.Elementwise, x: Tensor) -> Tensor:
    return emit(primitive, x) if x.dtype.kind in "fc" else x


@unary
def floor(x: Tensor, /) -> Tensor:
    """Return `x` rounded down."""
    return _rounded(p.floor, x)


@unary
def ceil(x: Tensor, /) -> Tensor:
    """Return `x` rounded up."""
    return _rounded(p.ceil, x)


@unary
def trunc(x: Tensor, /) -> Tensor:
    """Return `x` rounded toward zero."""
    return _rounded(p.trunc, x)


@unary
def round(x: Tensor, /) -> Tensor:
    """Return `x` rounded to the nearest integer, and halves to the even one."""
    return _rounded(p.round_, x)


@binary
def floor_divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 // x2`."""
    return emit(p.floor_divide, *aligned("floor_divide", x1, x2))


@binary
def remainder(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 % x2`, which has the sign of `x2`."""
    return emit(p.remainder, *aligned("remainder", x1, x2))


@binary
def fmod(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the remainder of `x1 / x2` that has the sign of `x1`."""
    return emit(p.fmod, *aligned("fmod", x1, x2))
