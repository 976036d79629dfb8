"""From a graph to the steps of a native program."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradatim.compiler.arrays import Arrays
from gradatim.compiler.calls import Step
from gradatim.compiler.indices import without_index_primitives
from gradatim.compiler.partition import Partition
from gradatim.compiler.region import Region
from gradatim.compiler.rewrites import copy_before_reshapes, join_pads, share_accumulators
from gradatim.compiler.target import Target
from gradatim.ir import Array, Graph, Node

# Rows that are visited more often than this keep their values, where others recompute them.
_MOST_PASSES_RECOMPUTED = 3
# With three passes, as for a variance, the middle one reads the few values that it needs.
_FEW_VALUES = 4


class Lowered(NamedTuple):
    steps: list[Step]
    constants: list[Array]
    report: list[str]
    row_counts: set[int]


def lower(graph: Graph, target: Target) -> Lowered:
    """Lower a graph whose nodes all have native code, and none of whose outputs is empty."""
    outputs = copy_before_reshapes(join_pads(without_index_primitives(graph.outputs)))
    partition = Partition(outputs)
    shared = share_accumulators(outputs, partition)
    if shared != outputs:
        outputs, partition = shared, Partition(shared)
    phases = partition.phases()
    needed = partition.handed_out | _read_elsewhere(partition, phases)

    whole: dict[int, list[Node]] = defaultdict(list)
    roots: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in partition.nodes:
        if node not in partition.rows:
            whole[phases[node]].append(node)
        elif node in needed:
            roots[phases[node]][partition.rows[node].group].append(node)

    arrays, report = Arrays(Graph(graph.inputs, tuple(outputs)), target), []
    position = {node: index for index, node in enumerate(partition.nodes)}
    for phase in sorted(whole.keys() | roots.keys()):
        arrays.lower(whole[phase], needed)
        for results in roots[phase].values():
            nodes = sorted(_within_tiles(results, partition, arrays), key=position.__getitem__)
            report.append(Region(partition, arrays, nodes, set(results)).lower())
    arrays.finish()
    if count := sum(map(len, whole.values())):
        report.append(f"native: {count} operations on whole arrays")
    return Lowered(
        arrays.steps, arrays.constants, report, {r.size for r in partition.rows.values()}
    )


def _read_elsewhere(partition: Partition, phases: dict[Node, int]) -> set[Node]:
    """Return the nodes to keep as whole arrays for a later phase, or for a region."""
    passes: dict[int, set[int]] = defaultdict(set)
    for node, (group, _, _) in partition.rows.items():
        passes[group].add(phases[node])
    kept = set()
    for node in partition.nodes:
        for source, _ in partition.edges[node]:
            rows, later = partition.rows.get(source), phases[node] != phases[source]
            if rows is None:
                if later or node in partition.rows:
                    kept.add(source)
            elif later:
                few = source.type.size <= _FEW_VALUES * rows.size
                if len(passes[rows.group]) + few > _MOST_PASSES_RECOMPUTED:
                    kept.add(source)
    return kept


def _within_tiles(results: Sequence[Node], partition: Partition, arrays: Arrays) -> set[Node]:
    """Return what a region must compute: its results, and all they read that isn't kept."""
    nodes, pending = set(results), list(results)
    while pending:
        node = pending.pop()
        for edge in partition.edges[node]:
            source = edge.source
            if (
                source not in nodes
                and source not in arrays.places
                and partition.stays_in_tile(node, edge)
            ):
                nodes.add(source)
                pending.append(source)
    return nodes
