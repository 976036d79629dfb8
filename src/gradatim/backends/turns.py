"""Run a graph in parts that take turns: compiled ones, and what must run on the host."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from gradatim.backends.numpy import Runner
from gradatim.ir import CONSTANT, Array, Graph, Node, placeholder, rebuild


class Part(NamedTuple):
    on_host: bool
    #: The nodes of the whole that the inputs and the outputs of `graph` stand for.
    reads: list[Node]
    makes: list[Node]
    graph: Graph


def in_turn(graph: Graph, segments: Sequence[tuple[Runner, list[Node], list[Node]]]) -> Runner:
    """Return a runner for `graph` from its parts, each with the nodes that it reads and makes."""

    def run_segments(*arrays: Array) -> list[Array]:
        values = dict(zip(graph.inputs, arrays, strict=True))
        for run, reads, makes in segments:
            values.update(zip(makes, run(*[values[node] for node in reads]), strict=True))
        return [values[node] for node in graph.outputs]

    return run_segments


def cut_in_turns(graph: Graph, nodes: Sequence[Node], obstacles: Container[Node]) -> list[Part]:
    """Cut the graph into parts: odd ones have the obstacles, and even ones the rest."""
    turn: dict[Node, int] = {}
    for node in nodes:
        if node.args:
            ready = max(turn.get(arg, 0) for arg in node.args)
            turn[node] = ready + (ready % 2 != (node in obstacles))
    # Other work waits for its first reader, so that it stays in one piece.
    last = max(turn.values(), default=0) + 1 | 1
    needed: dict[Node, int] = {}
    for node in reversed(turn):
        if node not in obstacles:
            turn[node] = needed.get(node, last) // 2 * 2
        for arg in node.args:
            needed[arg] = min(needed.get(arg, last), turn[node])
    shared = [arg for node in turn for arg in node.args if turn.get(arg, turn[node]) != turn[node]]
    makes: dict[int, list[Node]] = defaultdict(list)
    for node in dict.fromkeys([*shared, *graph.outputs]):
        makes[turn.get(node, last)].append(node)
    members: dict[int, list[Node]] = defaultdict(list)
    for node, index in turn.items():
        members[index].append(node)
    parts = []
    for index, made in sorted(makes.items()):
        used = [*made, *[arg for node in members[index] for arg in node.args]]
        earlier = [node for node in used if node.op is not CONSTANT and turn.get(node) != index]
        inputs = {node: placeholder(node.type) for node in earlier}
        part = Graph(tuple(inputs.values()), tuple(rebuild(made, known=dict(inputs))))
        parts.append(Part(index % 2 == 1, list(inputs), made, part))
    return parts
