"""Linear primitives that take a part of an array, or make an array of parts."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from gradatim.ir import Array, Node, Shape, Type, array_type
from gradatim.ir.sizes import symbolic, unguarded
from gradatim.primitives.base import Labels, Tangents, mixing
from gradatim.primitives.structural import (
    Linear,
    broadcast,
    full,
    reshape,
    resized,
    squeezed,
    unbroadcast,
)

__all__ = [
    "Window",
    "band",
    "concat",
    "counts",
    "narrow",
    "pad",
    "resized_params",
    "slice_",
    "whole",
]

#: The entries taken along each axis, as (start, count, step).
Window: TypeAlias = tuple[tuple[int, int, int], ...]


def whole(shape: Shape) -> Window:
    """Return the window that takes everything."""
    return tuple((0, size, 1) for size in shape)


def band(shape: Shape, axis: int, start: int, count: int, step: int = 1) -> Window:
    """Return the window that takes `count` entries along one axis, and all along the others."""
    return tuple((start, count, step) if i == axis else (0, n, 1) for i, n in enumerate(shape))


def narrow(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """Return `count` entries of `x` along one axis."""
    return slice_(x, window=band(x.shape, axis, start, count, step))


def resized_params(node: Node, axis: int, count: int) -> dict[str, Any]:
    """Return the params with which `node` works on `count` entries of an axis that it keeps."""
    entries = {"shape": count, "window": (0, count, 1)}
    return {
        key: (*value[:axis], entries[key], *value[axis + 1 :]) if key in entries else value
        for key, value in node.params.items()
    }


def counts(window: Window) -> Shape:
    """Return the shape of what a window takes."""
    return tuple(count for _, count, _ in window)


def _slices(window: Window) -> tuple[Any, ...]:
    def span(start: int, count: int, step: int) -> slice:
        stop = start + (count - 1) * step + (1 if step > 0 else -1)
        return slice(0, 0) if count == 0 else slice(start, None if stop == -1 else stop, step)

    # The ellipsis keeps a result with no axes an array.
    return tuple(span(*entries) for entries in window) or (...,)


def _span_fits(start: int, count: int, step: int, size: int) -> bool:
    if unguarded((start, count, size)):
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


class _Edges(NamedTuple):
    #: Where each piece of a concatenation starts, and where the last one ends.
    starts: tuple[int, ...]
    symbolic: bool


# Each piece asks, so without this their gradients would take quadratic time.
_known_edges: WeakKeyDictionary[Node, _Edges] = WeakKeyDictionary()


def _edges(joined: Node) -> _Edges:
    if joined not in _known_edges:
        sizes = [piece.shape[joined.params["axis"]] for piece in joined.args]
        starts = tuple(itertools.accumulate(sizes, initial=0))
        _known_edges[joined] = _Edges(starts, symbolic(starts))
    return _known_edges[joined]


class Slice(Linear):
    def result_type(self, x: Type, *, window: Window) -> Type:
        _check_window(self.name, window, x.shape)
        return array_type(counts(window), x.dtype)

    def evaluator(self, x: Type, *, window: Window) -> Callable[..., Array]:
        return itemgetter(_slices(window))

    def spelled(self, xp: Any, x: Any, *, window: Window) -> Any:
        return x[_slices(window)]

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
        inner = () if x.op is concat and not _edges(x).symbolic else [a.shape for a in x.args]
        if unguarded((window, x.shape, *x.params.values(), *inner)):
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
        starts = _edges(joined).starts
        index = bisect.bisect_right(starts, start, hi=len(joined.args)) - 1
        if not starts[index] <= start + (count - 1) * step < starts[index + 1]:
            return None
        inner = (*window[:axis], (start - starts[index], count, step), *window[axis + 1 :])
        return self(joined.args[index], window=inner)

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

    def spelled(self, xp: Any, x: Any, *, window: Window, shape: Shape) -> Any:
        result = xp.zeros(shape, dtype=x.dtype)
        result[_slices(window)] = x
        return result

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
        return array_type(resized(first.shape, axis, size), first.dtype)

    def evaluator(self, *types: Type, axis: int) -> Callable[..., Array]:
        return lambda *pieces: np.concatenate(pieces, axis)

    def spelled(self, xp: Any, *pieces: Any, axis: int) -> Any:
        return xp.concat(list(pieces), axis=axis)

    def simplify(self, type: Type, *pieces: Node, axis: int) -> Node | None:
        kept = [piece for piece in pieces if piece.shape[axis] != 0] or [pieces[0]]
        if len(kept) == 1:
            return kept[0]
        return self(*kept, axis=axis) if len(kept) < len(pieces) else None

    def labels(self, node: Node) -> list[Labels]:
        return [mixing(node.ndim, node.params["axis"])] * len(node.args)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        pairs = zip(args, node.args, strict=True)
        pieces = [broadcast(new, shape=(size, *old.shape)) for new, old in pairs]
        return self(*pieces, axis=node.params["axis"] + 1)

    def window(self, node: Node, index: int) -> Window:
        """Return the part of the result that argument `index` fills."""
        axis = node.params["axis"]
        return band(node.shape, axis, _edges(node).starts[index], node.args[index].shape[axis])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        present = [(index, tangent) for index, tangent in enumerate(tangents) if tangent]
        if len(present) > 1:
            return super().jvp(node, tangents)
        ((index, tangent),) = present
        return pad(tangent, window=self.window(node, index), shape=node.shape)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return slice_(cotangent, window=self.window(node, index))


slice_ = Slice("slice")
pad = Pad("pad")
concat = Concat("concat")
