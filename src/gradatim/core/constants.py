"""The values of traced nodes that are computed from constants alone.

Code for the Array API makes arrays of its options, and then branches on them.
"""

from typing import Any

from gradatim import primitives as p
from gradatim.backends.numpy import to_python
from gradatim.ir import CONSTANT, Array, Function, Node, toposort
from gradatim.ir.graph import PICK
from gradatim.ir.sizes import symbolic


class Constants:
    """Works a node out when it is first asked for, and remembers all that this took."""

    def __init__(self) -> None:
        self._values: dict[Node, Any] = {}

    def assume(self, input: Node, value: Array) -> None:
        """Take an input for a constant."""
        self._values[input] = value

    def value_of(self, node: Node) -> Array | None:
        """Return the value of `node`, or `None` if it may differ between runs."""
        steps = toposort([node], self._values)
        if not all(map(_is_fixed, steps)):
            return None
        for step in steps:
            self._values[step] = _evaluated(step, [self._values[arg] for arg in step.args])
        value: Array = self._values[node]
        return value


def _is_fixed(node: Node) -> bool:
    """Whether `node` follows from its arguments alone."""
    if isinstance(node.op, Function):
        inside = toposort(node.op.graph.outputs)
        return not any(symbolic((step.shape, *step.params.values())) for step in inside)
    return node.op in (CONSTANT, PICK, p.stop_gradient)


def _evaluated(node: Node, args: list[Any]) -> Any:
    if isinstance(node.op, Function):
        results = to_python(node.op.graph)(*args)
        return results if len(results) > 1 else results[0]
    if node.op is CONSTANT:
        return node.params["value"]
    return args[0][node.params["index"]] if node.op is PICK else args[0]
