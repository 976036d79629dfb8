"""Choose the rows of each node: the axis along which it runs in tiles.

Axes that run along one another form a class. The class that gains most from tiles becomes the
rows of its nodes, and so on with what is left. A node in no class works on whole arrays.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gradatim import primitives as p
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.compiler.disjoint_sets import Classes
from gradatim.compiler.lowerings import COMBINERS, JOINS, LOOKUPS
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.axes import Edge, labels_of, reduces, sizes_by_label
from gradatim.compiler.schedule.layers import layers_of, tangent_layers
from gradatim.compiler.views import source_of, views_of
from gradatim.ir import Node
from gradatim.ir.sizes import example, guards_in_force

#: Nodes, each with the label of one of its axes.
_Class: TypeAlias = dict[Node, int]


class Rows(NamedTuple):
    """Where a node has its rows."""

    group: int
    size: int
    #: The label of the row axis: the node's own axis, or below zero if it sums over the rows.
    label: int


def choose_rows(edges: Mapping[Node, Sequence[Edge]], outputs: Sequence[Node]) -> dict[Node, Rows]:
    """Return the rows of those keys of `edges` that should run in tiles."""
    return _Choice(edges, outputs).rows


def axis_classes(edges: Mapping[Node, Sequence[Edge]]) -> list[_Class]:
    """Return the classes of axes that run along one another, among the keys of `edges`."""
    classes = Classes[tuple[Node, int]]()
    for node, own in edges.items():
        for source, axes in own:
            if source.args:
                for label, axis in axes.items():
                    classes.join((node, label), (source, axis))
    members: dict[Hashable, _Class] = defaultdict(dict)
    for node in edges:
        sizes = sizes_by_label(node)
        # Joining or padding along an axis is not row-wise, so that axis has no label here.
        kept = {i for own in labels_of(node) for i in own if i is not None and sizes[i] > 1}
        found: dict[Hashable, list[int]] = defaultdict(list)
        for label in sorted(kept, key=lambda label: (label < 0, abs(label))):
            found[classes.find((node, label))].append(label)
        for key, labels in found.items():
            members[key][node] = _first(node, labels)
    return list(members.values())


class _Choice:
    def __init__(self, edges: Mapping[Node, Sequence[Edge]], outputs: Sequence[Node]) -> None:
        self.rows: dict[Node, Rows] = {}
        self._edges = edges
        self._sizes = {node: sizes_by_label(node) for node in edges}
        self._settled: set[Node] = set()
        self._classes = [
            {node: label for node, label in members.items() if _fits(node, label)}
            for members in axis_classes(edges)
        ]
        self._gains: dict[Hashable, int] = {}
        self._tangent_layers = tangent_layers(layers_of(edges))
        self._take_best_first()
        self._readers: dict[Node, list[Node | None]] = defaultdict(list)
        for output in outputs:
            self._readers[source_of(output)].append(None)
        for node, own in edges.items():
            for edge in own:
                self._readers[edge.source].append(node)
        # An unassigned reduction tiles its longest axis.
        for node, sizes in self._sizes.items():
            if node.op in COMBINERS and node not in self._settled:
                self._classes.append({node: max(sizes, key=sizes.__getitem__)})
                self._settle(len(self._classes) - 1)
        for index in range(len(self._classes)):
            if self._gains_without_sums(self._free(index)):
                self._assign(index)

    def _free(self, index: int) -> _Class:
        members = self._classes[index].items()
        self._classes[index] = {n: label for n, label in members if n not in self._settled}
        return self._classes[index]

    def _gain(self, index: int) -> int | None:
        """Return what the free nodes of a class gain, or `None` if they have nothing to sum."""
        kinds: Counter[Hashable] = Counter()
        for node, label in self._free(index).items():
            if _needs_lanes(node):
                kind = node.op, label, *[arg.type for arg in node.args], *node.params.values()
                if kind not in self._gains:
                    # Only these tiles have tangents beside their values. Strips keep them small.
                    best = self._tangent_layers.get(node) == label
                    self._gains[kind] = (
                        4 * cost.cost_of(node) if best else cost.tile_gain(node, label)
                    )
                kinds[kind] += 1
        return sum(count * self._gains[kind] for kind, count in kinds.items()) if kinds else None

    def _take_best_first(self) -> None:
        rivals: dict[Node, list[int]] = defaultdict(list)
        for index, members in enumerate(self._classes if guards_in_force.get() else ()):
            for node in members:
                rivals[node].append(index)
        # A class is only worth the nodes that are still free, so it is weighed again at its turn.
        queue = [(-math.inf, index) for index in range(len(self._classes))]
        while queue:
            weighed, index = heapq.heappop(queue)
            if (gain := self._gain(index)) is None:
                continue
            if example(gain) < -weighed:
                heapq.heappush(queue, (-example(gain), index))
                continue
            # Gains only fall, so the order matters only among classes that share a node. Comparing
            # with those records the guards under which other sizes give the same rows.
            for rival in {i for node in self._classes[index] for i in rivals[node]} - {index}:
                other = self._gain(rival)
                if other is not None and not gain >= other + (rival < index):
                    raise AssertionError("A class of rows was taken before a better one.")
            self._settle(index)

    def _settle(self, index: int) -> None:
        nodes = self._classes[index]
        if cost.streams(nodes, self._sources(nodes)):
            self._settled.update(nodes)
            return
        sums = list(filter(_needs_lanes, nodes))
        if all(isinstance(node.op, p.Reduction) for node in sums):
            # A sum over one line of a field is no reason to take the whole field in tiles.
            most = cost.FULL_LANES * max(node.args[0].type.size for node in sums)
            self._classes[index] = {n: label for n, label in nodes.items() if n.type.size <= most}
        self._assign(index)
        self._classes[index] = nodes

    def _assign(self, index: int) -> None:
        nodes = self._classes[index]
        self.rows |= {n: Rows(index, self._sizes[n][label], label) for n, label in nodes.items()}
        self._settled.update(nodes)

    def _sources(self, nodes: Collection[Node]) -> list[Node]:
        sources = dict.fromkeys(edge.source for node in nodes for edge in self._edges[node])
        return [source for source in sources if source not in nodes]

    def _gains_without_sums(self, nodes: _Class) -> bool:
        """Whether elementwise work should go in tiles, as steps on the columns of a state do."""
        if any(node.op in LOOKUPS for node in nodes):
            return False
        if not any(self._goes_row_by_row(node, label) for node, label in nodes.items()):
            return False
        leaving = [n for n in nodes if any(reader not in nodes for reader in self._readers[n])]
        joins = [node for node in nodes if node.op in JOINS]
        node, label = next(iter(nodes.items()))
        return cost.tiles_beat_lines(
            node.shape[label], nodes, joins, [*self._sources(nodes), *leaving]
        )

    def _goes_row_by_row(self, node: Node, label: int) -> bool:
        """Whether a loop over whole arrays couldn't take all the rows of `node` as one line."""
        features = math.prod(node.shape[label + 1 :])
        if node.op in JOINS:
            return features > 1
        for arg, (source, axes) in zip(node.args, self._edges[node], strict=True):
            if source.type.size > 1 and any(view.op is not p.reshape for view in views_of(arg)):
                behind = math.prod(source.shape[axes[label] + 1 :]) if label in axes else 1
                if features > 1 or behind > 1:
                    return True
        return False


def _needs_lanes(node: Node) -> bool:
    """Whether `node` gains from tiles by itself, as sums and matrix routines do."""
    return node.op in COMBINERS or isinstance(node.op, Routine)


def _first(node: Node, labels: Sequence[int]) -> int:
    """Where each row is paired with every other, the first of the two axes is the rows."""
    if len(labels) == 1 or not reduces(node):
        return labels[0]
    pairs = sorted(zip(node.args, labels_of(node), strict=True), key=lambda x: -x[0].type.size)
    return next(label for _, own in pairs for label in own if label is not None and label in labels)


def _fits(node: Node, label: int) -> bool:
    """Whether a lookup is worth doing in tiles: they would hold a long table for each row."""
    if node.op not in LOOKUPS or label < 0:
        return True
    pairs = zip(node.args, p.primitive_of(node).labels(node), strict=True)
    tiled = [node, *[arg for arg, labels in pairs if label in labels]]
    if node.args[-1] not in tiled and source_of(node.args[0]).args:
        # It only rearranges, alike for all the rows, a value that is computed in the tile.
        return True
    return all(value.type.size <= cost.MANY_FEATURES * node.shape[label] for value in tiled)
