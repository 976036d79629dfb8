"""Optimisers take a complex number for two real ones, as PyTorch's do."""

from gradatim.core.tensor import Tensor
from gradatim.ops.complex_parts import imag, real
from gradatim.ops.joining import stack


def as_reals(x: Tensor) -> Tensor:
    """Return `x` if it is real, and otherwise its two parts along a new last axis."""
    return stack([real(x), imag(x)], axis=-1) if x.dtype.kind == "c" else x


def from_reals(parts: Tensor, like: Tensor) -> Tensor:
    """Undo `as_reals` of a tensor such as `like`."""
    return parts[..., 0] + 1j * parts[..., 1] if like.dtype.kind == "c" else parts


def count(x: Tensor) -> int:
    """Return how many real numbers `x` holds."""
    return x.size * (2 if x.dtype.kind == "c" else 1)
