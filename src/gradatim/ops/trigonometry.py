"""Circular and hyperbolic functions, their inverses, and lengths and angles in the plane."""

import math

from gradatim import primitives as p
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import applied, binary, unary
from gradatim.ops.evenness import even, hypergeometric, unkinked
from gradatim.ops.operands import Operand

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "deg2rad",
    "hypot",
    "rad2deg",
    "sin",
    "sinc",
    "sinh",
    "tan",
    "tanh",
]


@unary
def sin(x: Tensor, /) -> Tensor:
    """Return the sine of `x`."""
    return applied("sin", p.sin, x)


@even(hypergeometric(1 / 2, -1 / 4))
@unary
def cos(x: Tensor, /) -> Tensor:
    """Return the cosine of `x`."""
    return applied("cos", p.cos, x)


@unary
def tan(x: Tensor, /) -> Tensor:
    """Return the tangent of `x`."""
    return applied("tan", p.tan, x)


@unary
def asin(x: Tensor, /) -> Tensor:
    """Return the inverse sine of `x`."""
    return applied("asin", p.asin, x)


@unary
def acos(x: Tensor, /) -> Tensor:
    """Return the inverse cosine of `x`."""
    return applied("acos", p.acos, x)


@unary
def atan(x: Tensor, /) -> Tensor:
    """Return the inverse tangent of `x`."""
    return applied("atan", p.atan, x)


@unary
def sinh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic sine of `x`."""
    return applied("sinh", p.sinh, x)


@even(hypergeometric(1 / 2, 1 / 4))
@unary
def cosh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic cosine of `x`."""
    return applied("cosh", p.cosh, x)


@unary
def tanh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic tangent of `x`."""
    return applied("tanh", p.tanh, x)


@unary
def asinh(x: Tensor, /) -> Tensor:
    """Return the inverse hyperbolic sine of `x`."""
    return applied("asinh", p.asinh, x)


@unary
def acosh(x: Tensor, /) -> Tensor:
    """Return the inverse hyperbolic cosine of `x`."""
    return applied("acosh", p.acosh, x)


@unary
def atanh(x: Tensor, /) -> Tensor:
    """Return the inverse hyperbolic tangent of `x`."""
    return applied("atanh", p.atanh, x)


@binary
def atan2(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the angle of the point (`x2`, `x1`), from -π to π."""
    return applied("atan2", p.atan2, x1, x2)


@binary
def _hypot(x1: Tensor, x2: Tensor, /) -> Tensor:
    return applied("hypot", p.hypot, x1, x2)


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `sqrt(x1**2 + x2**2)`, without overflow. Its derivative at the origin is zero."""
    return _hypot(unkinked(x1), unkinked(x2))


@even(hypergeometric(3 / 2, -(math.pi**2) / 4))
@unary
def sinc(x: Tensor, /) -> Tensor:
    """Return `sin(πx) / (πx)`, which is 1 at zero."""
    return applied("sinc", p.sinc, x, order=0)


@unary
def deg2rad(x: Tensor, /) -> Tensor:
    """Convert `x` from degrees to radians."""
    return x * (math.pi / 180)


@unary
def rad2deg(x: Tensor, /) -> Tensor:
    """Convert `x` from radians to degrees."""
    return x * (180 / math.pi)
