"""How an optimiser reaches its copies in other processes."""

from collections.abc import Sequence
from typing import Protocol

from gradatim.core.tensor import Tensor
from gradatim.ir import Array


class Peers(Protocol):
    """`gd.distributed.DataParallel` gives an optimiser one."""

    def average(self, values: Array) -> Array:
        """Return the weighted mean of a vector over the processes."""

    def averaged(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Return the weighted mean of each tensor, by one exchange, which may be compiled."""
