"""Group the columns and the rows of a pattern, so that a few passes give all its entries.

A forward pass seeds all the columns of one colour, and gives their sum. An entry can be read from
it if no other column of that colour has one in its row. Reverse passes do the same for rows.

    a b c d      A dense row would give each column a colour of its own. Here it comes from one
    e f . .      reverse pass, and the other rows from two forward ones: for the first column,
    g . h .      and for all the rest. If the matrix is symmetric, that first column gives the
    i . . j      first row too.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy.sparse

from gradatim.ir import Array
from gradatim.sparse._sets import Pattern

#: A reverse pass stores what a forward one uses at once.
_REVERSE_COST = 1.5
_MOST_TRIES = 4


class Colouring(NamedTuple):
    #: The colour of each column and of each row, or -1 if no pass seeds it.
    columns: Array
    rows: Array
    #: For each entry of the pattern, whether it is read from its column's pass, or from its row's.
    by_column: Array


def count(colours: Array) -> int:
    return int(colours.max(initial=-1)) + 1


def rows_of_entries(pattern: Pattern) -> Array:
    return np.repeat(np.arange(pattern.shape[0], dtype=np.int32), np.diff(pattern.indptr))


def symmetric(pattern: Pattern) -> Colouring:
    """Colour a symmetric pattern. Of two mirrored entries, that in the shorter row is read."""
    lengths, rows, columns = np.diff(pattern.indptr), rows_of_entries(pattern), pattern.indices
    shorter = np.sign(lengths[rows] - lengths[columns])
    by_column = np.where(shorter == 0, rows <= columns, shorter < 0)
    colours = _greedy(columns, rows, by_column, pattern.shape, math.inf)
    assert colours is not None
    return Colouring(colours, colours, by_column)


def general(pattern: Pattern, forward: bool, reverse: bool) -> Colouring:
    """Colour a pattern for the modes that may be used, with the least work that a few tries find.

    Reverse passes give the entries that lie in a long row and in a short column.
    """
    rows, columns = rows_of_entries(pattern), pattern.indices
    in_row, in_column = np.diff(pattern.indptr), np.bincount(columns, minlength=pattern.shape[1])
    if forward and reverse:
        splits = _splits(pattern, in_row, in_column)
    else:
        splits = [(0, math.inf if forward else 0, math.inf)]
    best, least = None, math.inf
    for bound, row_limit, column_limit in splits[:_MOST_TRIES]:
        if bound >= least:
            break
        by_column = (in_row <= row_limit)[rows] | (in_column > column_limit)[columns]
        of_columns = _greedy(columns, rows, by_column, pattern.shape[::-1], least)
        of_rows = _greedy(rows, columns, ~by_column, pattern.shape, least)
        if of_columns is None or of_rows is None:
            continue
        if (cost := _cost(count(of_columns), count(of_rows))) < least:
            best, least = Colouring(of_columns, of_rows, by_column), cost
    assert best is not None
    return best


def _cost(forward: int, reverse: int) -> float:
    # Each mode computes the function once more.
    return forward + _REVERSE_COST * reverse + bool(forward) + bool(reverse)


def _splits(pattern: Pattern, in_row: Array, in_column: Array) -> list[tuple[float, float, float]]:
    """Return lengths beyond which rows and columns are long, each pair after its least cost."""

    def limits(lengths: Array) -> set[int]:
        return {int(lengths[lengths <= 2**k].max(initial=0)) for k in range(1, 32, 2)}

    long_rows = {n: pattern.T @ (in_row > n).astype(np.int32) for n in {0, *limits(in_row)}}
    long_columns = {n: pattern @ (in_column > n).astype(np.int32) for n in limits(in_column)}
    found = {}
    for row_limit, column_limit in itertools.product(sorted(long_rows), sorted(long_columns)):
        forward = np.where(in_row > row_limit, long_columns[column_limit], in_row).max(initial=0)
        reverse = long_rows[row_limit][in_column <= column_limit].max(initial=0)
        # All the splits that leave one mode with nothing to do are the same.
        key = (row_limit, column_limit) if forward and reverse else bool(forward)
        found[key] = (_cost(int(forward), int(reverse)), float(row_limit), float(column_limit))
    return sorted(found.values())


def _greedy(
    lines: Array, crossings: Array, read: Array, shape: tuple[int, int], most: float
) -> Array | None:
    """Give each line in turn the first colour that spoils no entry that is `read`.

    Each entry lies on a line, at a crossing. It returns `None` once there are `most` colours.
    """
    # A crossing has a set of the colours of all its entries, and one of those that are read.
    size = shape[1]
    checked = np.where(read, crossings, crossings + size)
    is_checked = np.bincount(checked, minlength=2 * size) > 0
    marked = np.concatenate([crossings, crossings[read] + size])
    needed = is_checked[marked]
    markers = np.concatenate([lines, lines[read]])[needed]
    checks, check_starts = _by_line(lines, checked, (shape[0], 2 * size))
    marks, mark_starts = _by_line(markers, marked[needed], (shape[0], 2 * size))
    colours, used = [-1] * shape[0], [0] * (2 * size)
    for line in np.flatnonzero(np.bincount(lines[read])).data:
        taken = 0
        for at in checks[check_starts[line] : check_starts[line + 1]]:
            taken |= used[at]
        bit = ~taken & (taken + 1)
        for at in marks[mark_starts[line] : mark_starts[line + 1]]:
            used[at] |= bit
        colours[line] = colour = bit.bit_length() - 1
        if colour >= most:
            return None
    return np.array(colours, np.int32)


def _by_line(lines: Array, values: Array, shape: tuple[int, int]) -> tuple[memoryview, memoryview]:
    """Return the values in the order of their lines, and where each line starts."""
    matrix = scipy.sparse.csr_array((np.ones(len(lines), bool), (lines, values)), shape=shape)
    return memoryview(matrix.indices), memoryview(matrix.indptr)
