"""Find the row axes of a graph, and divide it into regions and the phases between them.

Axes that run along one another form a class. The class that covers the most work becomes the
rows of its nodes, and so on with what is left. A node in no class works on whole arrays.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import COMBINERS, JOINT_SUM, LOOKUPS
from gradatim.compiler.disjoint_sets import Classes
from gradatim.compiler.views import VIEWS, source_of
from gradatim.ir import Node, toposort

# A few rows with very many features would leave most lanes idle and fill the scratch.
_MANY_FEATURES = 4096
_FULL_LANES = 16
# An axis this long is taken for the rows even where it comes last, as in `weights @ x.T`.
_LONGER_THAN_FEATURES = 1024
# A matrix with this many lines, of this length, is summed where it lies. Longer sums lose digits.
_STREAMED_LINES, _STREAMED_LENGTH = range(64, 2**15), range(512, 2**15)
# Each chunk has its own copy of a table that rows are added into, so it must be small.
_FEWEST_ROWS_PER_LINE, _LARGEST_TABLE = 4, 2**20


class Rows(NamedTuple):
    """Where a node has its rows."""

    group: int
    size: int
    #: The label of the row axis: the node's own axis, or below zero if it sums over the rows.
    label: int


class Edge(NamedTuple):
    """An argument, followed through its views to the node that holds the data."""

    source: Node
    #: For each label of the reader, the axis of `source` that runs along it.
    axes: dict[int, int]


def labels_of(node: Node) -> list[p.Labels]:
    """Return the primitive's labels. Adding many rows into a table counts as a sum over them."""
    labels = p.primitive_of(node).labels(node)
    if not _adds_rows(node):
        return labels
    axis = node.params["axis"]
    return [(*own[:axis], -1, *own[axis + 1 :]) for own in labels]


def _adds_rows(node: Node) -> bool:
    if node.op is not p.scatter_add or not node.type.inexact:
        return False
    axis, (values, index) = node.params["axis"], node.args
    rows = values.shape[axis]
    whole_lines = index.type.size == rows and math.prod(values.shape[:axis]) == 1
    short = node.type.size <= _LARGEST_TABLE and rows >= _FEWEST_ROWS_PER_LINE * node.shape[axis]
    return whole_lines and short


def _sums(node: Node) -> bool:
    return node.op in COMBINERS or _adds_rows(node)


def sizes_by_label(node: Node) -> dict[int, int]:
    """Return the size of each of a node's axes, and of each axis that it sums over."""
    sizes = dict(enumerate(node.shape))
    if _sums(node):
        for arg, labels in zip(node.args, labels_of(node), strict=True):
            sizes |= {i: size for i, size in zip(labels, arg.shape, strict=True) if i is not None}
    return sizes


def work_of(node: Node) -> int:
    """Return how many entries `node` works on: for a product, its multiply-adds."""
    return math.prod(sizes_by_label(node).values())


def _edge(arg: Node, labels: p.Labels) -> Edge:
    while arg.op in VIEWS:
        labels = tuple(
            None if axis is None else labels[axis] for axis in p.primitive_of(arg).labels(arg)[0]
        )
        arg = arg.args[0]
    axes = {
        label: axis
        for axis, label in enumerate(labels)
        if label is not None and arg.shape[axis] > 1
    }
    return Edge(arg, axes)


