"""A graph as people see it: a list of operations."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradatim.ir.graph import PICK, Graph, result_types, toposort
from gradatim.ir.node import CONSTANT, INPUT, Node
from gradatim.ir.types import Type


@dataclass(frozen=True)
class Operation:
    """One line of a program: the name of its function, and the types that it takes and gives."""

    type: str
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]


class Program:
    """The operations of a graph, in an order in which they can run."""

    def __init__(self, graph: Graph) -> None:
        self._given = graph

    def _graph(self) -> Graph:
        return self._given

    @property
    def ops(self) -> list[Operation]:
        """The operations. Inputs and constants aren't any."""
        return [
            Operation(node.op.name, tuple(arg.type for arg in node.args), result_types(node))
            for node in _operations(self._graph())
        ]

    def _input_names(self) -> Mapping[Node, str]:
        return {node: f"in{index}" for index, node in enumerate(self._graph().inputs)}

    def _closing_lines(self, names: Mapping[Node, str]) -> list[str]:
        return [f"return {', '.join(names[node] for node in self._graph().outputs)}"]

    def _names(self, graph: Graph) -> dict[Node, str]:
        names = dict(self._input_names())
        names.update((node, f"v{index}") for index, node in enumerate(_operations(graph)))
        for node in toposort(graph.outputs):
            if node.op is CONSTANT:
                names[node] = f"<{node.type}>" if node.ndim else str(node.params["value"])
            elif node.op is PICK:
                names[node] = f"{names[node.args[0]]}.{node.params['index']}"
        return names

    def __str__(self) -> str:
        graph = self._graph()
        names = self._names(graph)
        lines = [f"{names[node]}: {node.type}" for node in graph.inputs]
        lines += [_line(node, names) for node in _operations(graph)]
        return "\n".join([*lines, *self._closing_lines(names)])

    def to_dot(self) -> str:
        """Return a picture of the program, in Graphviz's DOT language."""
        graph = self._graph()
        names = self._names(graph)
        keys = {node: index for index, node in enumerate([*graph.inputs, *_operations(graph)])}
        lines = []
        for node, key in keys.items():
            given = node.op is INPUT
            label = f"{names[node]}: {node.type}" if given else _line(node, names)
            label = "".join(map(_in_dot, label))
            lines.append(f'n{key} [label="{label}", shape={"ellipse" if given else "box"}];')
            sources = dict.fromkeys(arg.args[0] if arg.op is PICK else arg for arg in node.args)
            lines += [f"n{keys[source]} -> n{key};" for source in sources if source in keys]
        return "\n  ".join(["digraph program {", *lines]) + "\n}"


def graph_of(program: Program) -> Graph:
    """Return the graph behind a program, which is no part of the public API."""
    return program._graph()


def _in_dot(character: str) -> str:
    """Return what shows `character` in a quoted label, where Graphviz reads entities too."""
    shown = character if character.isprintable() else ascii(character)[1:-1]
    return shown.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def _operations(graph: Graph) -> list[Node]:
    return [node for node in toposort(graph.outputs) if node.op not in (INPUT, CONSTANT, PICK)]


def _line(node: Node, names: Mapping[Node, str]) -> str:
    args = [names[arg] for arg in node.args]
    args += [f"{key}={value}" for key, value in node.params.items()]
    types = ", ".join(map(str, result_types(node)))
    return f"{names[node]}: {types} = {node.op.name}({', '.join(args)})"


def check(graph: Graph) -> None:
    """Raise `TypeError` unless every input is declared and every node is well typed."""
    declared = set(graph.inputs)
    for node in toposort(graph.outputs):
        if node.op is INPUT and node not in declared:
            raise TypeError(f"The graph reads an input ({node.type}) that it doesn't declare.")
        node.op.check(node)
