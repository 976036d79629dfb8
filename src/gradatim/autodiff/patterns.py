"""Sparsity patterns: the directions along which each entry of an array can move.

A pattern is an array of integers with an axis of *slots* before the array's own axes. For each
entry it lists directions in increasing order, and then `EMPTY`. It has size one along every axis
on which it doesn't depend. For x[:, None] - x[None], with two points on a line:

    pattern[:, 0, 0] = [0, EMPTY]      pattern[:, 0, 1] = [0, 1]
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradatim.autodiff.masks import without_repeats
from gradatim.ir import Array

EMPTY = 2**31 - 1


def _compact(table: Array) -> Array:
    return without_repeats(table, start=1)


def of(directions: Array) -> Array:
    """Return the pattern of `directions`, whose slots may repeat them and be in any order."""
    ordered = np.sort(_compact(directions), axis=0)
    ordered[1:][ordered[1:] == ordered[:-1]] = EMPTY
    ordered.sort(axis=0)
    used = (ordered != EMPTY).any(axis=tuple(range(1, ordered.ndim)))
    return _compact(ordered[used])


def _widened(patterns: Sequence[Array]) -> list[Array]:
    shape = np.broadcast_shapes(*[pattern.shape[1:] for pattern in patterns])
    return [np.broadcast_to(pattern, (len(pattern), *shape)) for pattern in patterns]


def union(patterns: Sequence[Array]) -> Array:
    return of(np.concatenate(_widened(patterns)))


def intersection(a: Array, b: Array) -> Array:
    return of(np.where(slots(a, b) < len(b), a, EMPTY))


def slots(directions: Array, pattern: Array) -> Array:
    """Return the slot that each of `directions` has in `pattern`, or `len(pattern)` if none."""
    directions, pattern = _widened([directions, pattern])
    # With its entry's number in the high bits, one search serves all the entries.
    entries = np.arange(pattern[0].size, dtype=np.int64).reshape(pattern.shape[1:])
    keys, wanted = (
        np.moveaxis(pattern + (entries << 32), 0, -1).ravel(),
        directions + (entries << 32),
    )
    places = np.minimum(np.searchsorted(keys, wanted), keys.size - 1)
    found = (keys[places] == wanted) & (directions != EMPTY)
    return _compact(np.where(found, places - entries * len(pattern), len(pattern)))


def into_slots(pattern: Array, axes: Iterable[int]) -> Array:
    """Return the directions of all the entries along `axes`, which are left with size one."""
    moved = [axis + 1 for axis in axes]
    shape = [1 if axis in moved else size for axis, size in enumerate(pattern.shape)]
    return np.moveaxis(pattern, moved, range(1, len(moved) + 1)).reshape(-1, *shape[1:])


def onto(pattern: Array, labels: Sequence[Any], target: Sequence[Any]) -> Array:
    """Return the pattern for axes labelled `target`. It is the union along all other axes."""
    kept = {
        i: axis for axis, i in enumerate(labels) if i is not None and pattern.shape[axis + 1] > 1
    }
    order = [kept[label] for label in target if label in kept]
    others = [axis for axis in range(len(labels)) if axis not in order]
    merged = of(into_slots(pattern, others))
    shape = [merged.shape[kept[label] + 1] if label in kept else 1 for label in target]
    return merged.transpose(0, *[axis + 1 for axis in order + others]).reshape(len(merged), *shape)


def weights_of(pattern: Array, weights: Array) -> Array:
    """Return the weight of the direction in each slot. That of an empty one is one."""
    found: Array = np.append(weights, 1)[np.minimum(pattern, len(weights))]
    return found


def weighted(pattern: Array, weights: Array) -> Array:
    """Return `pattern` without the directions that have no weight."""
    return of(np.where(weights_of(pattern, weights) != 0, pattern, EMPTY))
