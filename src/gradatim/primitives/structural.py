"""Linear primitives that move, repeat or add up entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias

import numpy as np

from gradatim.ir import CONSTANT, Array, Node, Shape, Type, array_type, constant
from gradatim.ir.sizes import symbolic
from gradatim.primitives.base import Labels, Linearity, Primitive, Tangents

__all__ = [
    "Reduction",
    "Window",
    "aligned",
    "broadcast",
    "concat",
    "counts",
    "full",
    "pad",
    "permute",
    "reduce_sum",
    "reshape",
    "slice_",
    "squeezed",
    "uniform_value",
    "whole",
]

#: The entries taken along each axis, as (start, count, step).
Window: TypeAlias = tuple[tuple[int, int, int], ...]

# Up to here, filling an array is several times quicker than making NumPy's view.
_LARGEST_FILLED = 1024


def full(type: Type, value: complex) -> Node:
    """Return a node of this type that holds `value` everywhere."""
    return broadcast(constant(value, type.dtype), shape=type.shape)


def uniform_value(node: Node) -> Any:
    """Return the Python number that fills `node`, or `None` if it isn't known to be one."""
    source = node.args[0] if node.op is broadcast else node
    if source.op is CONSTANT and source.type.size == 1:
        return source.params["value"].item()
    return None


def whole(shape: Shape) -> Window:
    """Return the window that takes everything."""
    return tuple((0, size, 1) for size in shape)


def band(shape: Shape, axis: int, start: int, count: int) -> Window:
    """Return the window that takes `count` entries along one axis, and all along the others."""
    return tuple((start, count, 1) if i == axis else (0, n, 1) for i, n in enumerate(shape))


def counts(window: Window) -> Shape:
    """Return the shape of what a window takes."""
    return tuple(count for _, count, _ in window)


def aligned(shape: Shape, ndim: int) -> Shape:
    """Return `shape` with leading ones, so that it has `ndim` axes."""
    return (1,) * (ndim - len(shape)) + shape


def _slices(window: Window) -> tuple[Any, ...]:
    spans = [(start, start + count * step, step) for start, count, step in window]
    # The ellipsis keeps a result with no axes an array.
    return (*[slice(start, stop if stop >= 0 else None, step) for start, stop, step in spans], ...)


def _span_fits(start: int, count: int, step: int, size: int) -> bool:
    if symbolic((start, count, size)):
        # It is checked again when the sizes are known.
        return step != 0
    inside = count > 0 and 0 <= start < size and 0 <= start + (count - 1) * step < size
    return step != 0 and (inside or count == 0)


def _check_window(name: str, window: Window, shape: Shape) -> None:
    fits = len(window) == len(shape) and all(
        _span_fits(*span, size) for span, size in zip(window, shape, strict=True)
    )
    if not fits:
        raise ValueError(f"{name}: the window {window} doesn't fit in the shape {shape}.")


def _window_labels(window: Window, shape: Shape) -> Labels:
    return tuple(axis if window[axis] == (0, size, 1) else None for axis, size in enumerate(shape))


class Linear(Primitive):
    """A primitive that is its own derivative."""

    linearity = Linearity.LINEAR
    transposes_masks = True

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        args = [
            tangent or (full(arg.type, 0) if arg.type.inexact else arg)
            for arg, tangent in zip(node.args, tangents, strict=True)
        ]
        return self(*args, **node.params)


