"""Strip-mine a tile whose values overflow the cache: go along a second axis, a strip at a time.

The usual axis is that of the directions of a Laplacian. With 42 of them:

    t = contract of j, weights            for each strip of 2 in 42:
    u = mul of slope, t           →           t = contract of j[strip], weights
    s = contract of u, u                      u = mul of slope, t
                                              s += contract of u, u

Only what enters or leaves the loop has its full size. Sums add their terms in the same order.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from gradatim import primitives as p
from gradatim.compiler.codegen.layout import without
from gradatim.compiler.lowerings import COMBINERS
from gradatim.compiler.schedule.axes import edges_of, labels_of, sizes_by_label
from gradatim.compiler.schedule.fusion import levels_of
from gradatim.compiler.schedule.rows import axis_classes
from gradatim.compiler.schedule.tree import Level, Strips, Tiles
from gradatim.compiler.target import Target
from gradatim.compiler.views import regroups, source_of, views_of
from gradatim.ir import Node, array_type
from gradatim.ir.sizes import symbolic

#: Nodes in topological order, each with the label of the axis along which it goes in strips.
_Group: TypeAlias = dict[Node, int]

# As parts of the second-level cache: a value that calls for strips, and the most for one strip.
_LARGE, _STRIP = 2, 4


def with_strips(tiles: Tiles, target: Target) -> Tiles:
    """Return the loop over tiles with strips for its large values, if it has any."""

    miner = _Miner(tiles, target)
    if tiles.row_major or not any(map(miner.is_large, tiles.reads)):
        return tiles
    parts = list(miner.parts(list(tiles.reads)))
    return dataclasses.replace(tiles, levels=[x for part in parts for x in miner.levels(part)])


class _Miner:
    def __init__(self, tiles: Tiles, target: Target) -> None:
        self._tiles, self._cache = tiles, target.l2_bytes
        self._edges = edges_of(tiles.reads)
        self._results = tiles.materialised | tiles.spilled
        self._readers: dict[Node | None, list[Node]] = defaultdict(list)
        for node, sources in tiles.reads.items():
            for source in sources:
                self._readers[source].append(node)

    def _bytes(self, node: Node) -> int:
        entries = node.type.size // self._tiles.rows if self._tiles.labels[node] >= 0 else 0
        return entries * self._tiles.size * node.dtype.itemsize

    def is_large(self, node: Node) -> bool:
        size = self._bytes(node)
        return not symbolic(size) and size > self._cache // _LARGE

    def _leaves(self, node: Node, part: Mapping[Node, object]) -> bool:
        return node in self._results or any(reader not in part for reader in self._readers[node])

    def parts(self, nodes: list[Node]) -> Iterator[list[Node] | _Group]:
        """Divide `nodes` into parts that run in turn: lists of plain work, and groups in strips."""
        classes = axis_classes({n: self._edges[n] for n in nodes}) if self._gain(nodes) else []
        choices = [self._along(nodes, members) for members in classes if self._gain(list(members))]
        best = max(choices, key=lambda choice: sum(self._saved(x) for _, x in choice), default=[])
        if not any(self._saved(group) for _, group in best):
            yield nodes
            return
        plain: list[Node] = []
        for before, group in best:
            plain += before
            if self._saved(group):
                yield from self.parts(plain)
                yield group
                plain = []
            else:
                plain += group
        yield from self.parts(plain)

    def _gain(self, nodes: Sequence[Node]) -> int:
        return sum(map(self._bytes, filter(self.is_large, nodes)))

    def _saved(self, group: _Group) -> int:
        """Return the bytes of the large values that would never be whole."""
        inner = [n for n, label in group.items() if label >= 0 and not self._leaves(n, group)]
        return self._gain(inner)

    def _along(
        self, nodes: list[Node], axes: Mapping[Node, int]
    ) -> list[tuple[list[Node], _Group]]:
        """Return the groups of one class of axes, each after the plain work that it waits for."""
        members = {node: label for node, label in axes.items() if self._can_go(node, label)}
        stages: dict[Node | None, int] = {}
        steps: list[tuple[list[Node], _Group]] = []
        for node in nodes:
            stage = 0
            for index, source in enumerate(self._tiles.reads[node]):
                if source in stages:
                    waits = source in members and not self._reads_strip(node, index, members)
                    stage = max(stage, stages[source] + waits)
            stages[node] = stage
            if stage == len(steps):
                steps.append(([], {}))
            if node in members:
                steps[stage][1][node] = members[node]
            else:
                steps[stage][0].append(node)
        return steps

    def _reads_strip(self, node: Node, index: int, members: _Group) -> bool:
        """Whether each strip of `node` needs only the same strip of an argument."""
        source, axes = self._edges[node][index]
        if node not in members or axes.get(members[node]) != members[source]:
            return False
        # A strip of a whole value has gaps unless its axis is outermost, and a reshape allows none.
        outer = without(source.shape, self._tiles.labels[source])[: members[source]]
        dense = math.prod(outer) == 1 or not self._leaves(source, {node: None})
        return dense or not any(map(regroups, views_of(node.args[index])))

    def _can_go(self, node: Node, label: int) -> bool:
        row, sizes = self._tiles.labels[node], sizes_by_label(node)
        if label == row or symbolic(sizes[label]):
            return False
        # Weights are packed, and sums over rows laid out, before the region runs.
        if node.op is p.contract and any(
            label in own and row not in own for own in labels_of(node)
        ):
            return False
        if label >= 0 or node.op not in COMBINERS:
            return label >= 0 and row >= 0
        # The terms stay in their order if the strips go along the outermost of the summed axes.
        return row < 0 or label == max(i for i, n in sizes.items() if i < 0 and n > 1)

    def levels(self, part: list[Node] | _Group) -> list[Level]:
        if isinstance(part, dict):
            return [Level([], [], self._strips(part))]
        here = dict.fromkeys(part)
        reads = {n: [s if s in here else None for s in self._tiles.reads[n]] for n in part}
        return levels_of(reads, {node for node in part if self._leaves(node, here)})

    def _strips(self, group: _Group) -> Strips:

        first, label = next(iter(group.items()))
        length = sizes_by_label(first)[label]
        largest = max(self._bytes(n) for n, i in group.items() if i >= 0 and self.is_large(n))
        most = max(1, length * self._cache // _STRIP // largest)
        width = max(n for n in range(1, most + 1) if length % n == 0)
        copies: dict[Node, Node] = {}
        views: dict[tuple[Node, int], Node] = {}
        reads: dict[Node, list[Node | None]] = {}
        for node, label in group.items():
            args, sources = [], []
            for arg, own, source in zip(
                node.args, labels_of(node), self._tiles.reads[node], strict=True
            ):
                inside = source and copies.get(source)
                if label in own:
                    axis = own.index(label)
                    if (arg, axis) not in views:
                        views[arg, axis] = (
                            _through(arg, inside, group[source_of(arg)], width)
                            if inside
                            else _first_strip(arg, axis, width)
                        )
                    arg = views[arg, axis]
                args.append(arg)
                sources.append(inside)
            copies[node] = _narrowed(node, args, label, width)
            reads[copies[node]] = sources
        leaving = [n for n in group if self._tiles.labels[n] >= 0 and self._leaves(n, group)]
        levels = levels_of(reads, {copies[node] for node in leaving})
        return Strips(length, width, group, copies, reads, levels, leaving)


def _first_strip(x: Node, axis: int, width: int) -> Node:
    window = p.band(x.shape, axis, 0, width)
    return Node(p.slice_, (x,), {"window": window}, array_type(p.counts(window), x.dtype))


def _through(arg: Node, strip: Node, axis: int, width: int) -> Node:
    """Apply the views of `arg` to a strip of their source."""
    for view in views_of(arg):
        along = p.primitive_of(view).labels(view)[0][axis]
        assert along is not None
        strip, axis = _narrowed(view, [strip], along, width), along
    return strip


def _narrowed(node: Node, args: Sequence[Node], label: int, width: int) -> Node:
    """Return the copy of `node` for one strip. It isn't simplified, so its labels still hold."""
    if label < 0:
        return Node(node.op, tuple(args), node.params, node.type)
    type = array_type(p.resized(node.shape, label, width), node.dtype)
    return Node(node.op, tuple(args), p.resized_params(node, label, width), type)
