"""Forward mode: the tangent graph, which is linear in the tangents."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.ir import Node, dependents
from gradatim.ir.origins import attributed


class Shortcut(NamedTuple):
    """A rule for a node's tangent from those of older nodes, which skips all that lies between."""

    sources: Sequence[Node]
    tangent: Callable[[p.Tangents], Node | None]


def _own_rule(node: Node, tangents: p.Tangents) -> Node | None:
    return p.primitive_of(node).jvp(node, tangents)


def linearize(
    outputs: Sequence[Node],
    seeds: Mapping[Node, Node],
    cuts: Container[Node] = (),
    shortcuts: Mapping[Node, Shortcut] | None = None,
    jvp: Callable[[Node, p.Tangents], Node | None] = _own_rule,
) -> list[Node | None]:
    """Return the tangents of `outputs` when each key of `seeds` is nudged by its value.

    Nothing passes through a node in `cuts`. `None` is a symbolic zero.
    """
    rules = shortcuts or {}

    def reads(node: Node) -> Sequence[Node]:
        return rules[node].sources if node in rules else node.args

    tangents: dict[Node, Node | None] = {}
    for node in attributed(dependents(outputs, seeds, cuts, reads if rules else None)):
        incoming, carried = [tangents.get(arg) for arg in reads(node)], None
        if any(incoming) and node.op.differentiable and node not in cuts:
            rule = rules.get(node)
            carried = rule.tangent(incoming) if rule else jvp(node, incoming)
        tangents[node] = p.total([carried, seeds.get(node)])
    return [tangents.get(output) for output in outputs]
