"""The parts of complex numbers."""

import math
from dataclasses import dataclass

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.layouts import Layout
from gradatim.core.links import Link
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.core.views import as_view
from gradatim.ops.applying import binary, unary
from gradatim.ops.comparison import where
from gradatim.ops.creation import zeros_like
from gradatim.ops.manipulation import Reshape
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


@dataclass(slots=True)
class Part(Link):
    """The real or the imaginary part."""

    imaginary: bool
    strided = False

    def read(self, x: Tensor) -> Tensor:
        return _imag(x) if self.imaginary else _real(x)

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        if x.dtype.kind != "c":
            raise ValueError(f"A tensor of {x._type} has no imaginary part to write to.")
        return _complex(_real(x), value) if self.imaginary else _complex(value, _imag(x))

    def layout(self, layout: Layout) -> Layout:
        # From here on it counts real numbers, of which each entry has two.
        offset = None if layout.offset is None else 2 * layout.offset + self.imaginary
        return Layout(offset, layout.shape, tuple(2 * stride for stride in layout.strides))


def real(x: Operand, /) -> Tensor:
    """Return the real part of `x`, as a view."""
    x = as_tensor(x)
    return as_view(_real(x), x, Part(False) if x.dtype.kind == "c" else Reshape(x.shape))


def imag(x: Operand, /) -> Tensor:
    """Return the imaginary part of `x`, as a view."""
    x = as_tensor(x)
    return as_view(_imag(x), x, Part(True))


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
