"""Where NumPy would keep the entries of a view. That decides which reshapes are copies."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gradatim.ir import Array, Shape
from gradatim.ir.sizes import symbolic


class Layout(NamedTuple):
    """A view of a tensor whose entries are in C order. Strides count entries, not bytes."""

    #: `None` if it depends on a traced index.
    offset: int | None
    shape: Shape
    #: Zero along an axis of size one, so that equal views have equal layouts.
    strides: Shape

    def moved(self, distance: int) -> int | None:
        return None if self.offset is None else self.offset + distance

    def reshaped(self, shape: Shape) -> Layout | None:
        """Return the same entries in another shape, or `None` if no strides can reach them."""
        if 0 in shape:
            return Layout(self.offset, shape, (0,) * len(shape))
        # Axes merge where one steps over the whole of the next. New axes must divide those runs.
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
                runs.append((outer * size, stride))
        strides, covered = [], 1
        for size in reversed(shape):
            strides.append(0 if size == 1 or not runs else covered * runs[-1][1])
            covered *= size
            if runs and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs else Layout(self.offset, shape, tuple(reversed(strides)))

    def is_contiguous(self) -> bool:
        return 0 in self.shape or self.strides == contiguous(self.shape).strides

    def may_overlap(self, other: Layout) -> bool:
        """Whether two views of one base have an entry in common, or might."""
        if None in (self.offset, other.offset) or symbolic((*self, *other)):
            return True
        effort: Any = 1000
        return bool(np.may_share_memory(self._addresses(), other._addresses(), max_work=effort))

    def _addresses(self) -> Array:
        """Return an array for NumPy to reason about. It has no memory, and must not be read."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": "|u1", "version": 3}
        start = (1 + (self.offset or 0), True)
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": start}))

    def positions(self) -> Array:
        """Return where each entry lies in the flattened base."""
        steps = np.ix_(*[np.arange(n) * s for n, s in zip(self.shape, self.strides, strict=True)])
        return np.asarray(sum(steps, np.int64(self.offset or 0)))


def contiguous(shape: Shape) -> Layout:
    """Return the layout of a tensor that is no view."""
    strides = [0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return Layout(0, shape, tuple(strides))
