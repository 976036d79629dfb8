"""The tangents of one value along many directions, as one array without its structural zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff import masks, patterns
from gradatim.autodiff.masks import Mask
from gradatim.autodiff.patterns import EMPTY
from gradatim.ir import Array, Node, Shape, constant
from gradatim.ir.sizes import symbolic, unguarded


@dataclass(frozen=True)
class Stack:
    """`values[k, *entry]` is the derivative of an entry along direction `pattern[k, *entry]`.

    An empty slot holds zero.
    """

    values: Node
    pattern: Array

    @staticmethod
    def of(values: Node, directions: Array) -> Stack | None:
        """Return the stack of `values`, adding up the slots that have the same direction."""
        pattern = patterns.of(directions)
        if not len(pattern):
            return None
        return Stack(_scattered(values, directions, pattern), pattern)

    @property
    def shape(self) -> Shape:
        return self.values.shape[1:]

    def varies_along(self, axes: Sequence[int]) -> list[int]:
        return [axis for axis in axes if self.pattern.shape[axis + 1] > 1]

    def filled(self) -> Mask:
        """Return where the slots aren't empty."""
        return _mask(self.pattern != EMPTY, self.values.shape)

    def on(self, pattern: Array) -> Stack:
        """Return the stack on another pattern, which may have more directions, or fewer."""
        own = self.pattern
        if np.array_equal(own, pattern):
            return self
        index, shape = patterns.slots(pattern, own), (len(pattern), *self.shape)
        slots = constant(np.minimum(index, len(own) - 1), p.INDEX)
        found = p.broadcast(p.gather(_narrowed(self.values, index), slots, axis=0), shape=shape)
        return Stack(masks.cleared(found, _mask(index < len(own), shape)), pattern)

    def times(self, weights: Array) -> Node:
        """Return the values, each times the weight of its direction."""
        factors = masks.without_repeats(patterns.weights_of(self.pattern, weights))
        scales = p.broadcast(constant(factors, self.values.dtype), shape=self.values.shape)
        return p.mul(scales, self.values)


def _mask(holds: Array, shape: Shape) -> Mask:
    return masks.folded(p.broadcast(constant(holds), shape=shape))


def _narrowed(values: Node, table: Array) -> Node:
    """Return `values` without the repeats along axes on which `table` doesn't depend either."""
    return masks.only_along(values, [True, *[size > 1 for size in table.shape[1:]]])


def _scattered(values: Node, directions: Array, pattern: Array) -> Node:
    """Add each of `values` into the slot that its direction has in `pattern`."""
    index, size = patterns.slots(directions, pattern), len(pattern)
    shape = (size, *values.shape[1:])
    own = np.arange(len(index)).reshape(-1, *[1] * (index.ndim - 1))
    if len(index) >= size and ((index == own) | (index == size)).all():
        return p.slice_(values, window=p.whole(shape))
    # Empty slots go to one more slot, which is dropped.
    room = max(size, int(index.max()) + 1)
    moved = p.scatter_add(_narrowed(values, index), constant(index, p.INDEX), axis=0, size=room)
    return p.broadcast(p.slice_(moved, window=p.band(moved.shape, 0, 0, size)), shape=shape)


def total(terms: Sequence[Stack | None]) -> Stack | None:
    """Add up `terms`, of which `None` is a symbolic zero."""
    present = [term for term in terms if term]
    if len(present) < 2:
        return present[0] if present else None
    pattern = patterns.union([term.pattern for term in present])
    values = p.total(term.on(pattern).values for term in present)
    return Stack(values, pattern) if values else None


def summed(x: Stack, axes: Sequence[int]) -> Stack | None:
    """Sum along `axes`. Where the pattern varies along one, its entries become further slots."""
    varying = x.varies_along(axes)
    plain = tuple(axis + 1 for axis in axes if axis not in varying)
    kept = tuple(1 if axis in plain else size for axis, size in enumerate(x.values.shape))
    values = _narrowed(p.reshape(_sum(x.values, plain), shape=kept), x.pattern)
    rest = [axis + 1 for axis in range(len(x.shape)) if axis not in axes]
    directions = patterns.into_slots(x.pattern, varying).squeeze(tuple(i + 1 for i in axes))
    ordered = p.permute(values, axes=(0, *[axis + 1 for axis in varying], *plain, *rest))
    merged = p.reshape(ordered, shape=(len(directions), *[values.shape[axis] for axis in rest]))
    shape = (len(directions), *[kept[axis] for axis in rest])
    return Stack.of(p.broadcast(merged, shape=shape), directions)


