"""Divide a graph into regions, each on one group of rows, and the phases between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import JOINT_SUM, PRODUCT_PLUS
from gradatim.compiler.rewrite.sums import SumTrees
from gradatim.compiler.schedule.axes import Edge, edges_of
from gradatim.compiler.schedule.layouts import TABLES, row_major
from gradatim.compiler.schedule.rows import Rows, choose_rows
from gradatim.compiler.target import Target
from gradatim.compiler.views import source_of
from gradatim.ir import Node, rebuild, toposort


class Partition:
    """The nodes that compute something, each with its rows and its phase.

    In each phase the work on whole arrays comes first, and then the regions. What a region
    sums or materialises is ready in the next phase.
    """

    def __init__(self, outputs: Sequence[Node], target: Target) -> None:
        self.outputs = outputs
        #: Its keys are the nodes, in topological order.
        self.edges = edges_of(toposort(outputs))
        self.rows = choose_rows(self.edges, outputs)
        self._find_crossings()
        self.row_major = row_major(self.edges, self.rows, self.materialised, target)
        #: The groups whose rows are edges, which read or add to wide lines of tables.
        self.edge_groups = {self.rows[n].group for n in self.row_major if n.op in TABLES}
        self._share_accumulators()

    def _find_crossings(self) -> None:
        #: The nodes that are needed as whole arrays.
        self.materialised = {source_of(output) for output in self.outputs}
        earliest = self.earliest = defaultdict[Node, int](int)
        for node, edges in self.edges.items():
            for edge in edges:
                crosses = edge.source in self.rows and not self.stays_in_tile(node, edge)
                if crosses:
                    self.materialised.add(edge.source)
                earliest[node] = max(earliest[node], earliest[edge.source] + crosses)

    def stays_in_tile(self, node: Node, edge: Edge) -> bool:
        """Whether each row of `node` reads the same row of the source."""
        own, other = self.rows.get(node), self.rows.get(edge.source)
        if own and node.op is JOINT_SUM:
            return True
        return bool(
            own and other and own.group == other.group and edge.axes.get(own.label) == other.label
        )

    def phases(self, sooner: Mapping[Node, int] | None = None) -> dict[Node, int]:
        """Return the first phase that needs each node, if not `sooner`. Regions run early."""
        last = max(self.earliest.values(), default=0) + 1
        phases = dict(sooner or {})
        for node, edges in reversed(self.edges.items()):
            early = node in self.rows and node in self.materialised
            phases[node] = self.earliest[node] if early else phases.get(node, last)
            for edge in edges:
                phases[edge.source] = min(phases.get(edge.source, last), phases[node])
        return phases

    def _on_edges(self, node: Node) -> bool:
        return node in self.row_major and self.rows[node].group in self.edge_groups

    def _share_accumulators(self) -> None:
        """Give one accumulator to the terms of a sum that add up the same rows in the same pass.

        A weight's gradient has such a term for each derivative that is carried:
        contract(a, b) + contract(c, d) + e  →  joint_sum(contract(a, b), contract(c, d)) + e

        Terms over edges all wait for the last of their passes, which has the layers at hand.
        """
        passes = {
            node: (rows.group, None if self._on_edges(node) else self.earliest[node])
            for node, rows in self.rows.items()
            if rows.label < 0 and node.op in (p.reduce_sum, p.contract)
        }
        if len(passes) < 2:
            return
        trees, copies, rows = SumTrees(self.outputs), dict[Node, Node](), dict[Node, Rows]()

        def joined(node: Node) -> Node | None:
            if node in self.rows or not (found := trees.at(node)):
                return None
            groups: dict[Hashable, list[Node]] = defaultdict(list)
            for index, term in enumerate(found.terms):
                shares = term in passes and trees.is_only_added(term)
                groups[passes[term] if shares else index].append(copies[term])
            if len(groups) == len(found.terms):
                return None
            terms = [JOINT_SUM(*group) if len(group) > 1 else group[0] for group in groups.values()]
            for term, (first, *others) in zip(terms, groups.values(), strict=True):
                if others:
                    rows[term] = rows[first]
                if first in self.row_major:
                    self.row_major.add(term)
            total = p.total(terms)
            assert total
            for a, b in found.products:
                total = PRODUCT_PLUS(copies[a], copies[b], total)
            return total

        def replace(node: Node, args: list[Node]) -> Node:
            # A copy is neither simplified nor interned, so that the node's rows hold for it.
            same = tuple(args) == node.args
            copy = node if same else Node(node.op, tuple(args), node.params, node.type)
            if node in self.rows:
                rows[copy] = self.rows[node]
            if node in self.row_major:
                self.row_major.add(copy)
            return joined(node) or copy

        outputs = rebuild(self.outputs, replace, copies)
        if outputs != list(self.outputs):
            self.outputs, self.edges = outputs, edges_of(toposort(outputs))
            self.rows = {node: rows[node] for node in self.edges if node in rows}
            self._find_crossings()
