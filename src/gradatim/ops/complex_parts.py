"""The parts of complex numbers."""

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.creation import zeros_like
from gradatim.ops.operands import unary

__all__ = ["conj", "imag", "real"]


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
