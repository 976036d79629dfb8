"""Sets of columns, one for each entry of an array, as the rows of a boolean sparse matrix.

`x - mean(x)` would give each of n entries a set of n columns, though `var(x)` has only one row.
So a large set that is about to be repeated is replaced by one extra column, its *summary*, and
summaries are expanded last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from gradatim.ir import Array

#: A boolean `csr_array` with sorted indices and no stored zeros.
Pattern: TypeAlias = Any

MOST_ENTRIES = 2**27
_LARGEST_REPEATED = 8


def check_entries(count: int) -> None:
    if count > MOST_ENTRIES:
        raise ValueError(
            f"The derivative is not sparse: its pattern has at least {count:,} entries, and the "
            f"limit is {MOST_ENTRIES:,}. A product with a dense matrix, a solve, a mean that every "
            "output reads, or an index computed from floats links all the entries along an axis. "
            "Use gd.sparse.matrix for the first, or gd.func.jvp or hvp, which need no matrix."
        )


def from_rows(indices: Array, starts: Array, width: int) -> Pattern:
    dtype = np.int32 if max(width, len(indices)) < 2**31 else np.int64
    parts = (np.ones(len(indices), bool), *[x.astype(dtype, copy=False) for x in (indices, starts)])
    return scipy.sparse.csr_array(parts, shape=(len(starts) - 1, width))


def widened(pattern: Pattern, width: int) -> Pattern:
    return from_rows(pattern.indices, pattern.indptr, width)


def incidence(rows: Array, columns: Array, shape: tuple[int, int]) -> Pattern:
    places = rows.ravel(), columns.ravel()
    matrix = scipy.sparse.csr_array((np.ones(rows.size, bool), places), shape=shape)
    return widened(matrix, shape[1])


def product(links: Pattern, pattern: Pattern) -> Pattern:
    """Return, for each row of `links`, the union of the rows of `pattern` that it names."""
    lengths = np.diff(pattern.indptr)
    if links.nnz * int(lengths.max(initial=0)) > MOST_ENTRIES:
        starts = links.indptr[:-1][np.diff(links.indptr) > 0]
        check_entries(int(np.maximum.reduceat(lengths[links.indices], starts).sum()))
    result = links @ pattern
    result.sort_indices()
    return result


def union(patterns: Sequence[Pattern]) -> Pattern:
    result = patterns[0]
    for pattern in patterns[1:]:
        result = result if pattern is result else result + pattern
    return result


def merged(pattern: Pattern, targets: Array, size: int) -> Pattern:
    """Return `size` rows, each the union of those that have it for their target."""
    return product(incidence(targets, np.arange(targets.size), (size, targets.size)), pattern)


class Sets:
    """The patterns of one analysis. They have `columns`, and then room for summaries."""

    def __init__(self, columns: int) -> None:
        self.columns = columns
        self.width = columns + columns // 4 + 1024
        #: The columns that each summary stands for.
        self._summaries = from_rows(np.zeros(0), np.zeros(1), columns)

    def empty(self, size: int) -> Pattern:
        return from_rows(np.zeros(0), np.zeros(size + 1), self.width)

    def identity(self, size: int, first: int = 0) -> Pattern:
        return from_rows(np.arange(first, first + size), np.arange(size + 1), self.width)

    def stacked(self, patterns: Sequence[Pattern]) -> Pattern:
        if len(patterns) < 2:
            return patterns[0] if patterns else self.empty(0)
        check_entries(sum(pattern.nnz for pattern in patterns))
        return scipy.sparse.vstack(patterns, format="csr")

    def taken(self, pattern: Pattern, rows: Array) -> Pattern:
        """Return these rows. The row -1 is empty."""
        rows = rows.ravel()
        pattern = from_rows(pattern.indices, np.append(pattern.indptr, pattern.nnz), self.width)
        if np.diff(pattern.indptr)[rows].sum() > 4 * (pattern.nnz + rows.size):
            pattern = self._summarised(pattern)
            check_entries(int(np.diff(pattern.indptr)[rows].sum()))
        return pattern[rows]

    def _summarised(self, pattern: Pattern) -> Pattern:
        lengths, first = np.diff(pattern.indptr), self.columns + self._summaries.shape[0]
        large = np.flatnonzero(lengths > _LARGEST_REPEATED)
        large = large[np.argsort(-lengths[large])[: self.width - first]]
        self._summaries = self.stacked([self._summaries, self.expanded(pattern[large])])
        rows = np.arange(len(lengths))
        rows[large] = len(lengths) + np.arange(len(large))
        return self.stacked([pattern, self.identity(len(large), first)])[rows]

    def expanded(self, pattern: Pattern) -> Pattern:
        """Return `pattern` in the real columns alone."""
        if not (count := self._summaries.shape[0]):
            return widened(pattern, self.columns)
        summaries = pattern[:, self.columns : self.columns + count]
        return pattern[:, : self.columns] + product(summaries, self._summaries)
