"""Merge leading axes into one axis of rows, as for the pairs (molecule, atom, neighbour).

Tiles along the first of them alone would be nearly empty, or far larger than the cache. Once they
are merged, repeating along some of them reads lines of a table, and summing adds into one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.rewrite.constants import COMPUTED
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.layers import layers_of, tangent_layers
from gradatim.ir import Array, Node, Shape, rebuild, toposort
from gradatim.ir.locks import cached_property

# Fewer rows than this take no time either way.
_FEWEST_MERGED_ROWS = 32
# A longer line, such as a matrix for each molecule, costs too much to copy for every row.
_LONGEST_REPEATED_LINE = 256

Labels: TypeAlias = tuple[int, ...]


def merge_row_axes(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return `outputs`, computed with one axis where a layer is applied along several."""
    layers = layers_of(toposort(outputs))
    # Merged, values and their tangents would be in different tiles, with a lookup at each layer.
    together = {layers[node].lead for node in tangent_layers(layers)}
    together |= {lead[:axis] + lead[axis + 1 :] for lead in together for axis in range(len(lead))}
    features: dict[Shape, int] = defaultdict(int)
    for node, (lead, _) in layers.items():
        several = len(p.squeezed(lead)) > 1 and math.prod(lead) >= _FEWEST_MERGED_ROWS
        if several and lead not in together:
            largest = max(value.type.size for value in (node, *node.args))
            features[lead] = max(features[lead], largest // p.squeezed(lead)[0])
    for lead in sorted(features, key=len, reverse=True):
        merger = _Merger(lead, outputs)
        if cost.merges_axes(p.squeezed(lead)[0], features[lead], merger.adds_a_pass):
            outputs = merger.outputs
    return outputs


class _Merger:
    """Rewrites the work on arrays whose shapes start with `lead`, between reshapes that cancel."""

    def __init__(self, lead: Shape, outputs: Sequence[Node]) -> None:
        self._lead, self._count, self._rows = lead, len(lead), math.prod(lead)
        self._given = outputs
        self._indices: dict[tuple[Shape, int], Node] = {}

    @cached_property
    def outputs(self) -> Sequence[Node]:
        return rebuild(self._given, self._replace)

    def _replace(self, node: Node, args: list[Node]) -> Node | None:
        merged = self._merged(node, args) if args else None
        return merged and p.reshape(merged, shape=node.shape)

    def adds_a_pass(self) -> bool:
        """Whether some rows read a table that others were added into."""
        nodes = toposort(self.outputs)
        indices = set(self._indices.values())
        summed: set[Node] = set()
        for node in nodes:
            ours = node.op in (p.gather, p.scatter_add) and node.args[1] in indices
            if (ours and node.op is p.scatter_add) or not summed.isdisjoint(node.args):
                if ours and node.op is p.gather:
                    return True
                summed.add(node)
        return False

    def _leads(self, node: Node) -> bool:
        return node.shape[: self._count] == self._lead

    def _shape(self, shape: Shape) -> Shape:
        return (self._rows, *shape[self._count :])

    def _axis(self, axis: int) -> int:
        """Return the number that an axis has once the leading ones are merged."""
        return max(0, axis - self._count + 1)

    def _flat(self, node: Node) -> Node:
        small = p.unbroadcast(node)
        part, features = small.shape[: self._count], small.shape[self._count :]
        lines = p.reshape(small, shape=(math.prod(part), *features))
        if 1 < math.prod(part) < self._rows:
            lines = p.gather(lines, self._index(part, lines.ndim), axis=0)
        return p.broadcast(lines, shape=self._shape(node.shape))

    def _index(self, part: Shape, ndim: int) -> Node:
        """Return, for each row, its line in an array that has only some of the leading axes."""
        if (part, ndim) not in self._indices:
            shape = p.resized((1,) * ndim, 0, self._rows)
            self._indices[part, ndim] = COMPUTED(
                function=_line_numbers, sizes=(part, self._lead), shape=shape, dtype=p.INDEX
            )
        return self._indices[part, ndim]

    def _merged(self, node: Node, args: list[Node]) -> Node | None:
        if node.op is p.contract:
            return self._contraction(node, args)
        if not all(map(self._leads, args)):
            return None
        if node.op is p.reduce_sum:
            return self._sum(node, args[0])
        count, front = self._count, tuple(range(self._count))
        if not self._leads(node) or any(
            own[:count] != front for own in p.primitive_of(node).labels(node)
        ):
            return None
        params = dict(node.params)
        if node.op in (p.slice_, p.pad):
            params["window"] = ((0, self._rows, 1), *params["window"][count:])
            if node.op is p.pad:
                params["shape"] = self._shape(node.shape)
        elif node.op is p.permute or isinstance(node.op, p.Reduction):
            params["axes"] = tuple(dict.fromkeys(map(self._axis, params["axes"])))
        elif node.op is p.concat:
            params["axis"] = self._axis(params["axis"])
        elif not isinstance(node.op, p.Elementwise):
            return None
        return p.primitive_of(node)(*map(self._flat, args), **params)

    def _sum(self, node: Node, x: Node) -> Node:
        axes = node.params["axes"]
        within = tuple(self._axis(axis) for axis in axes if axis >= self._count)
        part = tuple(1 if axis in axes else size for axis, size in enumerate(self._lead))
        if math.prod(part) == 1:
            return p.reduce_sum(self._flat(x), axes=(0, *within))
        return self._added_into(part, p.reduce_sum(self._flat(x), axes=within))

    def _added_into(self, part: Shape, rows: Node) -> Node:
        if part == self._lead:
            return rows
        return p.scatter_add(rows, self._index(part, rows.ndim), axis=0, size=math.prod(part))

    def _contraction(self, node: Node, args: list[Node]) -> Node | None:
        sides = [node.params["left"], node.params["right"], tuple(range(node.ndim))]
        values = [*args, node]
        for own, value in zip(sides, values, strict=True):
            rows = own[: self._count]
            if self._leads(value) and all(map(partial(_is_lines, rows), sides, values)):
                break
        else:
            return None
        # The first label of the rows now stands for them all.
        left, right, out = (
            [*rows[: not set(rows).isdisjoint(own)], *[i for i in own if i not in rows]]
            for own in sides
        )
        a, b = (self._each_row(arg, rows, own) for arg, own in zip(args, sides, strict=False))
        product = p.contract_as(a, left, b, right, out)
        return self._added_into(self._part(rows, sides[2]), product) if rows[0] in out else product

    def _part(self, rows: Labels, own: Labels) -> Shape:
        return tuple(n if label in own else 1 for label, n in zip(rows, self._lead, strict=True))

    def _each_row(self, x: Node, rows: Labels, own: Labels) -> Node:
        """Return `x` with a line for each row, unless all the rows share it whole."""
        count = len(set(rows) & set(own))
        if not count:
            return x
        lines = p.reshape(x, shape=(*self._part(rows, own), *x.shape[count:]))
        return self._flat(p.broadcast(lines, shape=(*self._lead, *x.shape[count:])))


def _line_numbers(part: Shape, lead: Shape) -> Array:
    return np.broadcast_to(np.arange(math.prod(part)).reshape(part), lead)


def _is_lines(rows: Labels, own: Labels, value: Node) -> bool:
    """Whether the axes that `value` has of the rows come first, with few enough features after."""
    shared = tuple(label for label in rows if label in own)
    repeated = 0 < len(shared) < len(rows)
    long = repeated and math.prod(value.shape[len(shared) :]) > _LONGEST_REPEATED_LINE
    return own[: len(shared)] == shared and not long