class Broadcast(Linear):
    """Repeat along new leading axes and along axes of size one."""

    transposes_masks = False

    def result_type(self, x: Type, *, shape: Shape) -> Type:
        padded = aligned(x.shape, len(shape))
        if len(padded) > len(shape) or any(
            a not in (1, b) for a, b in zip(padded, shape, strict=True)
        ):
            raise ValueError(f"{self.name}: can't broadcast {x.shape} to {shape}.")
        return array_type(shape, x.dtype)

    def evaluator(self, x: Type, *, shape: Shape) -> Callable[..., Array]:
        if math.prod(shape) > _LARGEST_FILLED:
            return lambda value: np.broadcast_to(value, shape)
        dtype = x.dtype

        def filled(value: Array) -> Array:
            result = np.empty(shape, dtype)
            result[...] = value
            return result

        return filled

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def simplify(self, type: Type, x: Node, *, shape: Shape) -> Node | None:
        if x.shape == shape:
            return x
        if x.op is self:
            return self(x.args[0], shape=shape)
        if x.op is CONSTANT and x.type.size == 1 and x.ndim:
            return self(reshape(x, shape=()), shape=shape)
        if x.type.size == type.size and x.op is not CONSTANT:
            return reshape(x, shape=shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        (x,) = node.args
        axes = range(node.ndim - x.ndim, node.ndim)
        return [
            tuple(a if node.shape[a] == n else None for a, n in zip(axes, x.shape, strict=True))
        ]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        lined_up = reshape(args[0], shape=(size, *aligned(node.args[0].shape, node.ndim)))
        return self(lined_up, shape=(size, *node.shape))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        (x,) = node.args
        padded = aligned(x.shape, node.ndim)
        axes = tuple(axis for axis, size in enumerate(node.shape) if padded[axis] != size)
        return reshape(reduce_sum(cotangent, axes=axes), shape=x.shape)


def unbroadcast(node: Node) -> Node:
    """Return the smallest array that broadcasts to `node`, with as many axes as it has."""
    if node.op is not broadcast:
        return node
    return reshape(node.args[0], shape=aligned(node.args[0].shape, node.ndim))


class Reshape(Linear):
    def result_type(self, x: Type, *, shape: Shape) -> Type:
        if math.prod(shape) != x.size:
            raise ValueError(f"{self.name}: can't reshape {x.shape} to {shape}.")
        return array_type(shape, x.dtype)

    def evaluator(self, x: Type, *, shape: Shape) -> Callable[..., Array]:
        return methodcaller("reshape", shape)

    def simplify(self, type: Type, x: Node, *, shape: Shape) -> Node | None:
        if x.shape == shape:
            return x
        if x.op is self:
            return self(x.args[0], shape=shape)
        if x.op is broadcast:
            if x.args[0].type.size == 1:
                return broadcast(self(x.args[0], shape=()), shape=shape)
            if squeezed(x.shape) == squeezed(shape):
                small = aligned(x.args[0].shape, x.ndim)
                sizes = iter(n for n, big in zip(small, x.shape, strict=True) if big != 1)
                inner = tuple(1 if size == 1 else next(sizes) for size in shape)
                return broadcast(self(x.args[0], shape=inner), shape=shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        # An axis survives if it keeps its size and has as many entries before it.
        def spans(shape: Shape) -> list[tuple[int, int]]:
            return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

        axes = {span: axis for axis, span in enumerate(spans(node.shape))}
        return [tuple(axes.get(span) for span in spans(node.args[0].shape))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], shape=(size, *node.shape))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, shape=node.args[0].shape)


def squeezed(shape: Shape) -> Shape:
    """Return `shape` without its axes of size one."""
    return tuple(size for size in shape if size != 1)


