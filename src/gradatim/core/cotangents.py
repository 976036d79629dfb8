"""What a step of the tape passes back."""

from typing import NamedTuple, TypeAlias

from gradatim.core.tensor import Tensor


class Masked(NamedTuple):
    """A cotangent that is a symbolic zero wherever `mask` is false."""

    value: Tensor
    mask: Tensor


class Padded(Masked):
    """A masked cotangent whose value holds zeros outside the mask, as that of a slice does."""

    __slots__ = ()


def unless_covered(cotangent: Masked) -> Tensor | Masked:
    """Return `cotangent`, without its mask if that is known to hide nothing."""
    if cotangent.mask._home:
        return cotangent
    mask = cotangent.mask._value
    if 0 in mask.strides:
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides)]
    return cotangent.value if mask.all() else cotangent


#: `None` is a symbolic zero.
Cotangent: TypeAlias = Tensor | Masked | None
