"""Warn where (rows,) meets (rows, 1), which is seldom meant."""

from gradatim import primitives as p
from gradatim.core.context import warn_user
from gradatim.ir import INPUT, Function, Node, toposort
from gradatim.ir.sizes import example, unguarded


def warn_of_outer_broadcast(function: Function) -> None:
    """Warn if `function` combines two such arguments entry by entry."""
    shape = function.types[0].shape if function.types else ()
    # `a[i[:, None], i]` is how NumPy takes a submatrix.
    meant = function.name.endswith("_grad") or function.name in ("getitem", "setitem")
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 1 or meant:
        return
    clash = {shape[:1], (shape[0], 1)}
    if clash <= {node.shape for node in function.graph.inputs} and any(
        clash <= {x.shape for x in map(_source, node.args) if x.op is INPUT}
        for node in toposort(function.graph.outputs)
        if isinstance(node.op, p.Elementwise) and node.shape == shape
    ):
        shape = shape if unguarded(shape) else example(shape)
        warn_user(
            f"{function.name}: the shapes {shape[:1]} and {(shape[0], 1)} broadcast to {shape}, "
            "which pairs every row with every other. Give both one shape, or write x[None, :] if "
            "that is meant."
        )


def _source(node: Node) -> Node:
    """Return what `node` is a repeated or converted form of."""
    while len(node.args) == 1 and (
        isinstance(node.op, p.Elementwise) or node.op in (p.broadcast, p.reshape, p.convert)
    ):
        node = node.args[0]
    return node
