"""Run a graph in parts that take turns: compiled ones, and what must run on the host."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from gradatim.backends.numpy import Runner
from gradatim.backends.repeats import Repeats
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


def cut_in_turns(
    graph: Graph, nodes: Sequence[Node], obstacles: Container[Node], recompute: bool = False
) -> list[Part]:
    """Cut the graph into parts: odd ones have the obstacles, and even ones the rest.

    With `recompute`, an even part repeats earlier work where that is quicker than storing it.
    """
    turn, last = _turns(nodes, obstacles)
    members: dict[int, list[Node]] = defaultdict(list)
    for node, index in turn.items():
        members[index].append(node)
    makes: dict[int, dict[Node, None]] = defaultdict(dict)
    for node in graph.outputs:
        makes[turn.get(node, last)][node] = None
    repeats = Repeats(turn)
    parts = []
    # From the end, since a part makes only what the later ones turn out to read.
    for index in range(last, -1, -1):
        if not (made := list(makes[index])):
            continue
        here = _needed(made, members[index])
        if recompute and index % 2 == 0:
            here += repeats.worthwhile(here, index)
        inside, used = set(here), [*made, *[arg for node in here for arg in node.args]]
        earlier = [node for node in used if node.op is not CONSTANT and node not in inside]
        inputs = {node: placeholder(node.type) for node in earlier}
        for node in filter(turn.__contains__, inputs):
            makes[turn[node]][node] = None
        part = Graph(tuple(inputs.values()), tuple(rebuild(made, known=dict(inputs))))
        parts.append(Part(index % 2 == 1, list(inputs), made, part))
    return parts[::-1]


def _turns(nodes: Sequence[Node], obstacles: Container[Node]) -> tuple[dict[Node, int], int]:
    """Return the turn of each node that computes, and an odd one that comes after them all."""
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
    return turn, last


def _needed(made: Sequence[Node], members: Sequence[Node]) -> list[Node]:
    """Return those of `members`, which are in order, that lead to `made`."""
    wanted = set(made)
    for node in reversed(members):
        if node in wanted:
            wanted.update(node.args)
    return [node for node in members if node in wanted]
