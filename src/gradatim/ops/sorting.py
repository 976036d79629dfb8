"""Sorting, and the distinct entries of an array."""

from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor, from_array
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import unguarded
from gradatim.ops.arguments import ordered
from gradatim.ops.axes import integer, part
from gradatim.ops.known_values import values_of
from gradatim.ops.manipulation import axis_or_flat, flip, moveaxis
from gradatim.ops.operands import Operand
from gradatim.ops.selection import take

__all__ = [
    "argsort",
    "sort",
    "top_k",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]


def _lines(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` with the axis to sort last, and where that axis belongs."""
    x, axis = axis_or_flat(name, ordered(name, x), axis)
    return moveaxis(x, axis, -1), axis


def _ascending(lines: Tensor) -> Tensor:
    return emit(p.gather, lines, emit(p.argsort, lines), axis=lines.ndim - 1)


def _descending_order(lines: Tensor) -> Tensor:
    # Reversed on the way in and on the way out, equal entries keep their order.
    return lines.shape[-1] - 1 - flip(emit(p.argsort, flip(lines, -1)), -1)


@operator
def argsort(
    x: Tensor, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the indices that sort `x` along `axis`. Equal entries always keep their order."""
    lines, axis = _lines("argsort", x, axis)
    return moveaxis(_descending_order(lines) if descending else emit(p.argsort, lines), -1, axis)


@operator
def sort(
    x: Tensor, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return `x` sorted along `axis`, with NaN as the largest. Gradients follow their entries."""
    lines, axis = _lines("sort", x, axis)
    result = flip(_ascending(flip(lines, -1)), -1) if descending else _ascending(lines)
    return moveaxis(result, -1, axis)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@operator
def _top_k(x: Tensor, k: int, axis: int) -> tuple[Tensor, Tensor]:
    lines, axis = _lines("top_k", x, integer("top_k", "axis", axis))
    k, size = integer("top_k", "k", k), lines.shape[-1]
    if k < 0 or (not unguarded(size) and k > size):
        raise ValueError(f"top_k: k must be from 0 to the length of the axis, {size}, got {k}.")
    indices = part(_descending_order(lines), lines.ndim - 1, 0, k)
    values = emit(p.gather, lines, indices, axis=lines.ndim - 1)
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)


def top_k(x: Operand, /, k: int, axis: int = -1) -> TopK:
    """Return the `k` largest entries along `axis`, largest first, and their indices.

    NaN is the largest, and equal entries keep their order.

    >>> values, indices = gd.top_k([3.0, 9.0, 1.0, 9.0], 3)
    >>> values.tolist(), indices.tolist()
    ([9.0, 9.0, 3.0], [1, 3, 0])
    """
    return TopK(*_top_k(as_tensor(x), k, axis))


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(name: str, x: Operand) -> UniqueAll:
    _, *found = np.unique_all(values_of(x, name))
    indices, inverse, counts = (from_array(np.array(part, p.INDEX)) for part in found)
    return UniqueAll(take(as_tensor(x), indices), indices, inverse, counts)


def unique_all(x: Operand, /) -> UniqueAll:
    """Return `unique_values`, where each is first, which one each entry is, and their counts."""
    return _unique("unique_all", x)


def unique_counts(x: Operand, /) -> UniqueCounts:
    """Return `unique_values`, and how often each occurs."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """Return `unique_values`, and which of them each entry of `x` is."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """Return the distinct entries, sorted. Each has the gradient of its first occurrence.

    `x` can't be traced, since the shape of the result depends on its values.
    """
    return _unique("unique_values", x).values
