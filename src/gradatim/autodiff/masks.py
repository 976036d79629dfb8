"""Boolean arrays that say where a tangent or a cotangent is not a symbolic zero.

`None` is true everywhere. A mask that depends on no input is worked out at once, and is kept as
small as broadcasting allows, so slices that cover an array between them leave no mask at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.ir import BOOL, CONSTANT, INPUT, Array, Node, Shape, array_type, constant
from gradatim.ir.sizes import symbolic

Mask: TypeAlias = Node | None

_LARGEST_FOLDED = 1 << 24
# The arguments of a new mask are folded already, so its constants are never far away.
_DEEPEST_FOLDED = 6
#: While a record with symbolic sizes is planned: what folds the masks that depend on those.
sized_folder: ContextVar[Callable[[Node], Mask] | None] = ContextVar("folder", default=None)


def uniform(shape: Shape, value: bool = True) -> Node:
    return p.full(array_type(shape, BOOL), value)


def value_of(node: Node, depth: int = _DEEPEST_FOLDED) -> Array | None:
    if node.op is CONSTANT:
        value: Array = node.params["value"]
        return value
    sized = not symbolic((node.shape, *node.params.values())) and node.type.size <= _LARGEST_FOLDED
    if node.type.inexact or not (depth and sized and isinstance(node.op, p.Primitive)):
        return None
    values = []
    for arg in node.args:
        if (found := value_of(arg, depth - 1)) is None:
            return None
        values.append(found)
    types = [arg.type for arg in node.args]
    return np.asarray(p.primitive_of(node).evaluator(*types, **node.params)(*values))


def folded(mask: Node) -> Mask:
    """Return `mask`, as a broadcast constant if it is one."""
    value = value_of(p.unbroadcast(mask))
    if value is None:
        fold = sized_folder.get()
        return fold(mask) if fold and _follows_from_sizes(p.unbroadcast(mask)) else mask
    return None if value.all() else p.broadcast(constant(without_repeats(value)), shape=mask.shape)


def without_repeats(value: Array, start: int = 0) -> Array:
    """Return `value` with a size of one along each axis from `start` on which it doesn't depend."""
    for axis in range(start, value.ndim):
        first = value.take([0], axis)
        value = first if value.shape[axis] > 1 and (value == first).all() else value
    return value


def _follows_from_sizes(node: Node, depth: int = _DEEPEST_FOLDED) -> bool:
    """Whether `value_of` would find it, with numbers for its sizes."""
    if not node.args:
        return node.op is not INPUT and node.op is not p.size and node.type.size != 0
    if node.type.inexact or not (depth and isinstance(node.op, p.Primitive)):
        return False
    known = all(_follows_from_sizes(arg, depth - 1) for arg in node.args)
    return known and 0 < node.type.size <= _LARGEST_FOLDED


def both(a: Mask, b: Mask) -> Mask:
    return folded(p.logical_and(a, b)) if a and b and a is not b else a or b


def either(a: Mask, b: Mask) -> Mask:
    if a is None or b is None:
        return None
    if a is b or p.uniform_value(b) is False:
        return a
    return b if p.uniform_value(a) is False else folded(p.logical_or(a, b))


def cleared(value: Node, mask: Mask) -> Node:
    """Return `value` with zeros outside `mask`."""
    return p.where(mask, value, p.full(value.type, 0)) if mask else value


def only_along(mask: Node, axes: Sequence[bool]) -> Node:
    """Return `mask` with a size of one wherever it repeats, but for the `axes` that are true."""
    small = p.unbroadcast(mask)
    sizes = zip(axes, mask.shape, small.shape, strict=True)
    return p.broadcast(small, shape=tuple(size if whole else n for whole, size, n in sizes))


def padded(mask: Mask, window: p.Window, shape: Shape) -> Mask:
    """Return `mask` in the `window` of an array that is false elsewhere."""
    cut = [span != whole for span, whole in zip(window, p.whole(shape), strict=True)]
    small = only_along(mask or uniform(p.counts(window)), cut)
    axes = list(zip(cut, window, shape, small.shape, strict=True))
    inner = tuple(span if partly else (0, n, 1) for partly, span, _, n in axes)
    outer = tuple(size if partly else n for partly, _, size, n in axes)
    return folded(p.broadcast(p.pad(small, window=inner, shape=outer), shape=shape))


def joined(pieces: Sequence[Node], axis: int, shape: Shape) -> Mask:
    """Return the masks `pieces` side by side."""
    smalls = [p.unbroadcast(piece).shape for piece in pieces]
    varies = [i == axis or any(small[i] != 1 for small in smalls) for i in range(len(shape))]
    whole = p.concat(*[only_along(piece, varies) for piece in pieces], axis=axis)
    return folded(p.broadcast(whole, shape=shape))


def scattered(mask: Mask, index: Node, axis: int, shape: Shape) -> Mask:
    """Return the places in `shape` that `index` names where `mask` holds."""
    if mask is None and index.op is p.argsort and axis == index.ndim - 1:
        return None
    entries = mask or uniform(p.resized(shape, axis, index.shape[axis]))
    small = only_along(entries, [size != 1 for size in index.shape])
    return folded(
        p.broadcast(p.scatter_add(small, index, axis=axis, size=shape[axis]), shape=shape)
    )


def gathered(mask: Mask, index: Node, axis: int, shape: Shape) -> Mask:
    """Return the entries of `mask` that `index` names, which have `shape`."""
    if mask is None:
        return None
    small = only_along(mask, [size != 1 or i == axis for i, size in enumerate(index.shape)])
    # In message passing, the places that an index has reached are read by the same index.
    same = small.op is p.scatter_add and (small.args[1], small.params["axis"]) == (index, axis)
    if same and p.uniform_value(small.args[0]):
        return None
    return folded(p.broadcast(p.gather(small, index, axis=axis), shape=shape))


def projected(mask: Mask, axes: Sequence[int | None], shape: Shape) -> Mask:
    """Return where any entry of `mask` holds, in an array of `shape`.

    For each axis of that array, `axes` has the axis of `mask` that runs along it, if one does.
    """
    if mask is None:
        return None
    kept, small = [axis for axis in axes if axis is not None], p.unbroadcast(mask)
    found = p.reduce_sum(small, axes=tuple(i for i in range(mask.ndim) if i not in kept))
    ordered = p.permute(found, axes=tuple(sorted(kept).index(axis) for axis in kept))
    sizes = tuple(1 if axis is None else small.shape[axis] for axis in axes)
    return folded(p.broadcast(p.reshape(ordered, shape=sizes), shape=shape))


def sources(node: Node, mask: Mask, index: int) -> Mask:
    """Return the rows, lines or matrices of argument `index` that go into some entry in `mask`."""
    labels = p.primitive_of(node).labels(node)[index]
    axes = [label if label is not None and label >= 0 else None for label in labels]
    return projected(mask, axes, node.args[index].shape)


def results(node: Node, mask: Mask, index: int) -> Mask:
    """Return the rows, lines or matrices of `node` that read `mask`'s part of argument `index`."""
    if mask is None:
        return None
    labels = p.primitive_of(node).labels(node)[index]
    axes = [labels.index(axis) if axis in labels else None for axis in range(node.ndim)]
    return projected(mask, axes, node.shape)