class Permute(Linear):
    def result_type(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        if sorted(axes) != list(range(len(x.shape))):
            raise ValueError(f"{self.name}: {axes} is not an order of the axes of {x}.")
        return array_type(tuple(x.shape[axis] for axis in axes), x.dtype)

    def evaluator(self, x: Type, *, axes: tuple[int, ...]) -> Callable[..., Array]:
        return methodcaller("transpose", axes)

    def simplify(self, type: Type, x: Node, *, axes: tuple[int, ...]) -> Node | None:
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return reshape(x, shape=type.shape)
        if x.op is self:
            return self(x.args[0], axes=tuple(x.params["axes"][axis] for axis in axes))
        if x.op is broadcast:
            return broadcast(self(unbroadcast(x), axes=axes), shape=type.shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        return [tuple(node.params["axes"].index(axis) for axis in range(node.ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], axes=(0, *[axis + 1 for axis in node.params["axes"]]))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, axes=self.labels(node)[0])


class Slice(Linear):
    def result_type(self, x: Type, *, window: Window) -> Type:
        _check_window(self.name, window, x.shape)
        return array_type(counts(window), x.dtype)

    def evaluator(self, x: Type, *, window: Window) -> Callable[..., Array]:
        return itemgetter(_slices(window))

    def simplify(self, type: Type, x: Node, *, window: Window) -> Node | None:
        if window == whole(x.shape):
            return x
        if type.size == 0:
            return full(type, 0)
        if x.op is self:
            pairs = zip(x.params["window"], window, strict=True)
            window = tuple((a + b * s, count, s * t) for (a, _, s), (b, count, t) in pairs)
            return self(x.args[0], window=window)
        if x.op is broadcast:
            small = unbroadcast(x)
            spans = zip(window, small.shape, strict=True)
            window = tuple((0, 1, 1) if size == 1 else span for span, size in spans)
            return broadcast(self(small, window=window), shape=type.shape)
        if symbolic((window, x.shape, *x.params.values(), *[arg.shape for arg in x.args])):
            return None
        if x.op is concat:
            return self._of_one_piece(x, window)
        if x.op is pad:
            return self._of_padded(type, x, window)
        if x.op is reshape and x.args[0].op is concat:
            return self._of_stacked(type, x, window)
        return None

    def _of_stacked(self, type: Type, x: Node, window: Window) -> Node | None:
        # Look past axes of size one, so that an entry of a stack of stacks is found.
        (joined,) = x.args
        if squeezed(joined.shape) != squeezed(x.shape):
            return None
        spans = iter(span for span, size in zip(window, x.shape, strict=True) if size != 1)
        inner = tuple((0, 1, 1) if size == 1 else next(spans) for size in joined.shape)
        piece = self._of_one_piece(joined, inner)
        return piece and reshape(piece, shape=type.shape)

    def _of_one_piece(self, joined: Node, window: Window) -> Node | None:
        axis = joined.params["axis"]
        start, count, step = window[axis]
        for piece in joined.args:
            size = piece.shape[axis]
            if 0 <= start < size and 0 <= start + (count - 1) * step < size:
                inner = (*window[:axis], (start, count, step), *window[axis + 1 :])
                return self(piece, window=inner)
            start -= size
        return None

    def _of_padded(self, type: Type, padded: Node, window: Window) -> Node | None:
        spans = list(zip(window, padded.params["window"], strict=True))
        if any(taken[2] != 1 or filled[2] != 1 for taken, filled in spans):
            return None
        inner, outer = [], []
        for (start, count, _), (first, size, _) in spans:
            low, high = max(start, first), min(start + count, first + size)
            if low >= high:
                return full(type, 0)
            inner.append((low - first, high - low, 1))
            outer.append((low - start, high - low, 1))
        kept = self(padded.args[0], window=tuple(inner))
        return pad(kept, window=tuple(outer), shape=type.shape)

    def labels(self, node: Node) -> list[Labels]:
        return [_window_labels(node.params["window"], node.args[0].shape)]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], window=((0, size, 1), *node.params["window"]))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return pad(cotangent, window=node.params["window"], shape=node.args[0].shape)


class Pad(Linear):
    """Put the argument in a window of an array of zeros."""

    def result_type(self, x: Type, *, window: Window, shape: Shape) -> Type:
        _check_window(self.name, window, shape)
        if counts(window) != x.shape:
            raise ValueError(f"{self.name}: {x} doesn't fill the window {window}.")
        return array_type(shape, x.dtype)

    def evaluator(self, x: Type, *, window: Window, shape: Shape) -> Callable[..., Array]:
        key, dtype = _slices(window), x.dtype

        def padded(value: Array) -> Array:
            result = np.zeros(shape, dtype)
            result[key] = value
            return result

        return padded

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        # Folding would hide which zeros are structural.
        return False

    def simplify(self, type: Type, x: Node, *, window: Window, shape: Shape) -> Node | None:
        if x.type.size == 0:
            return full(type, 0)
        return x if window == whole(shape) else None

    def labels(self, node: Node) -> list[Labels]:
        return [_window_labels(node.params["window"], node.shape)]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        window = ((0, size, 1), *node.params["window"])
        return self(args[0], window=window, shape=(size, *node.shape))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return slice_(cotangent, window=node.params["window"])


