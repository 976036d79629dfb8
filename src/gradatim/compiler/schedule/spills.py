"""Decide which values a later pass over the same rows reads back, and which it computes again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.partition import Partition
from gradatim.ir import Node

# Spilling more than this would make memory grow with the rows, and gain little.
_MOST_BYTES = 32 * 2**20
# Rows that are visited more often than this keep their values, however large.
_MOST_PASSES_RECOMPUTED = 3
# With three passes, as for a variance, the middle one reads the few values that it needs.
_FEW_VALUES = 4


def spills(partition: Partition, phases: Mapping[Node, int]) -> set[Node]:
    """Return the values of regions that are stored only for a later pass to read."""
    rows, edges = partition.rows, partition.edges
    read_later = {
        source
        for node in rows
        if rows[node].group not in partition.edge_groups
        for source, _ in edges[node]
        if source in rows and phases[node] != phases[source]
    } - partition.materialised
    if not read_later:
        return set()
    passes: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node, (group, _, _) in rows.items():
        passes[group][phases[node]].append(node)
    reads = {
        node: [source for source, _ in edges[node]]
        for node in edges
        if node in rows and node not in partition.materialised
    }
    candidates: dict[int, list[Node]] = defaultdict(list)
    for node in cost.expensive(reads, cost.IN_MEMORY, read_later.__contains__):
        if node in read_later:
            candidates[rows[node].group].append(node)
    spilled: set[Node] = set()
    for group, nodes in candidates.items():
        *earlier, _ = phases_of_group = sorted(passes[group])
        repeated = sum(cost.total(passes[group][phase]) for phase in earlier)
        pays = cost.worth_storing(nodes, cost.IN_MEMORY, repeated) and (
            sum(node.type.nbytes for node in nodes) <= _MOST_BYTES
        )
        for node in nodes:
            few = node.type.size <= _FEW_VALUES * rows[node].size
            if pays or len(phases_of_group) + few > _MOST_PASSES_RECOMPUTED:
                spilled.add(node)
    return spilled
