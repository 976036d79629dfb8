"""Prepare loops and branches to run, once no more derivatives will be taken.

The gradient of a scan, with its value, goes from

    y = loop(F; x)                 g = loop(F forward, B in reverse; x, seed(y))

to the following, if the states fit in the budget:

    y, states = loop(F; x)         g = loop(B in reverse; seed(y), states)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from gradatim import primitives as p
from gradatim.autodiff.custom import without_markers
from gradatim.control.base import Structured, has_control_flow
from gradatim.control.fusion import fused
from gradatim.control.loops import LOOP, LOOPS, MAPPED_LOOP
from gradatim.control.structure import Loop
from gradatim.ir import Graph, Node, rebuild, toposort
from gradatim.ir.bodies import bodies_in, with_nested
from gradatim.ir.graph import PICK
from gradatim.ir.origins import on_behalf_of
from gradatim.ir.sizes import unguarded

#: The stacked states that one call of `optimise` may give the loops of one graph.
BUDGET_BYTES = 128 * 2**20


def optimise(
    graph: Graph, in_registers: Callable[[Node], bool] = lambda loop: False, share: float = 1
) -> Graph:
    """Return `graph` as a backend takes it.

    A loop that the backend runs `in_registers` may stay mapped, and keeps its inner loops whole.
    Stacks of states may take this `share` of the budget.
    """

    def optimised(outputs: Sequence[Node], splits: bool) -> Sequence[Node]:
        if not has_control_flow(outputs):
            return outputs
        outputs = _pruned(without_markers(outputs))
        outputs = fused(_pruned(_split(outputs, int(share * BUDGET_BYTES))) if splits else outputs)

        def inside(node: Node, args: list[Node]) -> Node | None:
            # Fusing the inner loops of two sweeps could make the sweeps depend on one another.
            if not isinstance(node.op, Structured) or has_several_sweeps(node):
                return None
            inner = splits and not (node.op in LOOPS and in_registers(node))
            return node.op.mapped(node, args, lambda body: optimised(body.outputs, inner))

        return rebuild(outputs, inside)

    if not _has_mapped_loop(toposort(graph.outputs)):
        return Graph(graph.inputs, tuple(optimised(graph.outputs, True)))
    outputs = _unmapped(_pruned(without_markers(graph.outputs)), in_registers)
    return Graph(graph.inputs, tuple(optimised(outputs, True)))


def _has_mapped_loop(nodes: Sequence[Node]) -> bool:
    return any(node.op is MAPPED_LOOP for node in with_nested(nodes))


def _unmapped(outputs: Sequence[Node], stays: Callable[[Node], bool]) -> list[Node]:
    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is MAPPED_LOOP and not stays(node):
            # Batching its body may map the loops in that.
            parts = MAPPED_LOOP.in_lockstep(node, args).args
            return p.pack(rebuild(parts, replace, {arg: arg for arg in args}))
        if (
            node.op is not MAPPED_LOOP
            and isinstance(node.op, Structured)
            and _has_mapped_loop([node])
        ):
            return node.op.mapped(node, args, lambda body: _unmapped(body.outputs, stays))
        return None

    return rebuild(outputs, replace)


def has_several_sweeps(node: Node) -> bool:
    return node.op in LOOPS and len(set(node.params["reverse"])) > 1


def reverses(nodes: Iterable[Node]) -> bool:
    """Whether a loop among `nodes`, or in their bodies, has several sweeps."""
    return any(map(has_several_sweeps, with_nested(nodes)))


def _pruned(outputs: Sequence[Node]) -> list[Node]:
    """Drop the results that nothing reads, and the carries and operands that only they need."""
    outputs = _without_dead_results(outputs)

    def inside(node: Node, args: list[Node]) -> Node | None:
        nests = any(has_control_flow(body.outputs) for body in bodies_in(node.params))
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


def _split(outputs: Sequence[Node], budget: int) -> list[Node]:
    """Give each sweep a loop of its own, which stacks the states that the later ones read."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        nonlocal budget
        if node.op is not LOOP or not has_several_sweeps(node) or node.params["conditional"]:
            return None
        loop = Loop.of(node, args)
        plain = loop.sweeps()
        lean = list(map(loop.with_lookups_stored, plain))
        sweeps = [loop.looking_back(sweep) for sweep, _ in lean]
        stored = {x: x for x in loop.states_read(sweeps)}
        stored |= {x: lookup for _, lookups in lean for x, lookup in lookups.items()}
        size = node.params["length"] * sum(x.type.nbytes for x in stored)
        if unguarded(size) or size > budget:
            return None
        budget -= size
        xs, finals, stacks = dict(loop.xs), dict[Node, Node](), dict[Node, Node]()
        levels = loop.levels()
        for before, sweep in zip(plain, sweeps, strict=True):
            own = [carry.input for carry in before.carries]
            kept = {x: y for x, y in stored.items() if levels[y] == levels[own[0]]}
            starts = {x: finals[earlier] for x, earlier in sweep.resumes.items()}
            carries = [c._replace(init=starts.get(c.input, c.init)) for c in sweep.carries]
            part = Loop(LOOP, loop.length, False, loop.consts, carries, dict(xs))
            ends, made = part.build(own, [*sweep.ys, *kept.values()])
            finals |= ends
            stacks |= {y: made[new] for y, new in zip(before.ys, sweep.ys, strict=True)}
            xs |= {x: made[y] for x, y in kept.items()}
        return p.pack([*[finals[c.input] for c in loop.carries], *[stacks[y] for y in loop.ys]])

    return rebuild(outputs, replace)
