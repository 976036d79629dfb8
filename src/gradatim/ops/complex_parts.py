"""The parts of complex numbers."""

import math

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor, View
from gradatim.ops.applying import binary, unary
from gradatim.ops.comparison import where
from gradatim.ops.creation import zeros_like
from gradatim.ops.operands import Operand
from gradatim.ops.trigonometry import atan2

__all__ = ["angle", "conj", "imag", "real"]


@unary
def _real(x: Tensor, /) -> Tensor:
    return emit(p.real, x) if x.dtype.kind == "c" else x


@unary
def _imag(x: Tensor, /) -> Tensor:
    return emit(p.imag, x) if x.dtype.kind == "c" else zeros_like(x)


@binary
def _complex(a: Tensor, b: Tensor, /) -> Tensor:
    return emit(p.complex_, a, b)


def _with_real(x: Tensor, part: Tensor) -> Tensor:
    return _complex(part, _imag(x)) if x.dtype.kind == "c" else part


def _with_imag(x: Tensor, part: Tensor) -> Tensor:
    if x.dtype.kind != "c":
        raise ValueError(f"A tensor of {x._type} has no imaginary part to write to.")
    return _complex(_real(x), part)


def real(x: Operand, /) -> Tensor:
    """Return the real part of `x`. A write to it goes through to `x`."""
    base = as_tensor(x)
    result = _real(base)
    result._view = View(base, _real, _with_real)
    return result


def imag(x: Operand, /) -> Tensor:
    """Return the imaginary part of `x`. A write to it goes through to `x`."""
    base = as_tensor(x)
    result = _imag(base)
    result._view = View(base, _imag, _with_imag)
    return result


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
