"""Rows of a Jacobian, each at the price of the work that its own entry of the output needs.

For `r = f(x @ w)`, a backward pass from entry i would cross all the rows of `x`. So the tangent
graph is first cut down to row i, then transposed, and then batched over i.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.batching import by_rule
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.selecting import SHORT_AXIS, by_mask, rows_of, shifted
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.ir import Node, array_type, constant, dependents, placeholder, rebuild, toposort

_INDEX = array_type((1,), p.INDEX)


class Cost(NamedTuple):
    """Of one pass: its arithmetic, and the entries that it holds if nothing is fused."""

    work: int
    memory: int


def _cost(nodes: Iterable[Node]) -> Cost:
    work = memory = 0
    for node in nodes:
        work += p.contract.multiply_adds(node) if node.op is p.contract else node.type.size
        memory += node.type.size
    return Cost(work, memory)


class Jacobian:
    """That of a real `output`, flattened, for `inputs`. Its blocks are one for each input."""

    def __init__(self, output: Node, inputs: Sequence[Node]) -> None:
        self._tangents = [placeholder(x.type) for x in inputs]
        (tangent,) = linearize([output], dict(zip(inputs, self._tangents, strict=True)))
        self._linear = tangent or p.full(output.type, 0)
        #: The cost of a pass over the whole output, which is also that of a column.
        self.whole = _cost(dependents([self._linear], self._tangents))
        self._pieces = [_Piece(piece, self._tangents) for piece in _pieces(self._linear)]

    @property
    def sizes(self) -> list[int]:
        """The sizes of the parts that the output was joined from."""
        return [piece.size for piece in self._pieces]

    @property
    def row_costs(self) -> list[Cost]:
        """The cost of a row in each of those parts."""
        return [piece.cost for piece in self._pieces]

    def rows(self, part: int, entries: Node | None = None) -> list[Node]:
        """Return the blocks for a vector of `entries` of one part, or for all of them."""
        piece = self._pieces[part]
        return piece.rows(entries or constant(np.arange(piece.size), p.INDEX))


def _pieces(linear: Node) -> list[Node]:
    """Return the values that `linear` joins end to end, since each has rows of its own."""
    found, pending = [], [linear]
    while pending:
        node = pending.pop()
        axis = node.params["axis"] if node.op is p.concat else -1
        joins = axis >= 0 and math.prod(node.shape[:axis]) == 1 and len(node.args) <= SHORT_AXIS
        if joins or node.op is p.reshape:
            pending += reversed(node.args)
        else:
            found.append(node)
    return found


class _Piece:
    """A value that is linear in `tangents`, and its entry at a flat index."""

    def __init__(self, linear: Node, tangents: Sequence[Node]) -> None:
        self.size, self._tangents, self._index = linear.type.size, tangents, placeholder(_INDEX)
        self._width = sum(tangent.type.size for tangent in tangents)
        entry = linear
        for axis in sorted(range(linear.ndim), key=lambda axis: -linear.shape[axis]):
            if (size := linear.shape[axis]) > 1:
                index = shifted(self._index, p.floor_divide, math.prod(linear.shape[axis + 1 :]))
                first = math.prod(linear.shape[:axis]) == 1
                entry = self._at(entry, axis, index if first else shifted(index, p.remainder, size))
        self._entry = entry
        self._summaries = self._summaries_in(entry)
        self.cost = self._cost_of(entry)

    def _at(self, value: Node, axis: int, index: Node) -> Node:
        masked = by_mask(value, axis, index)
        if value.shape[axis] <= SHORT_AXIS:
            return masked
        selected = rows_of(value, axis, index)
        return selected if 2 * self._cost_of(selected).work < self._cost_of(masked).work else masked

    def _cost_of(self, entry: Node) -> Cost:
        cuts = {summary: placeholder(summary.type) for summary in self._summaries_in(entry)}
        path = dependents(rebuild([entry], known=dict(cuts)), [*self._tangents, *cuts.values()])
        (work, memory), products = _cost(path), self._width * sum(s.type.size for s in cuts)
        return Cost(work + products + self._width, memory + self._width)

    def _summaries_in(self, entry: Node) -> list[Node]:
        """Return the small values that every row reads and that are costly, as a mean over rows is.

        Their own Jacobians are made once, and add a product of low rank.
        """
        own = {self._index}
        for node in toposort([entry]):
            if not own.isdisjoint(node.args):
                own.add(node)
        path = dependents([entry], self._tangents)
        linear = set(path)
        shared = [
            a for node in path if node in own for a in node.args if a in linear and a not in own
        ]
        small = [node for node in dict.fromkeys(shared) if 4 * node.type.size < self.size]
        return [
            node
            for node in small
            if node.dtype.kind == "f"
            and _cost(dependents([node], self._tangents)).work > 4 * node.type.size * self._width
        ]

    def rows(self, entries: Node) -> list[Node]:
        cuts = {summary: placeholder(summary.type) for summary in self._summaries}
        (entry,) = rebuild([self._entry], known=dict(cuts))
        blocks = _gradients(entry, [*self._tangents, *cuts.values()], self._index, entries)
        blocks, weights = blocks[: len(self._tangents)], blocks[len(self._tangents) :]
        for summary, weight in zip(cuts, weights, strict=True):
            size, index = summary.type.size, placeholder(_INDEX)
            one = by_mask(p.reshape(summary, shape=(size,)), 0, index)
            own = _gradients(one, self._tangents, index, constant(np.arange(size), p.INDEX))
            blocks = [p.add(a, _product(weight, b)) for a, b in zip(blocks, own, strict=True)]
        return blocks


def _product(weights: Node, rows: Node) -> Node:
    left = p.convert(p.reshape(weights, shape=(weights.shape[0], rows.shape[0])), dtype=rows.dtype)
    return p.contract(left, rows, left=(0, -1), right=(-1, *range(1, rows.ndim)))


def _gradients(entry: Node, tangents: Sequence[Node], index: Node, entries: Node) -> list[Node]:
    """Return the cotangents of one entry, for each of `entries` in place of its `index`."""
    count = entries.type.size
    found = transpose([entry], [Cotangent(p.full(entry.type, 1))], tangents)
    single = [c.dense() if c else p.full(t.type, 0) for c, t in zip(found, tangents, strict=True)]

    def batched(node: Node, args: list[Node]) -> Node | None:
        if node.op is p.gather and args[0] is node.args[0] and args[1].ndim > node.ndim:
            axis = node.params["axis"]
            if node.args[1].type.size == node.shape[axis]:
                return _lookup(args[0], axis, args[1], node)
        return by_rule(node, args, count)

    results = rebuild(single, batched, {index: p.reshape(entries, shape=(count, 1))})
    pairs = zip(results, tangents, strict=True)
    return [p.broadcast(block, shape=(count, *tangent.shape)) for block, tangent in pairs]


def _lookup(table: Node, axis: int, indices: Node, single: Node) -> Node:
    """Batch a lookup in a shared table as one longer lookup, which may then become a slice."""
    listed = p.reshape(indices, shape=p.resized((1,) * table.ndim, axis, indices.type.size))
    shape = (*single.shape[:axis], indices.shape[0], *single.shape[axis:])
    rows = p.reshape(p.gather(table, listed, axis=axis), shape=shape)
    return p.permute(rows, axes=(axis, *range(axis), *range(axis + 1, len(shape))))