class Concat(Linear):
    def result_type(self, *pieces: Type, axis: int) -> Type:
        first = pieces[0]
        others = {(p.dtype, len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in pieces}
        if len(others) != 1 or not 0 <= axis < len(first.shape):
            raise ValueError(f"{self.name}: can't join {list(pieces)} along axis {axis}.")
        size = sum(piece.shape[axis] for piece in pieces)
        return array_type((*first.shape[:axis], size, *first.shape[axis + 1 :]), first.dtype)

    def evaluate(self, *pieces: Array, axis: int) -> Array:
        return np.concatenate(pieces, axis)

    def simplify(self, type: Type, *pieces: Node, axis: int) -> Node | None:
        kept = [piece for piece in pieces if piece.shape[axis] != 0] or [pieces[0]]
        if len(kept) == 1:
            return kept[0]
        return self(*kept, axis=axis) if len(kept) < len(pieces) else None

    def labels(self, node: Node) -> list[Labels]:
        kept = tuple(None if axis == node.params["axis"] else axis for axis in range(node.ndim))
        return [kept] * len(node.args)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        pairs = zip(args, node.args, strict=True)
        pieces = [broadcast(new, shape=(size, *old.shape)) for new, old in pairs]
        return self(*pieces, axis=node.params["axis"] + 1)

    def window(self, node: Node, index: int) -> Window:
        """Return the part of the result that argument `index` fills."""
        axis = node.params["axis"]
        start = sum(piece.shape[axis] for piece in node.args[:index])
        return band(node.shape, axis, start, node.args[index].shape[axis])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        present = [(index, tangent) for index, tangent in enumerate(tangents) if tangent]
        if len(present) > 1:
            return super().jvp(node, tangents)
        ((index, tangent),) = present
        return pad(tangent, window=self.window(node, index), shape=node.shape)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return slice_(cotangent, window=self.window(node, index))


class Reduction(Primitive):
    """Combine the entries along `axes` (sorted), which the result doesn't have."""

    def result_type(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        if list(axes) != [axis for axis in range(len(x.shape)) if axis in axes]:
            raise ValueError(f"{self.name}: {axes} are not sorted axes of {x}.")
        return array_type(tuple(n for i, n in enumerate(x.shape) if i not in axes), x.dtype)

    def simplify(self, type: Type, x: Node, *, axes: tuple[int, ...]) -> Node | None:
        if all(x.shape[axis] == 1 for axis in axes):
            return reshape(x, shape=type.shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        kept = iter(range(node.ndim))
        axes = node.params["axes"]
        return [tuple(-1 - i if i in axes else next(kept) for i in range(node.args[0].ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], axes=tuple(axis + 1 for axis in node.params["axes"]))

    def restore(self, node: Node, value: Node) -> Node:
        """Repeat `value`, which is shaped like the result, along the reduced axes."""
        shape = node.args[0].shape
        kept = tuple(1 if i in node.params["axes"] else n for i, n in enumerate(shape))
        return broadcast(reshape(value, shape=kept), shape=shape)


class Sum(Reduction, Linear):
    """Add in the argument's own dtype. For booleans that is `any`."""

    def evaluator(self, x: Type, *, axes: tuple[int, ...]) -> Callable[..., Array]:
        dtype, reduce = x.dtype, np.add.reduce
        return lambda value: reduce(value, axes, dtype)

    def simplify(self, type: Type, x: Node, *, axes: tuple[int, ...]) -> Node | None:
        return full(type, 0) if x.type.size == 0 else super().simplify(type, x, axes=axes)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self.restore(node, cotangent)


broadcast = Broadcast("broadcast")
reshape = Reshape("reshape")
permute = Permute("permute")
slice_ = Slice("slice")
pad = Pad("pad")
concat = Concat("concat")
reduce_sum = Sum("sum")
