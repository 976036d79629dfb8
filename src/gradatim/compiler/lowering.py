"""From a graph to the steps of a native program."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradatim.compiler.codegen.calls import Step
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.emit.region import Region
from gradatim.compiler.rewrite.indices import without_index_primitives
from gradatim.compiler.rewrite.merging import merge_row_axes
from gradatim.compiler.rewrite.passes import (
    copy_before_reshapes,
    fuse_products,
    join_pads,
    share_accumulators,
    without_running_sums,
)
from gradatim.compiler.schedule.partition import Partition
from gradatim.compiler.schedule.rematerialisation import kept_between_passes
from gradatim.compiler.target import Target
from gradatim.ir import Array, Graph, Node

_REWRITES: list[Callable[[Sequence[Node]], Sequence[Node]]] = [
    without_index_primitives,
    without_running_sums,
    join_pads,
    merge_row_axes,
    copy_before_reshapes,
    share_accumulators,
    fuse_products,
]


class Lowered(NamedTuple):
    steps: list[Step]
    constants: list[Array]
    report: list[str]
    row_counts: set[int]


def lower(graph: Graph, target: Target) -> Lowered:
    """Lower a graph whose nodes all have native code, and none of whose outputs is empty."""
    outputs: Sequence[Node] = graph.outputs
    for rewrite in _REWRITES:
        outputs = rewrite(outputs)
    partition = Partition(outputs)
    phases = partition.phases()
    needed = partition.handed_out | _read_elsewhere(partition, phases)
    needed |= kept_between_passes(partition, phases)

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
    """Return the work on whole arrays that a later phase reads, or a region."""
    return {
        source
        for node in partition.nodes
        for source, _ in partition.edges[node]
        if source not in partition.rows
        and (phases[node] != phases[source] or node in partition.rows)
    }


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
                and source not in arrays.stashes
                and partition.stays_in_tile(node, edge)
            ):
                nodes.add(source)
                pending.append(source)
    return nodes
