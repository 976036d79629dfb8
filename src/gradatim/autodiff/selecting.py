"""Compute chosen rows of a value from just the rows of its arguments that they need.

    before:  y = tanh(x @ w)[1:] - u;   gather(y, i)
    after:   tanh(gather(x, i + 1) @ w) - gather(u, i)

Where rows mix, the value is computed whole and the gather stays, so the result is always the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM
from gradatim.ir import Node, constant, toposort

#: A value, one of its axes, and a vector of indices along that.
_Rows: TypeAlias = tuple[Node, int, Node]
#: The rows to find first, and what makes the result of them.
_Rule: TypeAlias = tuple[Sequence[_Rows], Callable[..., Node]]

# Each step of a stencil reads more rows than the last, so in a long loop this must give up.
_MOST_GROWTH = 8
#: Along an axis no longer than this, computing every entry is about as quick as addressing one.
SHORT_AXIS = 16


def rows_of(goal: Node, axis: int, index: Node) -> Node:
    """Return `goal` at the vector `index` along `axis`."""
    known: dict[_Rows, Node] = {}
    rules: dict[_Rows, _Rule] = {}
    most, pending = _MOST_GROWTH * len(toposort([goal])), [(goal, axis, index)]
    while pending:
        rows = pending[-1]
        if rows not in rules:
            rules[rows] = (len(rules) < most and _rule(*rows)) or _gathered(*rows)
        reads, make = rules[rows]
        if missing := [read for read in reads if read not in known]:
            pending += missing
        elif pending.pop() not in known:
            known[rows] = make(*[known[read] for read in reads])
    return known[goal, axis, index]


def by_mask(x: Node, axis: int, index: Node) -> Node:
    """Return `x` at one index along `axis`, by a selection that vectorises and needs no scatter."""
    chosen = p.equal(_along(_counting(x.shape[axis]), x.shape, axis), _along(index, x.shape, axis))
    total = p.reduce_sum(_where(chosen, x), axes=(axis,))
    return p.reshape(total, shape=p.resized(x.shape, axis, 1))


def shifted(index: Node, op: p.Primitive, number: int) -> Node:
    """Return `op(index, number)`."""
    neutral = 0 if op in (p.add, p.sub) else 1 if op in (p.mul, p.floor_divide) else None
    return index if number == neutral else op(index, p.full(index.type, number))


def _counting(size: int) -> Node:
    return constant(np.arange(size), p.INDEX)


def _along(vector: Node, shape: tuple[int, ...], axis: int) -> Node:
    lined_up = p.reshape(vector, shape=p.resized((1,) * len(shape), axis, vector.type.size))
    return p.broadcast(lined_up, shape=shape)


def _where(condition: Node, x: Node) -> Node:
    return p.where(condition, x, p.full(x.type, 0))


def _gathered(node: Node, axis: int, index: Node) -> _Rule:
    lined_up = p.reshape(index, shape=p.resized((1,) * node.ndim, axis, index.type.size))
    return [], lambda: p.gather(node, lined_up, axis=axis)


def _rule(node: Node, axis: int, index: Node) -> _Rule | None:
    op = node.op
    if node.shape[axis] == 1:
        return [], lambda: p.broadcast(node, shape=p.resized(node.shape, axis, index.type.size))
    # A user's rule is recorded for fixed shapes.
    if not isinstance(op, p.Primitive) or op is CUSTOM:
        return None
    if (
        op is p.gather
        and node.params["axis"] == axis
        and node.args[1].type.size == node.shape[axis]
    ):
        # Two lookups in turn.
        listed = p.reshape(node.args[1], shape=(node.shape[axis],))
        return [(node.args[0], axis, p.gather(listed, index, axis=0))], lambda rows: rows
    axes = [own.index(axis) if axis in own else None for own in op.labels(node)]
    if op is p.broadcast or any(at is not None for at in axes):
        return _same_rows(node, axis, index, axes)
    if op is p.slice_:
        return _of_slice(node, axis, index)
    if op is p.pad:
        return _of_padded(node, axis, index)
    if op is p.concat:
        return _of_joined(node, axis, index)
    return _of_reshaped(node, axis, index) if op is p.reshape else None


def _same_rows(node: Node, axis: int, index: Node, axes: Sequence[int | None]) -> _Rule:
    pairs = list(zip(node.args, axes, strict=True))

    def make(*rows: Node) -> Node:
        found = iter(rows)
        args = [arg if at is None else next(found) for arg, at in pairs]
        try:
            return p.primitive_of(node)(*args, **p.resized_params(node, axis, index.type.size))
        except (TypeError, ValueError):
            # Its other parameters fix its shapes.
            return _gathered(node, axis, index)[1]()

    return [(arg, at, index) for arg, at in pairs if at is not None], make


def _of_slice(node: Node, axis: int, index: Node) -> _Rule:
    start, _, step = node.params["window"][axis]
    source = shifted(shifted(index, p.mul, step), p.add, start)
    params = p.resized_params(node, axis, index.type.size)
    return [(node.args[0], axis, source)], lambda rows: p.slice_(rows, **params)


def _clamped(index: Node, size: int) -> Node:
    return shifted(shifted(index, p.maximum, 0), p.minimum, size - 1)


def _of_padded(node: Node, axis: int, index: Node) -> _Rule:
    start, count, step = node.params["window"][axis]
    source = _clamped(shifted(shifted(index, p.sub, start), p.floor_divide, step), count)
    filled = p.equal(shifted(shifted(source, p.mul, step), p.add, start), index)

    def make(rows: Node) -> Node:
        padded = p.pad(rows, **p.resized_params(node, axis, index.type.size))
        return _where(_along(filled, padded.shape, axis), padded)

    return [(node.args[0], axis, source)], make


def _of_joined(node: Node, axis: int, index: Node) -> _Rule:
    starts = [0, *np.cumsum([piece.shape[axis] for piece in node.args[:-1]]).tolist()]

    def make(result: Node, *later: Node) -> Node:
        for start, rows in zip(starts[1:], later, strict=True):
            result = p.where(_along(shifted(index, p.less, start), rows.shape, axis), result, rows)
        return result

    return [
        (piece, axis, _clamped(shifted(index, p.sub, start), piece.shape[axis]))
        for piece, start in zip(node.args, starts, strict=True)
    ], make


def _of_reshaped(node: Node, axis: int, index: Node) -> _Rule | None:
    """Follow an axis that was split off the front of a longer one, or merged from several."""
    (x,), size, count = node.args, node.shape[axis], index.type.size
    before, shape = math.prod(node.shape[:axis]), p.resized(node.shape, axis, count)
    at = next((a for a, n in enumerate(x.shape) if n > 1 and math.prod(x.shape[:a]) == before), -1)
    if at >= 0 and x.shape[at] % size == 0:
        block = (count, x.shape[at] // size)
        firsts = _along(shifted(index, p.mul, block[1]), block, 0)
        source = p.add(firsts, _along(_counting(block[1]), block, 1))
        flat = p.reshape(source, shape=(source.type.size,))
        return [(x, at, flat)], lambda rows: p.reshape(rows, shape=shape)
    if at < 0 or size % x.shape[at] or count > 1:
        return None
    merged = size // x.shape[at]

    def make(rows: Node) -> Node:
        block = p.reshape(rows, shape=p.resized(shape, axis, merged))
        select = by_mask if merged <= SHORT_AXIS else rows_of
        return select(block, axis, shifted(index, p.remainder, merged))

    return [(x, at, shifted(index, p.floor_divide, merged))], make
