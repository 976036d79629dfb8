"""The parts of complex numbers."""

import math

from gradatim import primitives as p
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.comparison import where
from gradatim.ops.creation import zeros_like
from gradatim.ops.operands import Operand, unary
from gradatim.ops.trigonometry import atan2

__all__ = ["angle", "conj", "imag", "real"]


@unary
def real(x: Tensor, /) -> Tensor:
    """Return the real part of `x`."""
    return emit(p.real, x) if x.dtype.kind == "c" else x


@unary
def imag(x: Tensor, /) -> Tensor:
    """Return the imaginary part of `x`."""
    return emit(p.imag, x) if x.dtype.kind == "c" else zeros_like(x)


@unary
def conj(x: Tensor, /) -> Tensor:
    """Return the complex conjugate of `x`."""
    return emit(p.conj, x)


@operator
def angle(z: Operand, /, deg: bool = False) -> Tensor:
    """Return the angle of `z` from the positive real axis, in radians or in degrees."""
    a, b = real(z), imag(z)
    radians = atan2(b, a)
    # At the origin it has no derivative. Zero is PyTorch's choice, and that of `abs` too.
    radians = where((a == 0) & (b == 0), radians.detach(), radians)
    return radians * (180 / math.pi) if deg else radians
