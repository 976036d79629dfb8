"""Linear systems whose matrix is given by its band, or by a list of its entries.

SciPy solves them, so every backend runs them on the host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type
from gradatim.primitives.base import Labels, LinearInRest, Tangents, mixing
from gradatim.primitives.elementwise import mul, neg, total
from gradatim.primitives.gathering import INDEX, gather, scatter_add
from gradatim.primitives.structural import broadcast, full, permute, reduce_sum, reshape, resized
from gradatim.primitives.windows import band, narrow, pad

__all__ = ["StructuredSolve", "banded_solve", "sparse_solve"]


class StructuredSolve(LinearInRest):
    """The `x` with `A @ x = b`, from the entries of `A`, `b`, and any indices that place them.

    After its stack and its rows, `b` may have any number of axes.
    """

    #: How many axes the entries of one matrix have.
    axes: int

    def _stack(self, node: Node) -> int:
        return node.args[0].ndim - self.axes

    def _check(self, entries: Type, b: Type) -> None:
        stack = len(entries.shape) - self.axes
        fits = 0 <= stack < len(b.shape) and entries.shape[:stack] == b.shape[:stack]
        if not fits or not b.inexact or entries.dtype != b.dtype:
            raise ValueError(f"{self.name}: {b} is no right-hand side for {entries}.")

    def _times(self, node: Node, entries: Node) -> Node:
        """Return the product of the result with the matrix that has these other `entries`."""
        raise NotImplementedError

    def spelled(self, xp: Any, *args: Any, **params: Any) -> Any:
        return getattr(xp.prim.ops, self.name)(*args, **params)

    def simplify(self, type: Type, *args: Node, **params: Any) -> Node | None:
        return full(type, 0) if type.size == 0 else None

    def labels(self, node: Node) -> list[Labels]:
        stack = self._stack(node)
        of_matrix = (*range(stack), *[None] * self.axes)
        return [of_matrix, mixing(node.ndim, stack), *[of_matrix] * (len(node.args) - 2)]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        pairs = list(zip(args, node.args, strict=True))
        if any(new.ndim > old.ndim for new, old in (pairs[0], *pairs[2:])):
            whole = [broadcast(new, shape=(size, *old.shape)) for new, old in pairs]
            return self(*whole, **node.params)
        # With one matrix for all, the examples are more columns.
        columns = permute(args[1], axes=(*range(1, node.ndim + 1), 0))
        x = self(args[0], columns, *args[2:], **node.params)
        return permute(x, axes=(node.ndim, *range(node.ndim)))

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        change, db = tangents[:2]
        residual = total([db, change and neg(self._times(node, change))])
        return residual and self(node.args[0], residual, *node.args[2:], **node.params)


def _with_axes(x: Node, ndim: int) -> Node:
    return reshape(x, shape=(*x.shape, *[1] * (ndim - x.ndim)))


class SparseSolve(StructuredSolve):
    """The entries come with their rows and columns. Those at one place add up."""

    axes = 1

    def result_type(self, entries: Type, b: Type, rows: Type, columns: Type) -> Type:
        self._check(entries, b)
        if any((index.shape, index.dtype) != (entries.shape, INDEX) for index in (rows, columns)):
            raise ValueError(f"{self.name}: {rows} and {columns} are no places for {entries}.")
        return b

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        # It may raise, in a branch that is never taken.
        return False

    def evaluator(self, *types: Type) -> Callable[..., Array]:
        from gradatim.primitives.superlu import solve  # SciPy is slow to import.

        return solve

    def _times(self, node: Node, entries: Node) -> Node:
        axis = self._stack(node)
        entries, rows, columns = (_with_axes(x, node.ndim) for x in (entries, *node.args[2:]))
        read = gather(node, columns, axis=axis)
        terms = mul(broadcast(entries, shape=read.shape), read)
        return scatter_add(terms, rows, axis=axis, size=node.shape[axis])

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        entries, _, rows, columns = node.args
        return self(entries, cotangent, columns, rows)


class BandedSolve(StructuredSolve):
    """LAPACK's layout: A[i, j] is `entries[upper + i - j, j]`. A singular matrix gives NaN."""

    axes = 2

    def result_type(self, entries: Type, b: Type, *, upper: int) -> Type:
        self._check(entries, b)
        *stack, width, size = entries.shape
        if not 0 <= upper < width or b.shape[len(stack)] != size:
            raise ValueError(f"{self.name}: {entries} is no band for {b}, with {upper} above.")
        return b

    def evaluator(self, entries: Type, b: Type, *, upper: int) -> Callable[..., Array]:
        return functools.partial(_solve_bands, upper)

    def _times(self, node: Node, entries: Node) -> Node:
        axis = self._stack(node)
        x = reshape(node, shape=(*node.shape[:axis], 1, *node.shape[axis:]))
        shape = resized(x.shape, axis, entries.shape[axis])
        terms = mul(broadcast(_with_axes(entries, x.ndim), shape=shape), broadcast(x, shape=shape))
        return reduce_sum(_by_rows(terms, axis, node.params["upper"]), axes=(axis,))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        entries, upper, axis = node.args[0], node.params["upper"], self._stack(node)
        width = entries.shape[axis]
        flipped = narrow(_by_rows(entries, axis, upper), axis, width - 1, width, -1)
        return self(flipped, cotangent, upper=width - 1 - upper)


