"""A graph as people see it: a list of operations."""

from dataclasses import dataclass

from gradatim.ir.graph import BUNDLE, PICK, Graph, toposort
from gradatim.ir.node import CONSTANT, INPUT, Node


@dataclass(frozen=True)
class Operation:
    """One line of a program. `type` is the name of its function."""

    type: str
    node: Node


class Program:
    """The operations of a graph, in an order in which they can run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @property
    def ops(self) -> list[Operation]:
        """The operations. Inputs and constants aren't any."""
        nodes = toposort(self.graph.outputs)
        return [Operation(n.op.name, n) for n in nodes if n.op not in (INPUT, CONSTANT, PICK)]

    def __str__(self) -> str:
        names = {node: f"in{index}" for index, node in enumerate(self.graph.inputs)}
        lines = [f"{name}: {node.type}" for node, name in names.items()]
        for node in toposort(self.graph.outputs, set(names)):
            if node.op is CONSTANT:
                names[node] = f"<{node.type}>" if node.ndim else str(node.params["value"])
            elif node.op is PICK:
                names[node] = f"{names[node.args[0]]}.{node.params['index']}"
            else:
                names[node] = f"v{len(lines) - len(self.graph.inputs)}"
                args = [names[arg] for arg in node.args]
                args += [f"{key}={value}" for key, value in node.params.items()]
                type = "" if node.type is BUNDLE else f": {node.type}"
                lines.append(f"{names[node]}{type} = {node.op.name}({', '.join(args)})")
        lines.append(f"return {', '.join(names[node] for node in self.graph.outputs)}")
        return "\n".join(lines)


def check(graph: Graph) -> None:
    """Raise `TypeError` unless every input is declared and every node is well typed."""
    declared = set(graph.inputs)
    for node in toposort(graph.outputs):
        if node.op is INPUT and node not in declared:
            raise TypeError(f"The graph reads an input ({node.type}) that it doesn't declare.")
        node.op.check(node)
