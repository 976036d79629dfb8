"""Primitives that have no kernel of their own, written with those that do."""

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.rewrite.constants import COMPUTED, size_as_number
from gradatim.ir import BOOL, Node


def from_the_front(index: Node, size: int) -> Node:
    """Do what `position` does, less its check."""
    index = p.convert(index, dtype=p.INDEX)
    wrapped = p.add(index, p.broadcast(size_as_number(size, p.INDEX), shape=index.shape))
    return p.where(p.less(index, p.full(index.type, 0)), wrapped, index)


def largest(x: Node, axes: tuple[int, ...]) -> Node:
    """A plain comparison with the maximum would simplify to the selection mask again."""
    top = _restored(p.reduce_max(x, axes=axes), x, axes)
    return p.logical_not(p.less(p.minimum(x, top), top))


def smallest(x: Node, axes: tuple[int, ...]) -> Node:
    bottom = _restored(p.reduce_min(x, axes=axes), x, axes)
    return p.logical_not(p.less(bottom, p.maximum(x, bottom)))


def _restored(reduced: Node, x: Node, axes: tuple[int, ...]) -> Node:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return p.broadcast(p.reshape(reduced, shape=kept), shape=x.shape)


def order(x: Node) -> Node:
    """Sort by counting the entries that come before each: all rows do the same work."""
    *lead, size = x.shape
    pairs = (*lead, size, size)
    own = p.broadcast(p.reshape(x, shape=(*lead, size, 1)), shape=pairs)
    other = p.broadcast(p.reshape(x, shape=(*lead, 1, size)), shape=pairs)
    below = COMPUTED(function=np.tri, sizes=(size, size, -1), shape=(size, size), dtype=BOOL)
    earlier = p.broadcast(below, shape=pairs)
    before = p.where(earlier, p.logical_not(_sorts_before(own, other)), _sorts_before(other, own))
    ranks = p.reduce_sum(p.convert(before, dtype=p.INDEX), axes=(x.ndim,))
    return p.last_write(ranks, size=size)


def _sorts_before(a: Node, b: Node) -> Node:
    return p.logical_or(p.less(a, b), p.logical_and(p.not_equal(b, b), p.equal(a, a)))


def running_sum(x: Node, axis: int) -> Node:
    """Add `x` to itself a few times, shifted twice as far each time."""
    size, shift = x.shape[axis], 1
    while shift < size:
        done, earlier, later = (
            p.narrow(x, axis, start, count)
            for start, count in ((0, shift), (0, size - shift), (shift, size - shift))
        )
        x, shift = p.concat(done, p.add(earlier, later), axis=axis), 2 * shift
    return x