class Partition:
    """The nodes that compute something, each with its rows and its phase.

    In each phase the work on whole arrays comes first, and then the regions. What a region
    sums or hands out is ready in the next phase.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes = [node for node in toposort(outputs) if node.args and node.op not in VIEWS]
        self.edges = {node: list(map(_edge, node.args, labels_of(node))) for node in self.nodes}
        self.rows: dict[Node, Rows] = {}
        self._streamed: set[Node] = set()
        self._assign_rows()
        #: The nodes that are needed as whole arrays.
        self.handed_out = {source_of(output) for output in outputs}
        self.earliest: dict[Node, int] = defaultdict(int)
        for node in self.nodes:
            for edge in self.edges[node]:
                crosses = edge.source in self.rows and not self.stays_in_tile(node, edge)
                if crosses:
                    self.handed_out.add(edge.source)
                self.earliest[node] = max(self.earliest[node], self.earliest[edge.source] + crosses)

    def stays_in_tile(self, node: Node, edge: Edge) -> bool:
        """Whether each row of `node` reads the same row of the source."""
        own, other = self.rows.get(node), self.rows.get(edge.source)
        if own and node.op is JOINT_SUM:
            return True
        return bool(
            own and other and own.group == other.group and edge.axes.get(own.label) == other.label
        )

    def phases(self) -> dict[Node, int]:
        """Return the first phase that needs each node. Regions run as early as they can."""
        last = max(self.earliest.values(), default=0) + 1
        phases: dict[Node, int] = {}
        for node in reversed(self.nodes):
            early = node in self.rows and node in self.handed_out
            phases[node] = self.earliest[node] if early else phases.get(node, last)
            for edge in self.edges[node]:
                phases[edge.source] = min(phases.get(edge.source, last), phases[node])
        return phases

    def _assign_rows(self) -> None:
        sizes = {node: sizes_by_label(node) for node in self.nodes}
        groups = self._axes_in_line(sizes)
        # What no class takes still has an axis of its own to go along.
        spares = [
            [(n, max(sizes[n], key=sizes[n].__getitem__))] for n in self.nodes if n.op in COMBINERS
        ]
        self._take_best_first(groups, sizes, 0)
        self._take_best_first(spares, sizes, len(groups))
        for node in self.nodes:
            if node.op is JOINT_SUM:
                first, *others = [self.summed_rows(arg) for arg in node.args]
                if first is not None and all(other == first for other in others):
                    self.rows[node] = self.rows[node.args[0]]

    def _axes_in_line(self, sizes: dict[Node, dict[int, int]]) -> list[list[tuple[Node, int]]]:
        """Return each class of axes that run along one another, as nodes with their labels."""
        classes = Classes[tuple[Node, int]]()
        for node in self.nodes:
            for source, axes in self.edges[node]:
                if source.args:
                    for label, axis in axes.items():
                        classes.join((node, label), (source, axis))
        members: dict[Hashable, list[tuple[Node, int]]] = defaultdict(list)
        for node in self.nodes:
            if node.op is JOINT_SUM:
                continue
            # Joining or padding along an axis is not row-wise, so that axis has no label here.
            pairs = sorted(
                zip(node.args, labels_of(node), strict=True), key=lambda x: -x[0].type.size
            )
            kept = [
                i for _, labels in pairs for i in labels if i is not None and sizes[node][i] > 1
            ]
            # Where each row is paired with every other, the first of the two axes is the rows.
            found: dict[Hashable, int] = {}
            for label in kept if _sums(node) else sorted(kept):
                found.setdefault(classes.find((node, label)), label)
            for key, label in found.items():
                if _fits(node, label):
                    members[key].append((node, label))
        return list(members.values())

    def _take_best_first(
        self,
        groups: Sequence[list[tuple[Node, int]]],
        sizes: dict[Node, dict[int, int]],
        first: int,
    ) -> None:
        # A group is only worth the nodes that are still free, so it is weighed again at its turn.
        queue = [(-math.inf, index) for index in range(len(groups))]
        while queue:
            weighed, index = heapq.heappop(queue)
            free = [
                (node, label)
                for node, label in groups[index]
                if node not in self.rows and node not in self._streamed
            ]
            # With nothing to sum, plain loops over the whole arrays are quicker.
            if not any(node.op in COMBINERS for node, _ in free):
                continue
            benefit = sum(_benefit(node, sizes[node], label) for node, label in free)
            if benefit < -weighed:
                heapq.heappush(queue, (-benefit, index))
            elif self._streams({node for node, _ in free}, sizes):
                self._streamed.update(node for node, _ in free)
            else:
                self.rows |= {n: Rows(first + index, sizes[n][label], label) for n, label in free}

    def _streams(self, nodes: set[Node], sizes: dict[Node, dict[int, int]]) -> bool:
        """Whether moving the arguments into tiles would be most of the work of `nodes`."""
        sources = {edge.source for node in nodes for edge in self.edges[node]} - nodes
        lines = [
            x.type.size
            for x in sources
            if math.prod(x.shape[:-1]) in _STREAMED_LINES and x.shape[-1] in _STREAMED_LENGTH
        ]
        most = max(math.prod(sizes[node].values()) for node in nodes)
        return most <= max(lines, default=0) and not any(node.op is JOINT_SUM for node in nodes)

    def summed_rows(self, node: Node) -> int | None:
        """Return the group of the rows that `node` adds up, if it does."""
        rows = self.rows.get(node)
        return (
            rows.group
            if rows and rows.label < 0 and node.op in (p.reduce_sum, p.contract)
            else None
        )


def _fits(node: Node, label: int) -> bool:
    """Whether a lookup is worth doing in tiles: they would hold a long table for each row."""
    if node.op not in LOOKUPS or label < 0:
        return True
    pairs = zip(node.args, p.primitive_of(node).labels(node), strict=True)
    tiled = [node, *[arg for arg, labels in pairs if label in labels]]
    return max(value.type.size for value in tiled) // node.shape[label] <= _MANY_FEATURES


def _benefit(node: Node, sizes: dict[int, int], label: int) -> float:
    """Return the work that tiles along `label` would take on. Only sums and products need them."""
    if node.op not in COMBINERS:
        return 0
    work, rows = math.prod(sizes.values()), sizes[label]
    # Where two axes cover much the same work, the leading one is the likelier to be the rows.
    leading, longest = p.primitive_of(node).labels(node)[0][0], max(sizes, key=sizes.__getitem__)
    if leading is not None and sizes[longest] >= max(_LONGER_THAN_FEATURES, 8 * sizes[leading]):
        leading = longest
    if leading == label:
        work *= 2
    features = max(value.type.size for value in (node, *node.args)) // rows
    # Few rows of ordinary width still count in full, so that their number changes no kernel.
    lanes_used = min(1, rows / _FULL_LANES) if features > _LONGER_THAN_FEATURES else 1
    return work * lanes_used * min(1, math.sqrt(_MANY_FEATURES / features))
