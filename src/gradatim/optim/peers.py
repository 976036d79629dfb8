"""How an optimiser reaches its copies in other processes."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from gradatim.core.tensor import Tensor
from gradatim.ir import Array


class Peers(Protocol):
    """`gd.distributed.DataParallel` gives an optimiser one."""

    #: This process's share of all the rows.
    weight: float
    params: Sequence[Tensor]

    def total(self, values: Array) -> Array:
        """Return the sum of a vector over the processes, whose parameters must be equal."""

    def from_each(self, values: Array) -> Iterator[Array]:
        """Yield each process's array, which must all have one shape."""

    def averaged(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Return the weighted mean of each tensor, by one exchange, which may be compiled."""


P = TypeVar("P", bound=Peers)
# By the id of a parameter, which the peers keep alive.
_latest: weakref.WeakValueDictionary[int, Peers] = weakref.WeakValueDictionary()


class HasPeers:
    """A base of every optimiser."""

    _peers: Peers | None = None


def connected(optimizer: HasPeers, kind: type[P], params: Sequence[Tensor]) -> P:
    """Return the optimiser's peers, which are made only once, since compiled steps hold them."""
    if not isinstance(optimizer._peers, kind):
        optimizer._peers = kind()
    optimizer._peers.params = params
    _latest.update(dict.fromkeys(map(id, params), optimizer._peers))
    return optimizer._peers


def peers_of(parameter: Tensor) -> Peers | None:
    """Return the peers of the optimiser of `parameter` that was connected last."""
    return _latest.get(id(parameter))
