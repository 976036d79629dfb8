"""Make the schedule of a rewritten graph."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.lowerings import runs_in_registers
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.fusion import levels_of
from gradatim.compiler.schedule.partition import Partition
from gradatim.compiler.schedule.pieces import without_copies
from gradatim.compiler.schedule.spills import spills
from gradatim.compiler.schedule.tiling import tiles_of
from gradatim.compiler.schedule.tree import Branch, Fused, Iterate, Schedule, Single, Statement
from gradatim.compiler.target import Target
from gradatim.compiler.views import source_of
from gradatim.control.loops import LOOP
from gradatim.control.switches import SWITCH
from gradatim.ir import Graph, Node
from gradatim.ir.graph import PICK, result_types


def schedule(graph: Graph, target: Target) -> Schedule:
    """Schedule a graph, none of whose outputs is empty."""
    partition = Partition(graph.outputs)
    phases = partition.phases()
    stored = partition.materialised | _read_elsewhere(partition, phases) | spills(partition, phases)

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
            if not isinstance(statement, Single) or statement.node.op not in (LOOP, SWITCH, PICK):
                body.append(statement)
            elif statement.node.op is not PICK:
                body.append(_control_flow(statement.node, picks, target))
        for results in regions[phase].values():
            nodes = sorted(_within_tiles(results, partition, done), key=position.__getitem__)
            body.append(tiles_of(nodes, set(results), partition, target))
            done.update(results)
    return Schedule(Graph(graph.inputs, tuple(partition.outputs)), body)


def _control_flow(
    node: Node, picks: Mapping[tuple[Node, int], Node], target: Target
) -> Iterate | Branch:
    results = [picks.get((node, index)) for index in range(len(result_types(node)))]
    if node.op is SWITCH:
        return Branch(node, results, [schedule(body, target) for body in node.params["branches"]])
    body = node.params["body"]
    if runs_in_registers(node):
        return Iterate(node, results, None, 0)
    return Iterate(node, results, schedule(body, target), cost.of_step(body.nodes))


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