def _by_rows(x: Node, axis: int, upper: int) -> Node:
    """Shift each diagonal of a band, so that the next axis counts rows in place of columns."""
    before, (width, size), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    # Lines that are read as one entry shorter than they are start one place later each.
    longer = resized(x.shape, axis + 1, size + width)
    lines = pad(x, window=band(longer, axis + 1, 0, size), shape=longer)
    flat = reshape(lines, shape=(*before, width * (size + width), *after))
    shorter = narrow(flat, axis, 0, width * (size + width - 1))
    skewed = reshape(shorter, shape=(*before, width, size + width - 1, *after))
    return narrow(skewed, axis + 1, upper, size)


def _solve_bands(upper: int, entries: Array, b: Array) -> Array:
    *stack, width, size = entries.shape
    count = math.prod(stack)
    bands, columns = entries.reshape(count, width, size), b.reshape(count, size, -1)
    # End to end, the matrices are one band. Only a fault in one can reach the others.
    x = _solve_end_to_end(upper, bands, columns)
    if count > 1 and not np.isfinite(x).all():
        x = np.stack([_solve_end_to_end(upper, bands[[i]], columns[[i]]) for i in range(count)])
    return x.reshape(b.shape)


def _solve_end_to_end(upper: int, bands: Array, b: Array) -> Array:
    from scipy.linalg import get_lapack_funcs

    count, width, size = bands.shape
    lower, columns = width - 1 - upper, b.reshape(count * size, -1)
    diagonals = np.array(bands.swapaxes(0, 1), order="C")
    for offset, diagonal in enumerate(diagonals, -upper):
        diagonal[:, slice(-offset) if offset <= 0 else slice(max(size - offset, 0), None)] = 0
    diagonals = diagonals.reshape(width, -1)
    if lower == upper == 1 and len(columns) > 1:
        above, middle, below = diagonals
        *_, x, info = get_lapack_funcs("gtsv", [b])(below[:-1], middle, above[1:], columns)
    else:
        # Exchanging rows fills `lower` more diagonals.
        room = np.zeros((lower + width, len(columns)), b.dtype, order="F")
        room[lower:] = diagonals
        *_, x, info = get_lapack_funcs("gbsv", [b])(lower, upper, room, columns, overwrite_ab=True)
    return np.full_like(x, np.nan) if info else np.asarray(x)


sparse_solve = SparseSolve("sparse_solve")
banded_solve = BandedSolve("banded_solve")
