"""Run a graph on many examples at once, by each primitive's batching rule."""

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.ir import Graph, Node, array_type, placeholder, rebuild


def batch(graph: Graph, batched: Sequence[bool], size: int) -> Graph:
    """Give the `batched` inputs, and every output, a new first axis of `size` examples."""
    inputs = tuple(
        placeholder(array_type((size, *node.shape), node.dtype)) if flag else node
        for node, flag in zip(graph.inputs, batched, strict=True)
    )

    def replace(node: Node, args: list[Node]) -> Node | None:
        shared = all(new is old for new, old in zip(args, node.args, strict=True))
        return None if shared else p.primitive_of(node).batch(node, args, size)

    results = rebuild(graph.outputs, replace, dict(zip(graph.inputs, inputs, strict=True)))
    pairs = zip(results, graph.outputs, strict=True)
    return Graph(inputs, tuple(p.broadcast(new, shape=(size, *old.shape)) for new, old in pairs))
