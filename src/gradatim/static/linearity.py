"""The proof that a recorded map is linear, and so has a transpose."""

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.ir import CONSTANT, Node, toposort
from gradatim.static.tangents import expand


def check_linear(outputs: Sequence[Node], inputs: Sequence[Node], cuts: Sequence[Node]) -> None:
    """Raise `TypeError` unless `outputs` are linear in `inputs`, along paths that no cut blocks."""
    nodes = expand([*inputs, *cuts, *outputs], apart=[*inputs, *cuts])
    sources, ends = set(nodes[: len(inputs)]), nodes[len(inputs) + len(cuts) :]
    blocked = set(nodes[len(inputs) : len(inputs) + len(cuts)])
    linear, zeros = set(sources), set[Node]()
    for node in toposort(ends, sources):
        if linear.isdisjoint(node.args):
            if _is_zero(node, zeros):
                zeros.add(node)
        elif node not in blocked and _keeps_linear(node, linear, zeros):
            linear.add(node)
        else:
            raise TypeError(
                f"transpose: ys_dot is not linear in xs_dot, because of {node.op.name} "
                f"({node.type}). Transpose the results of linearize."
            )
    for index, end in enumerate(ends):
        if end not in linear and end not in zeros:
            raise TypeError(
                f"transpose: ys_dot[{index}] is not linear in xs_dot: it doesn't depend on them, "
                "and isn't zero. Name the xs_dot that linearize returned."
            )


def _is_zero(node: Node, zeros: set[Node]) -> bool:
    if node.op is CONSTANT:
        return not node.params["value"].any()
    if zeros.isdisjoint(node.args):
        return False
    return node.op is p.stop_gradient or _keeps_linear(node, zeros, zeros, squares=True)


def _keeps_linear(node: Node, linear: set[Node], zeros: set[Node], squares: bool = False) -> bool:
    op, varies = p.primitive_of(node), [arg in linear for arg in node.args]
    if op.linearity is p.Linearity.LINEAR and node.type.inexact:
        return all(arg in linear or arg in zeros for arg in node.args if arg.type.inexact)
    if op.linearity is p.Linearity.BILINEAR:
        return squares or not all(varies)
    if isinstance(op, p.LinearInRest):
        first = op.nonlinear(node)
        return any(varies[first:]) if squares else not any(varies[:first]) and sum(varies) == 1
    return op is p.div and not varies[1]
