"""Sparse solves by SuperLU. A factorisation is kept, and found again by the matrix's contents.

So it serves the derivatives of every order, which solve with the same matrix or its transpose,
whether they run on the tape, in a compiled function or in a loop.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from gradatim.ir import Array

#: The latest factorisations are kept up to the first size. Up to the second, and the very last one
#: at any size, they are kept while the array of their entries is alive.
_BYTES_KEPT, _BYTES_KEPT_IN_USE = 2**26, 2**30
_MOST_KEPT = 256


class _Factorisation:
    """Of a stack of matrices."""

    def __init__(self, entries: Array, rows: Array, columns: Array, size: int) -> None:
        self._entries, self._rows, self._columns = entries.copy(), rows.copy(), columns.copy()
        self.factors = [
            _factors(entries[at], rows[at], columns[at], size, at)
            for at in np.ndindex(entries.shape[:-1])
        ]
        stored = sum(factors.nnz for factors in self.factors if factors)
        self.bytes = (entries.itemsize + 4) * stored + entries.nbytes + 2 * rows.nbytes
        self.owner: Callable[[], Array | None] = lambda: None

    def orientation(self, entries: Array, rows: Array, columns: Array) -> str | None:
        """Return SuperLU's name for how this matrix gives the other, if it does."""
        if np.array_equal(entries, self._entries):
            for name, first, second in (("N", rows, columns), ("T", columns, rows)):
                if np.array_equal(first, self._rows) and np.array_equal(second, self._columns):
                    return name
        return None


def _factors(entries: Array, rows: Array, columns: Array, size: int, at: tuple[int, ...]) -> Any:
    if not np.isfinite(entries).all():
        return None
    try:
        return scipy.sparse.linalg.splu(
            scipy.sparse.csc_array((entries, (rows, columns)), shape=(size, size))
        )
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        example = f" of example {', '.join(map(str, at))}" if at else ""
        raise RuntimeError(
            f"sparse.solve: the {size} × {size} matrix{example} is singular. Look for an empty row "
            "or column, or for a missing boundary condition."
        ) from None


#: The latest comes last. There is no lock, since the death of any array may call `_evict`.
_kept: dict[Hashable, _Factorisation] = {}


def _evict(_: object = None) -> None:
    total = 0
    for age, (key, kept) in enumerate(reversed(_kept.copy().items())):
        in_use = kept.owner() is not None and (not age or total + kept.bytes <= _BYTES_KEPT_IN_USE)
        if age < _MOST_KEPT and (in_use or total + kept.bytes <= _BYTES_KEPT):
            total += kept.bytes
        else:
            _kept.pop(key, None)


def solve(entries: Array, b: Array, rows: Array, columns: Array) -> Array:
    """Evaluate the primitive. A matrix with an entry that isn't finite gives NaN."""
    size = b.shape[entries.ndim - 1]
    key = (size, entries.shape, entries.dtype, zlib.crc32(np.ascontiguousarray(entries).data))
    found = _kept.pop(key, None)
    orientation = found.orientation(entries, rows, columns) if found else None
    if found is None or orientation is None:
        found, orientation = _Factorisation(entries, rows, columns, size), "N"
    _kept[key] = found
    if found.owner() is None:
        found.owner = weakref.ref(entries, _evict)
        _evict()
    sides = b.reshape(len(found.factors), size, -1)
    x = np.full(sides.shape, np.nan, b.dtype)
    for at, factors in enumerate(found.factors):
        if factors:
            x[at] = factors.solve(sides[at], orientation)
    return x.reshape(b.shape)
