"""Schedule a region: the size of its tiles, its accumulators and its chunks."""

from __future__ import annotations

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import JOINT_SUM
from gradatim.compiler.codegen.kernels.expressions import lanes_for
from gradatim.compiler.codegen.kernels.tile_loops import RUN
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.fusion import levels_of
from gradatim.compiler.schedule.partition import Partition
from gradatim.compiler.schedule.tree import Tiles
from gradatim.compiler.target import Target
from gradatim.ir import Node


def tiles_of(
    region: Sequence[Node], results: set[Node], partition: Partition, target: Target
) -> Tiles:
    """Schedule the nodes of a `region`, which share their rows, so that it stores `results`."""
    rows, inside = partition.rows[region[0]].size, set(region)
    nodes = [node for node in region if node.op is not JOINT_SUM]
    labels = {node: partition.rows[node].label for node in region}
    reads: dict[Node, list[Node | None]] = {node: [] for node in nodes}
    for node in nodes:
        for edge in partition.edges[node]:
            row_wise = partition.stays_in_tile(node, edge)
            reads[node].append(edge.source if row_wise and edge.source in inside else None)
            if row_wise:
                labels[edge.source] = partition.rows[edge.source].label

    sums = {node for node in nodes if labels[node] < 0}
    size, filled = _tile_size(nodes, rows, sums, target)
    terms = {arg for node in region if node.op is JOINT_SUM for arg in node.args}
    totals = [node for node in region if labels[node] < 0 and node not in terms]
    in_tables = sum(node.type.size for node in totals if node.op is p.scatter_add)
    others = sum(node.type.size for node in totals) - in_tables
    chunks = cost.tile_chunks(cost.total(nodes), rows, filled, others, in_tables)
    leaving = frozenset(node for node in results if labels[node] >= 0)
    spilled = frozenset(n for n in leaving if n not in partition.materialised and n.type.inexact)
    levels = levels_of(reads, results)
    return Tiles(
        rows, size, filled, chunks, levels, labels, reads, totals, leaving - spilled, spilled
    )


def _lanes(node: Node, target: Target) -> int:
    return lanes_for([node.dtype], target.vector_bytes)


def _tile_size(
    nodes: Sequence[Node], rows: int, sums: set[Node], target: Target
) -> tuple[int, int]:
    floats = [value for node in nodes for value in (node, *node.args) if value.type.inexact]
    lanes = target.vector_bytes // min([value.dtype.itemsize for value in floats], default=4)
    vectors = cost.vectors_in_tile(nodes, rows, sums, lanes, target)
    size = lanes * vectors
    # A sum reads this many rows at a time. Integers and flags may be narrow.
    run = RUN * max([lanes, *[_lanes(node, target) for node in sums]])
    # Few rows fill half of each tile, so that two threads can share them. A longer tile than usual
    # has too little work to share.
    halved = vectors <= cost.USUAL_VECTORS and size >= 2 * run and rows <= size
    return size, size // 2 if halved else size


def terms_of(total: Node) -> Sequence[Node]:
    """Return the nodes that add into the accumulator of `total`."""
    return total.args if total.op is JOINT_SUM else [total]
