"""Compute before a loop what is the same at every step.

loop(u ↦ u * exp(c); c)  →  loop(u ↦ u * e; e = exp(c))
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gradatim import primitives as p
from gradatim.autodiff.batching import by_rule
from gradatim.control import lanes
from gradatim.control.base import Structured, has_control_flow
from gradatim.control.mapped import MOST_ENTRIES
from gradatim.control.structure import Loop
from gradatim.ir import CONSTANT, Node, TupleType, placeholder, rebuild, toposort
from gradatim.ir.graph import reapply


class Hoisting:
    """Moves all that it can. A backend may know better."""

    def known(self, node: Node) -> Node | None:
        """Return the value of a node that its shapes alone decide, if it is such a one."""
        return None

    def pays(
        self, before: Collection[Node], after: Collection[Node], work: Collection[Node]
    ) -> bool:
        """Whether a step should read `after` in place of `before`, and so skip the `work`."""
        return True

    def __call__(self, outputs: Sequence[Node]) -> Sequence[Node]:
        def replace(node: Node, args: list[Node]) -> Node | None:
            if not isinstance(node.op, Structured):
                return None
            call = node.op.mapped(node, args, lambda body: self(body.outputs))
            return self._hoisted(Loop.of(call)) if "body" in call.params else call

        if not has_control_flow(outputs):
            return outputs
        return rebuild(outputs, replace)

    def _hoisted(self, loop: Loop) -> Node:
        ends = [*[carry.output for carry in loop.carries], *loop.ys]
        outside, work = dict(loop.consts), set[Node]()
        for node in toposort(ends, loop.consts):
            if value := node if node.op is CONSTANT else self.known(node):
                outside[node] = value
            elif node.args and all(arg in outside for arg in node.args) and _may_move(node):
                args = [outside[arg] for arg in node.args]
                outside[node] = by_rule(node, args, loop.examples or 0) or reapply(node, args)
                # A broadcast is free where it is.
                work.update([node] if node.op is not p.broadcast else [])
        before, after = _frontier(ends, loop.consts), _frontier(ends, {*loop.consts, *work})
        stays = () if self.pays(before, after, work) else work
        inside = {}
        for node, value in outside.items():
            # A small constant is part of the code.
            small = node.op is CONSTANT and node.type.size <= MOST_ENTRIES
            if not (node in loop.consts or node.op is p.broadcast or small or node in stays):
                inside[node] = placeholder(node.type)
                loop.consts[inside[node]] = value
        moved = iter(rebuild(ends, known=inside))
        loop.carries = [carry._replace(output=next(moved)) for carry in loop.carries]
        loop.ys = list(moved)
        return p.pack(loop.results())


def _frontier(ends: Sequence[Node], given: Collection[Node]) -> list[Node]:
    """Return which of the `given` values are read on the way to `ends`."""
    return [x for x in toposort(ends, reads=lambda x: () if x in given else x.args) if x in given]


def _may_move(node: Node) -> bool:
    """Whether `node` may run once, even though its loop might not run at all."""
    return not isinstance(node.type, TupleType) and not lanes.may_fail([node])
