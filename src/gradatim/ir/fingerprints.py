"""Tell when two graphs record the same operations."""

from collections.abc import Hashable, Sequence

from gradatim.ir.graph import Graph, toposort
from gradatim.ir.node import CONSTANT, INPUT, Node


def fingerprint(outputs: Sequence[Node], inputs: Sequence[Node]) -> tuple[Hashable, list[Node]]:
    """Return the structure of a graph, and its constants.

    One graph can stand for another just when the structures and the constants' bytes are equal.
    """
    numbers = {input: number for number, input in enumerate(inputs)}
    parts: list[Hashable] = [tuple(input.type for input in inputs)]
    constants = []
    for node in toposort(outputs, numbers):
        if node.op is CONSTANT:
            parts.append(node.type)
            constants.append(node)
        elif node.op is INPUT:
            parts.append(node)
        else:
            parts.append((node.op, node.type, *node.params.items(), *map(numbers.get, node.args)))
        numbers[node] = len(numbers)
    return (*parts, tuple(map(numbers.get, outputs))), constants


def graph_key(graph: Graph) -> Hashable:
    """Return a key that two graphs share just when one can stand for the other."""
    structure, constants = fingerprint(graph.outputs, graph.inputs)
    return structure, *[node.params["value"].tobytes() for node in constants]
