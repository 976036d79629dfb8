"""One model, trained on rows that are spread over the ranks."""

import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.tensor import Tensor
from gradatim.distributed.collectives import broadcast, rank, total, world_size
from gradatim.distributed.host_call import on_host
from gradatim.distributed.world import world
from gradatim.ir import Array
from gradatim.optim.optimizer import Optimizer
from gradatim.optim.peers import connected
from gradatim.optim.runs import Minimizer
from gradatim.tree import ravel

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer | Minimizer[Any])


class _Share:
    """This rank's part in a weighted mean. Compiled steps read its weight as they run."""

    weight = 0.0
    params: Sequence[Tensor] = ()

    def _mean(self, values: Array) -> Array:
        # The mean of no rows is NaN, and must count for nothing.
        return total(values * self.weight if self.weight else np.zeros_like(values))

    def from_each(self, values: Array) -> Iterator[Array]:
        for sender in range(world_size()):
            yield total(values if sender == rank() else np.zeros(values.shape))

    def total(self, values: Array) -> Array:
        # Each rank repeats the line search, where the least difference between them would grow.
        checksum = 0
        for parameter in self.params:
            checksum = zlib.crc32(parameter.numpy().tobytes(), checksum)
        checksum %= 2**16
        sums = total(np.append(values, [checksum, checksum**2]))
        # All the checksums are equal just if their variance is zero.
        if int(sums[-2]) ** 2 != world_size() * int(sums[-1]):
            raise RuntimeError(
                "DataParallel: the ranks' parameters have come apart. Change them alike on every "
                "rank, and use one kind of processor."
            )
        return sums[:-2]

    def averaged(self, values: Sequence[Tensor]) -> list[Tensor]:
        flat, unravel = ravel(list(values))
        means: list[Tensor] = unravel(on_host(self._mean, flat))
        return means


def DataParallel(optimizer: AnyOptimizer, rows: int) -> AnyOptimizer:
    """Make `optimizer` average its loss and gradients over the ranks, and return it.

    Each rank is weighted by its `rows`, so a mean over each rank's rows becomes the mean over all.
    The parameters are set to those of rank 0. When the rows change, every rank calls it again.
    """
    if not isinstance(optimizer, Optimizer | Minimizer):
        raise TypeError(f"DataParallel: expected an optimiser, got {type(optimizer).__name__}.")
    if isinstance(optimizer, Optimizer):
        optimizer._require_update("DataParallel")
    if recorder.get():
        raise RuntimeError("DataParallel: call it outside gd.jit, before the training starts.")
    if getattr(rows, "ndim", 0) or not hasattr(rows, "__index__"):
        raise TypeError(f"DataParallel: rows must be this rank's number of rows, got {rows!r}.")
    if (count := operator.index(rows)) < 0:
        raise ValueError(f"DataParallel: rows must be at least 0, got {rows}.")
    if not (everyone := int(total(np.array(count, np.int64)))):
        raise ValueError("DataParallel: no rank has any rows.")
    if world():
        broadcast(optimizer.params)
        connected(optimizer, _Share, optimizer.params).weight = count / everyone
    return optimizer
