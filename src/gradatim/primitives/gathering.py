"""Reading and adding at indices that are values of the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.ir import CONSTANT, Array, DType, Node, Shape, Type, array_type, constant
from gradatim.ir.sizes import symbolic, unguarded
from gradatim.primitives.accumulators import accumulator
from gradatim.primitives.base import Labels, Linearity, Primitive, Tangents, mixing
from gradatim.primitives.elementwise import Elementwise, convert, mul, reciprocal
from gradatim.primitives.logic import equal, less, logical_not, where
from gradatim.primitives.structural import Linear, broadcast, full, reshape, resized
from gradatim.primitives.windows import Window, band, slice_

__all__ = [
    "INDEX",
    "REFUSED",
    "gather",
    "iota",
    "last_write",
    "lowest",
    "position",
    "scatter_add",
    "scatter_max",
]

INDEX = np.dtype(np.int64)
#: Added to a negative index that must not count from the end. Every backend then refuses it, and
#: the error can still show what it was.
REFUSED = -(2**62)


def check_range(index: Array, size: int) -> bool:
    """Raise if an index is out of range, and return whether any counts from the end."""
    low, high = (int(index.min()), int(index.max())) if index.size else (0, -1)
    if REFUSED + REFUSED // 2 < low < REFUSED:
        raise IndexError(f"The index {low - REFUSED} is not between 0 and {size - 1}.")
    if low < -size or high >= size:
        worst = low if low < -size else high
        raise IndexError(f"The index {worst} is out of range for an axis of size {size}.")
    return low < 0


def _from_the_front(index: Array, size: int) -> Array:
    wraps, index = check_range(index, size), index.astype(INDEX, copy=False)
    return np.where(index < 0, index + size, index) if wraps else index


def _is_known(index: Node, size: int) -> bool:
    """Whether `index` is a constant, whose positions are the same whatever `size` stands for."""
    if index.op is not CONSTANT or unguarded(size):
        return False
    return not symbolic(size) or not (index.params["value"] < 0).any()


def _flat(xp: Any, index: Any, shape: Shape, axis: int) -> Any:
    """Return where indices along `axis` lie in a flattened array of `shape`."""
    flat = index * math.prod(shape[axis + 1 :])
    for other, size in enumerate(shape):
        if other != axis:
            steps = xp.reshape(xp.arange(size), resized((1,) * len(shape), other, size))
            flat = flat + steps * math.prod(shape[other + 1 :])
    return xp.reshape(flat, (math.prod(flat.shape),))


def _scattered(
    combine: np.ufunc, start: float, axis: int, size: int, x: Array, index: Array
) -> Array:
    shape = resized(x.shape, axis, size)
    result = np.full(math.prod(shape), start, accumulator(x.dtype, x.shape[axis]))
    terms = x.astype(result.dtype, copy=False).ravel()
    # NumPy's `at` is many times quicker on one axis.
    with np.errstate(all="ignore"):
        combine.at(result, _flat(np, _from_the_front(index, size), shape, axis), terms)
        return result.astype(x.dtype, copy=False).reshape(shape)


def lowest(dtype: DType) -> float:
    """Return the maximum of no entries."""
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def _is_a_list(shape: Shape, axis: int) -> bool:
    """Whether an index of this shape is the same along every other axis."""
    return all(size == 1 for other, size in enumerate(shape) if other != axis)


def _evenly_spaced(index: Node, shape: Shape, axis: int) -> Window | None:
    """Return the window that a constant index takes, if it is one."""
    if not _is_known(index, shape[axis]) or not _is_a_list(index.shape, axis):
        return None
    entries = _from_the_front(index.params["value"].ravel(), shape[axis])
    step = int(entries[1] - entries[0]) if entries.size > 1 else 1
    if step == 0 or (np.diff(entries) != step).any():
        return None
    return band(shape, axis, int(entries[0]), entries.size, step)


class Position(Elementwise):
    """An index into an axis of `size`, counted from the front. One out of range raises.

    Operators pass every index through it, so it is the one primitive that a backend must check.
    """

    def result_type(self, index: Type, *, size: int) -> Type:
        return array_type(super().result_type(index).shape, INDEX)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return True

    def simplify(self, type: Type, index: Node, *, size: int) -> Node | None:
        if _is_known(index, size):
            return constant(_from_the_front(index.params["value"], size))
        if index.op is self and index.params["size"] == size:
            return index
        return super().simplify(type, index, size=size)

    def spelled(self, xp: Any, index: Any, *, size: int) -> Any:
        listed = xp.reshape(index, (math.prod(index.shape),))
        return xp.reshape(xp.take(xp.arange(size), listed, axis=0), index.shape)


class _Indexed(Linear):
    """Linear in its first argument. The second holds indices along `axis`.

    The two have as many axes. Along the others, the index has the same size or size one.
    """

    def _check(self, x: Type, index: Type, axis: int) -> None:
        if index.dtype != INDEX:
            raise TypeError(f"{self.name}: the index must be {INDEX}, got {index}.")
        pairs = enumerate(zip(x.shape, index.shape, strict=False))
        fits = all(b in (1, a) for other, (a, b) in pairs if other != axis)
        if not fits or not 0 <= axis < len(x.shape) == len(index.shape):
            raise ValueError(f"{self.name}: {index} is no index along axis {axis} of {x}.")

    def labels(self, node: Node) -> list[Labels]:
        axis = node.params["axis"]
        return [
            tuple(None if a == axis or n != node.shape[a] else a for a, n in enumerate(arg.shape))
            for arg in node.args
        ]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        (x, index), (old_x, old_index) = args, node.args
        if index.ndim == old_index.ndim:
            index = reshape(index, shape=(1, *index.shape))
        params = {**node.params, "axis": node.params["axis"] + 1}
        return self(broadcast(x, shape=(size, *old_x.shape)), index, **params)


class Gather(_Indexed):
    """Read the entries that the index names, as `take_along_axis` does."""

    # Its transpose adds entries up, so what a mask hides has to be cleared first.
    transposes_masks = False

    def result_type(self, x: Type, index: Type, *, axis: int) -> Type:
        self._check(x, index, axis)
        return array_type(resized(x.shape, axis, index.shape[axis]), x.dtype)

    def evaluator(self, x: Type, index: Type, *, axis: int) -> Callable[..., Array]:
        if _is_a_list(index.shape, axis):
            return lambda x, index: x.take(index.ravel(), axis)
        return lambda x, index: np.take_along_axis(x, index, axis)

    def simplify(self, type: Type, x: Node, index: Node, *, axis: int) -> Node | None:
        if type.size == 0:
            return full(type, 0)
        # As a slice it is only addressing, and a derivative's symbolic zeros pass through it.
        window = _evenly_spaced(index, x.shape, axis)
        return slice_(x, window=window) if window else None

    def spelled(self, xp: Any, x: Any, index: Any, *, axis: int) -> Any:
        if _is_a_list(index.shape, axis):
            return xp.take(x, xp.reshape(index, (index.shape[axis],)), axis=axis)
        shape = resized(tuple(x.shape), axis, index.shape[axis])
        return xp.take_along_axis(x, xp.broadcast_to(index, shape), axis=axis)

    def labels(self, node: Node) -> list[Labels]:
        of_x, of_index = super().labels(node)
        axis = node.params["axis"]
        return [of_x, (*of_index[:axis], axis, *of_index[axis + 1 :])]

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        axis = node.params["axis"]
        return scatter_add(cotangent, node.args[1], axis=axis, size=node.args[0].shape[axis])


class ScatterAdd(_Indexed):
    """Add each entry to zeros of `size` along `axis`, where the index says. Booleans are or-ed."""

    def result_type(self, x: Type, index: Type, *, axis: int, size: int) -> Type:
        self._check(x, index, axis)
        if index.shape[axis] != x.shape[axis] or (not symbolic(size) and size < 0):
            raise ValueError(f"{self.name}: {index} can't put {x} in an axis of size {size}.")
        return array_type(resized(x.shape, axis, size), x.dtype)

    def evaluator(self, x: Type, index: Type, *, axis: int, size: int) -> Callable[..., Array]:
        return functools.partial(_scattered, np.add, 0, axis, size)

    def simplify(self, type: Type, x: Node, index: Node, *, axis: int, size: int) -> Node | None:
        return full(type, 0) if x.type.size == 0 else None

    def spelled(self, xp: Any, x: Any, index: Any, *, axis: int, size: int) -> Any:
        # The standard has no way to add at repeated indices, so this takes PyTorch's.
        shape = resized(tuple(x.shape), axis, size)
        if _is_a_list(index.shape, axis):
            listed = xp.reshape(index, (index.shape[axis],))
            return xp.index_add(xp.zeros(shape, dtype=x.dtype), axis, listed, x)
        zeros = xp.zeros((math.prod(shape),), dtype=x.dtype)
        entries = xp.reshape(x, (math.prod(x.shape),))
        return xp.reshape(xp.index_add(zeros, 0, _flat(xp, index, shape, axis), entries), shape)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return gather(cotangent, node.args[1], axis=node.params["axis"])


class ScatterMax(_Indexed):
    """The largest of the entries that the index sends to each of `size` places along `axis`."""

    linearity = Linearity.NONLINEAR
    transposes_masks = False

    def result_type(self, x: Type, index: Type, *, axis: int, size: int) -> Type:
        if x.dtype.kind == "c":
            raise TypeError(f"{self.name}: {x.dtype} has no order.")
        return scatter_add.result_type(x, index, axis=axis, size=size)

    def evaluator(self, x: Type, index: Type, *, axis: int, size: int) -> Callable[..., Array]:
        return functools.partial(_scattered, np.maximum, lowest(x.dtype), axis, size)

    def simplify(self, type: Type, x: Node, index: Node, *, axis: int, size: int) -> Node | None:
        return full(type, lowest(type.dtype)) if x.type.size == 0 else None

    def spelled(self, xp: Any, x: Any, index: Any, *, axis: int, size: int) -> Any:
        shape, entries = resized(tuple(x.shape), axis, size), xp.reshape(x, (math.prod(x.shape),))
        largest = xp.segment_max(entries, _flat(xp, index, shape, axis), math.prod(shape))
        return xp.reshape(largest, shape)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, index), (tangent, _) = node.args, tangents
        assert tangent
        # It selects, so that an entry that isn't taken may have any slope, even NaN.
        taken = logical_not(less(x, gather(node, index, axis=node.params["axis"])))
        ties = scatter_add(convert(taken, dtype=x.dtype), index, **node.params)
        zero = full(node.type, 0)
        share = where(equal(ties, zero), zero, reciprocal(ties))
        share = where(equal(node, node), share, full(node.type, math.nan))
        return mul(share, scatter_add(where(taken, tangent, full(x.type, 0)), index, **node.params))


class LastWrite(Primitive):
    """For each of `size` places, the last entry along the last axis that names it, or -1."""

    differentiable = False

    def result_type(self, index: Type, *, size: int) -> Type:
        if index.dtype != INDEX or not index.shape or (not symbolic(size) and size < 0):
            raise TypeError(f"{self.name}: {index} is no list of indices for the size {size}.")
        return array_type((*index.shape[:-1], size), INDEX)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return True

    def evaluator(self, index: Type, *, size: int) -> Callable[..., Array]:
        ordinals = np.broadcast_to(np.arange(index.shape[-1]), index.shape)
        return functools.partial(_scattered, np.maximum, -1, ordinals.ndim - 1, size, ordinals)

    def simplify(self, type: Type, index: Node, *, size: int) -> Node | None:
        return full(type, -1) if index.type.size == 0 else None

    def spelled(self, xp: Any, index: Any, *, size: int) -> Any:
        shape, count = (*index.shape[:-1], size), index.shape[-1]
        flat, places = _flat(xp, index, shape, len(shape) - 1), xp.arange(math.prod(shape))
        order = xp.argsort(flat, stable=True)
        ordered = xp.take(flat, order, axis=0)
        ends = xp.searchsorted(ordered, places, side="right")
        last = xp.where(ends > 0, ends - 1, ends)
        ordinals = xp.reshape(xp.broadcast_to(xp.arange(count), index.shape), flat.shape)
        ordinal = xp.take(ordinals, xp.take(order, last, axis=0), axis=0)
        return xp.reshape(xp.where(xp.take(ordered, last, axis=0) == places, ordinal, -1), shape)

    def labels(self, node: Node) -> list[Labels]:
        return [mixing(node.ndim, node.ndim - 1)]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], **node.params)


class Iota(Primitive):
    """0, 1, 2, … along the last axis. Once the shape is known, it is a constant."""

    differentiable = False

    def result_type(self, like: Type) -> Type:
        if not like.shape:
            raise ValueError(f"{self.name}: {like} has no axis to count along.")
        return array_type(like.shape, INDEX)

    def evaluator(self, like: Type) -> Callable[..., Array]:
        return lambda like: np.broadcast_to(np.arange(like.shape[-1], dtype=INDEX), like.shape)

    def simplify(self, type: Type, like: Node) -> Node | None:
        if symbolic(type.shape[-1]):
            return None
        return broadcast(constant(np.arange(type.shape[-1]), INDEX), shape=type.shape)

    def spelled(self, xp: Any, like: Any) -> Any:
        return xp.broadcast_to(xp.arange(like.shape[-1]), like.shape)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0])


position = Position("position", _from_the_front, kinds="iu")
gather = Gather("gather")
scatter_add = ScatterAdd("scatter_add")
scatter_max = ScatterMax("scatter_max")
last_write = LastWrite("last_write")
iota = Iota("iota")
