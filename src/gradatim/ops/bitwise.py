"""Operations on the bits of integers and booleans."""

from gradatim import primitives as p
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import applied, binary, unary

__all__ = [
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
]


@binary
def bitwise_and(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 & x2`."""
    return applied("bitwise_and", p.bitwise_and, x1, x2)


@binary
def bitwise_or(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 | x2`."""
    return applied("bitwise_or", p.bitwise_or, x1, x2)


@binary
def bitwise_xor(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 ^ x2`."""
    return applied("bitwise_xor", p.bitwise_xor, x1, x2)


@unary
def bitwise_invert(x: Tensor, /) -> Tensor:
    """Return `~x`."""
    return applied("bitwise_invert", p.bitwise_invert, x)


@binary
def bitwise_left_shift(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 << x2`."""
    return applied("bitwise_left_shift", p.bitwise_left_shift, x1, x2)


@binary
def bitwise_right_shift(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 >> x2`."""
    return applied("bitwise_right_shift", p.bitwise_right_shift, x1, x2)
