"""Prepare loops and branches to run, once no more derivatives will be taken.

The gradient of a scan, with its value, goes from

    y = loop(F; x)                 g = loop(F forward, B in reverse; x, seed(y))

to the following, if the states fit in the budget:

    y, states = loop(F; x)         g = loop(B in reverse; seed(y), states)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.autodiff.custom import without_markers
from gradatim.control.base import Structured
from gradatim.control.fusion import fused
from gradatim.control.loops import LOOP
from gradatim.control.structure import Loop
from gradatim.ir import Graph, Node, rebuild, toposort
from gradatim.ir.bodies import bodies_in
from gradatim.ir.graph import PICK
from gradatim.ir.origins import on_behalf_of
from gradatim.ir.sizes import unguarded

#: The stacked states that the loops of one graph may keep between them.
BUDGET_BYTES = 128 * 2**20


def optimise(graph: Graph) -> Graph:
    """Return `graph` as a backend takes it."""
    if not _has_control_flow(toposort(graph.outputs)):
        return graph
    outputs = _pruned(without_markers(graph.outputs))
    outputs = fused(_pruned(_split(outputs)))

    def inside(node: Node, args: list[Node]) -> Node | None:
        # Fusing the inner loops of two sweeps could make the sweeps depend on one another.
        if not isinstance(node.op, Structured) or has_several_sweeps(node):
            return None
        return node.op.mapped(node, args, lambda body: optimise(body).outputs)

    return Graph(graph.inputs, tuple(rebuild(outputs, inside)))


def has_several_sweeps(node: Node) -> bool:
    return node.op is LOOP and len(set(node.params["reverse"])) > 1


def _has_control_flow(nodes: Sequence[Node]) -> bool:
    return any(isinstance(node.op, Structured) for node in nodes)


def _pruned(outputs: Sequence[Node]) -> list[Node]:
    """Drop the results that nothing reads, and the carries and operands that only they need."""
    outputs = _without_dead_results(outputs)

    def inside(node: Node, args: list[Node]) -> Node | None:
        nests = any(_has_control_flow(body.nodes) for body in bodies_in(node.params))
        if nests and isinstance(node.op, Structured):
            return node.op.mapped(node, args, lambda body: _pruned(body.outputs))
        return None

    trimmed = rebuild(outputs, inside)
    return trimmed if trimmed == outputs else _without_dead_results(trimmed)


def _without_dead_results(outputs: Sequence[Node]) -> list[Node]:
    nodes, live = toposort(outputs), set(outputs)
    used: dict[Node, list[int]] = defaultdict(list)
    for node in filter(live.__contains__, reversed(nodes)):
        readers = [node]
        if node.op is PICK:
            used[node.args[0]].append(node.params["index"])
        elif isinstance(node.op, Structured):
            used[node].sort()
            kept = on_behalf_of(node, node.op.keeping, node, node.args, used[node])
            readers = toposort([kept], set(node.args))
        live.update(arg for reader in readers for arg in reader.args)

    def replace(node: Node, args: list[Node]) -> Node | None:
        return node.op.keeping(node, args, used[node]) if isinstance(node.op, Structured) else None

    return rebuild(outputs, replace, {node: node for node in nodes if node not in live})


def _split(outputs: Sequence[Node]) -> list[Node]:
    """Give each sweep a loop of its own, which stacks the states that the later ones read."""
    budget = BUDGET_BYTES

    def replace(node: Node, args: list[Node]) -> Node | None:
        nonlocal budget
        if not has_several_sweeps(node) or node.params["conditional"]:
            return None
        loop = Loop.of(node, args)
        sweeps = loop.sweeps()
        read = {x for sweep in sweeps for x in sweep.reads}
        stored = [carry.input for carry in loop.carries if carry.input in read]
        size = node.params["length"] * sum(x.type.size * x.dtype.itemsize for x in stored)
        if unguarded(size) or size > budget:
            return None
        budget -= size
        xs, finals, stacks = dict(loop.xs), dict[Node, Node](), dict[Node, Node]()
        for sweep in sweeps:
            own = [carry.input for carry in sweep.carries]
            part = Loop(LOOP, loop.length, False, loop.consts, sweep.carries, dict(xs))
            made = part.build(own, [*sweep.ys, *[x for x in own if x in read]])
            finals |= made[0]
            stacks |= made[1]
            xs |= {x: stacks[x] for x in own if x in read}
        return p.pack([*[finals[c.input] for c in loop.carries], *[stacks[y] for y in loop.ys]])

    return rebuild(outputs, replace)
