"""Make the schedule of a rewritten graph."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.kernels.registers import fits_registers
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.edge_passes import plan_passes
from gradatim.compiler.schedule.fusion import levels_of
from gradatim.compiler.schedule.layouts import with_row_major
from gradatim.compiler.schedule.partition import Partition
from gradatim.compiler.schedule.pieces import without_copies
from gradatim.compiler.schedule.spills import spills
from gradatim.compiler.schedule.strips import with_strips
from gradatim.compiler.schedule.tiling import tiles_of
from gradatim.compiler.schedule.tree import (
    Branch,
    Fused,
    Iterate,
    Schedule,
    Single,
    Statement,
    computed_by,
)
from gradatim.compiler.target import Target
from gradatim.compiler.views import source_of
from gradatim.control.loops import LOOPS, MAPPED_LOOP
from gradatim.control.passes import has_several_sweeps
from gradatim.control.switches import SWITCH
from gradatim.ir import Graph, Node
from gradatim.ir.graph import PICK, result_types


def schedule(graph: Graph, target: Target) -> Schedule:
    """Schedule a graph, none of whose outputs is empty."""
    partition = Partition(graph.outputs, target)
    phases, spilled, _ = plan_passes(partition)
    spilled |= spills(partition, phases)
    stored = partition.materialised | _read_elsewhere(partition, phases) | spilled

    whole: dict[int, list[Node]] = defaultdict(list)
    regions: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in partition.edges:
        if node not in partition.rows:
            whole[phases[node]].append(node)
        elif node in stored:
            regions[phases[node]][partition.rows[node].group].append(node)

    body: list[Statement] = []
    done: set[Node] = set()
    picks = {(n.args[0], n.params["index"]): n for n in partition.edges if n.op is PICK}
    position = {node: index for index, node in enumerate(partition.edges)}
    for phase in sorted(whole.keys() | regions.keys()):
        for statement in without_copies(list(_on_whole_arrays(whole[phase], stored)), stored):
            if not isinstance(statement, Single) or statement.node.op not in (*LOOPS, SWITCH, PICK):
                body.append(statement)
            elif statement.node.op is not PICK:
                body.append(_control_flow(statement.node, picks, target))
        for results in regions[phase].values():
            nodes = sorted(_within_tiles(results, partition, done), key=position.__getitem__)
            tiles = tiles_of(nodes, set(results), partition, target)
            tiles = with_row_major(tiles, partition.row_major.intersection(nodes))
            body.append(with_strips(tiles, target))
            done.update(results)
    return Schedule(Graph(graph.inputs, tuple(partition.outputs)), body)


def _control_flow(
    node: Node, picks: Mapping[tuple[Node, int], Node], target: Target
) -> Iterate | Branch:
    results = [picks.get((node, index)) for index in range(len(result_types(node)))]
    if node.op is SWITCH:
        return Branch(node, results, [schedule(body, target) for body in node.params["branches"]])
    body = node.params["body"]
    # Nothing else can run the first two kinds, so they are here only if they fit.
    in_registers = node.op is MAPPED_LOOP or has_several_sweeps(node) or fits_registers(node)
    inner = None if in_registers else schedule(Graph(body.inputs, tuple(computed_by(body))), target)
    return Iterate(node, results, inner, cost.of_step(body.nodes))


def _read_elsewhere(partition: Partition, phases: dict[Node, int]) -> set[Node]:
    """Return the work on whole arrays that a later phase reads, or a region."""
    return {
        source
        for node, edges in partition.edges.items()
        for source, _ in edges
        if source not in partition.rows
        and (phases[node] != phases[source] or node in partition.rows)
    }


def _within_tiles(results: Sequence[Node], partition: Partition, done: set[Node]) -> set[Node]:
    """Return what a region must compute: its results, and all they read that isn't stored."""
    nodes, pending = set(results), list(results)
    while pending:
        node = pending.pop()
        for edge in partition.edges[node]:
            source = edge.source
            if source not in nodes and source not in done and partition.stays_in_tile(node, edge):
                nodes.add(source)
                pending.append(source)
    return nodes


def _on_whole_arrays(nodes: Sequence[Node], stored: Container[Node]) -> Iterator[Fused | Single]:
    here = set(nodes)
    reads = {n: [s if s in here else None for s in map(source_of, n.args)] for n in nodes}
    uses = Counter(source for sources in reads.values() for source in sources)
    reduced = {node.args[0] for node in nodes if isinstance(node.op, p.Reduction)}
    # What only a reduction reads is computed inside its loop.
    producers: dict[Node, Fused] = {}
    for level in levels_of(reads, stored):
        for fused in level.fused:
            first, *others = fused.outputs
            if not others and first in reduced and uses[first] == 1 and first not in stored:
                producers[first] = fused
            else:
                yield fused
        for node in level.others:
            yield Single(node, producers.get(node.args[0]))