def _sum(x: Node, axes: tuple[int, ...]) -> Node:
    """Return a sum. That of a product is a contraction, which needs no array for its terms."""
    if x.op is not p.mul or not axes:
        return p.reduce_sum(x, axes=axes)
    (a, b), every = x.args, range(x.ndim)
    return p.contract_as(a, every, b, every, [axis for axis in every if axis not in axes])


def contracted(
    x: Stack, labels: Sequence[int], other: Node, others: Sequence[int], ndim: int
) -> Stack | None:
    """Return the product with `other`. The labels are those of `contract`, with `ndim` results."""
    slot, out = ndim, range(ndim)
    varying = x.varies_along([axis for axis, label in enumerate(labels) if label < 0])
    wide = patterns.of(patterns.into_slots(x.pattern, varying))
    if len(wide) < len(x.pattern) * math.prod(x.shape[axis] for axis in varying):
        x, varying = x.on(wide), []
    # Terms that have no direction in common, as the rows of a Slater matrix, are never added.
    apart = [*[labels[axis] for axis in varying], *out]
    values = p.contract_as(x.values, (slot, *labels), other, others, (slot, *apart))
    return summed(Stack(values, patterns.onto(x.pattern, labels, apart)), range(len(varying)))


def moved(node: Node, args: Sequence[Stack | None]) -> Stack | None:
    """Return the stack of a node that only moves entries, if its pattern can follow them."""
    x, slots = args[0], max(len(arg.pattern) for arg in args if arg)
    if node.op is p.concat:
        return _joined(node, args, slots)
    assert x
    labels = p.primitive_of(node).labels(node)[0]
    mixed = [axis for axis, label in enumerate(labels) if label is None]
    sizes = {label: x.pattern.shape[i + 1] for i, label in enumerate(labels) if label is not None}
    before = tuple(x.shape[i] if i in mixed else n for i, n in enumerate(x.pattern.shape[1:]))
    after = tuple(sizes.get(axis, size) for axis, size in enumerate(node.shape))
    if not x.varies_along(mixed) or unguarded((before, after)):
        return None
    if node.op is p.reshape:
        whole = np.broadcast_to(x.pattern, (slots, *map(int, before)))
        directions = whole.reshape(slots, *map(int, after))
    elif node.op is p.slice_ and not symbolic(
        spans := tuple(node.params["window"][axis] for axis in x.varies_along(mixed))
    ):
        directions = x.pattern
        for axis, (start, count, step) in zip(x.varies_along(mixed), spans, strict=True):
            directions = directions.take(start + step * np.arange(count), axis + 1)
    elif node.op is p.gather and (index := masks.value_of(node.args[1])) is not None:
        directions = np.take_along_axis(x.pattern, index[None], node.params["axis"] + 1)
    else:
        return None
    return Stack.of(p.primitive_of(node).batch(node, [x.values, *node.args[1:]], slots), directions)


def _joined(node: Node, pieces: Sequence[Stack | None], slots: int) -> Stack | None:
    """Join pieces that have few directions in common, each with a pattern of its own."""
    axis = node.params["axis"]
    lengths = tuple(arg.shape[axis] for arg in node.args)
    line = [None if i == axis else i for i in range(node.ndim)]
    common = patterns.union([patterns.onto(x.pattern, line, range(node.ndim)) for x in pieces if x])
    # A layer usually comes next, and needs one pattern for all the features.
    if len(common) <= 2 * slots or unguarded(lengths):
        return None
    shape = np.broadcast_shapes(*[p.resized(x.pattern.shape[1:], axis, 1) for x in pieces if x])
    tables, values = [], []
    for x, arg in zip(pieces, node.args, strict=True):
        tables.append(np.full((slots, *p.resized(shape, axis, int(arg.shape[axis]))), EMPTY))
        values.append(p.broadcast(constant(0, arg.dtype), shape=(slots, *arg.shape)))
        if x:
            tables[-1][: len(x.pattern)] = x.pattern
            values[-1] = p.pad(x.values, window=p.whole(x.values.shape), shape=values[-1].shape)
    return Stack.of(p.concat(*values, axis=axis + 1), np.concatenate(tables, axis + 1))
