"""Decide which values a later pass over the same rows reads back, and which it computes again."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, is_costly
from gradatim.compiler.schedule.partition import Partition, work_of
from gradatim.ir import Node

# Keeping more than this would make memory grow with the rows, and gain little.
_MOST_BYTES_KEPT = 32 * 2**20
# An entry's way to memory and back takes about as long as this many multiply-adds.
_WORK_OF_KEEPING = 40
_WORK_OF_COSTLY = 16
# Rows that are visited more often than this keep their values, however large.
_MOST_PASSES_RECOMPUTED = 3
# With three passes, as for a variance, the middle one reads the few values that it needs.
_FEW_VALUES = 4
# So many cheap operations in a row cost less than a value's way to memory and back.
_LONGEST_REPEATED = 4


def kept_between_passes(partition: Partition, phases: Mapping[Node, int]) -> set[Node]:
    """Return the values of regions that are stored only for a later pass to read."""
    # For each group of rows, the work of each pass.
    passes: dict[int, Counter[int]] = defaultdict(Counter)
    for node, (group, _, _) in partition.rows.items():
        passes[group][phases[node]] += work_of(node) * (_WORK_OF_COSTLY if is_costly(node) else 1)
    read_later = {
        source
        for node in partition.rows
        for source, _ in partition.edges[node]
        if source in partition.rows and phases[node] != phases[source]
    }
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in _dear(partition, read_later - partition.handed_out):
        groups[partition.rows[node].group].append(node)
    kept: set[Node] = set()
    for group, nodes in groups.items():
        work = passes[group]
        repeated = work.total() - work[max(work)]
        small = sum(node.type.size * node.dtype.itemsize for node in nodes) <= _MOST_BYTES_KEPT
        pays = small and repeated > _WORK_OF_KEEPING * sum(node.type.size for node in nodes)
        for node in nodes:
            few = node.type.size <= _FEW_VALUES * partition.rows[node].size
            if pays or len(work) + few > _MOST_PASSES_RECOMPUTED:
                kept.add(node)
    return kept


def _dear(partition: Partition, wanted: Collection[Node]) -> list[Node]:
    """Return those of `wanted` that don't follow from the others by a few cheap operations."""
    dear = []
    distances: dict[Node, int] = {}
    for node in partition.nodes:
        if node not in partition.rows or node in partition.handed_out:
            continue
        distance = 1 + max(distances.get(source, 0) for source, _ in partition.edges[node])
        if is_costly(node) or not (node.op in INSTRUCTIONS or node.op is p.gather):
            distance += _LONGEST_REPEATED
        if node in wanted and distance > _LONGEST_REPEATED:
            dear.append(node)
        else:
            distances[node] = distance
    return dear
