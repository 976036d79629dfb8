"""Run a graph on many examples at once, by each primitive's batching rule."""

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.ir import Graph, Node, array_type, placeholder, rebuild


def batch(graph: Graph, flags: Sequence[bool], size: int) -> Graph:
    """Give the inputs that `flags` marks, and every output, a new first axis of `size` examples."""
    inputs = tuple(
        placeholder(array_type((size, *node.shape), node.dtype)) if flag else node
        for node, flag in zip(graph.inputs, flags, strict=True)
    )
    results = batched(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)), size)
    pairs = zip(results, graph.outputs, strict=True)
    return Graph(inputs, tuple(p.broadcast(new, shape=(size, *old.shape)) for new, old in pairs))


def batched(outputs: Sequence[Node], known: dict[Node, Node], size: int) -> list[Node]:
    """Return `outputs` for the inputs in `known`. What all examples share gets no new axis."""
    return rebuild(outputs, lambda node, args: by_rule(node, args, size), known)


def by_rule(node: Node, args: Sequence[Node], size: int) -> Node | None:
    """Apply the batching rule of `node`, if any of `args` holds many examples."""
    shared = all(new.type is old.type for new, old in zip(args, node.args, strict=True))
    return None if shared else p.primitive_of(node).batch(node, args, size)
