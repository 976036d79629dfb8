"""Forward mode: the tangent graph, which is linear in the tangents."""

from collections.abc import Container, Mapping, Sequence

from gradatim import primitives as p
from gradatim.ir import Node, dependents


def linearize(
    outputs: Sequence[Node], seeds: Mapping[Node, Node], cuts: Container[Node] = ()
) -> list[Node | None]:
    """Return the tangents of `outputs` when each key of `seeds` is nudged by its value.

    Nothing passes through a node in `cuts`. `None` is a symbolic zero.
    """
    tangents: dict[Node, Node | None] = {}
    for node in dependents(outputs, seeds, cuts):
        incoming = [tangents.get(arg) for arg in node.args]
        passes = any(incoming) and node.op.differentiable and node not in cuts
        carried = p.primitive_of(node).jvp(node, incoming) if passes else None
        tangents[node] = p.total([carried, seeds.get(node)])
    return [tangents.get(output) for output in outputs]
