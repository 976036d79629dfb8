"""How an optimiser reaches its copies in other processes."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from gradatim.core.tensor import Tensor
from gradatim.ir import Array


class Peers(Protocol):
    """`gd.distributed.DataParallel` gives an optimiser one."""

    #: This process's share of all the rows.
    weight: float

    def total(self, values: Array) -> Array:
        """Return the sum of a vector over the processes, whose parameters must be equal."""

    def in_turn(self, values: Array) -> Iterator[Array]:
        """Yield each process's array, which must all have one shape."""

    def averaged(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Return the weighted mean of each tensor, by one exchange, which may be compiled."""


P = TypeVar("P", bound=Peers)


class HasPeers:
    """A base of every optimiser."""

    _peers: Peers | None = None


def connected(optimizer: HasPeers, kind: type[P]) -> P:
    """Return the optimiser's peers, which are made only once, since compiled steps hold them."""
    if not isinstance(optimizer._peers, kind):
        optimizer._peers = kind()
    return optimizer._peers
