"""What of a graph runs on the host, when an engine runs the rest."""

from collections.abc import Callable, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.ir import Graph, Node, array_type, placeholder, rebuild
from gradatim.ir.graph import PICK

_DOUBLE = (np.float64, np.complex128)
SINGLE = np.dtype(np.float32)


def on_the_host(
    nodes: Sequence[Node], lowers: Callable[[Node], bool], scalars: bool = True
) -> dict[Node, str]:
    """Return the nodes that run on the host, each with a name for its kind.

    `lowers` says whether the engine runs a loop or a branch by itself. Inside one, no
    `scalars` are set apart.
    """
    hosted = dict.fromkeys(
        _double_scalars(nodes) if scalars else (), "operations on float64 scalars"
    )
    for node in nodes:
        if any(map(callable, node.params.values())):
            hosted[node] = "calls of Python"
        elif isinstance(node.op, p.StructuredSolve):
            hosted[node] = "sparse or banded solves"
        elif node.op is p.pow_ and not node.type.inexact:
            # A negative exponent must raise, and XLA reads only its lowest six bits.
            hosted[node] = "powers of integers"
        elif isinstance(node.op, p.HigherOrder) and not lowers(node):
            hosted[node] = "loops or branches, but not their bodies,"
        elif node.op is PICK and node.args[0] in hosted:
            hosted[node] = hosted[node.args[0]]
    return hosted


def _double_scalars(nodes: Sequence[Node]) -> list[Node]:
    """Return the work in double precision, if the graph's arrays are all in single precision.

    Such scalars are Python's floats, learning rates and counts of steps. Some devices have no
    float64, and float32 would lose the digits of 1 - 0.999ⁿ.
    """
    doubles = {node for node in nodes if node.dtype in _DOUBLE}
    singles = any(node.type.inexact and node not in doubles for node in nodes)
    if not singles or any(node.type.size != 1 for node in doubles):
        return []
    return [n for n in nodes if n.args and (n in doubles or not doubles.isdisjoint(n.args))]


def with_packed_inputs(graph: Graph, packed: Sequence[int]) -> Graph:
    """Replace the float32 scalars at these positions among the inputs with one vector, the last."""
    vector = placeholder(array_type((len(packed),), SINGLE))
    known = {
        graph.inputs[position]: p.reshape(
            p.slice_(vector, window=((index, 1, 1),)), shape=graph.inputs[position].shape
        )
        for index, position in enumerate(packed)
    }
    others = [node for node in graph.inputs if node not in known]
    return Graph((*others, vector), tuple(rebuild(graph.outputs, known=known)))
