"""Rewrites of loops and branches: what needn't be inside a body, and what can't raise there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.kernels.unrolled import MOST_ENTRIES
from gradatim.compiler.rewrite.constants import counting, size_as_number
from gradatim.compiler.rewrite.indices import Check, checks_of, may_raise
from gradatim.control.base import Structured
from gradatim.control.loops import LOOP
from gradatim.control.running import too_many_steps
from gradatim.control.structure import Carry, Loop
from gradatim.control.switches import SWITCH
from gradatim.ir import CONSTANT, Array, Graph, Node, array_type, placeholder, rebuild, toposort
from gradatim.ir.bodies import body_of
from gradatim.ir.graph import reapply

_SCALAR = array_type((), p.INDEX)


def in_bodies(
    outputs: Sequence[Node], rewrite: Callable[[Sequence[Node]], Sequence[Node]]
) -> list[Node]:
    """Return `outputs`, with the bodies of their loops and branches rewritten."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if not isinstance(node.op, Structured):
            return None
        return node.op.mapped(node, args, lambda body: rewrite(body.outputs))

    return rebuild(outputs, replace)


def has_control_flow(outputs: Sequence[Node]) -> bool:
    return any(isinstance(node.op, Structured) for node in toposort(outputs))


def hoist_invariants(outputs: Sequence[Node]) -> Sequence[Node]:
    """Compute before a loop what is the same at every step.

    loop(u ↦ u * exp(c); c)  →  loop(u ↦ u * e; e = exp(c))
    """
    if not has_control_flow(outputs):
        return outputs

    def replace(node: Node, args: list[Node]) -> Node | None:
        return _hoisted(Loop.of(node, args)) if node.op is LOOP else None

    return rebuild(in_bodies(outputs, hoist_invariants), replace)


def _hoisted(loop: Loop) -> Node:
    ends = [*[carry.output for carry in loop.carries], *loop.ys]
    outside, inside = dict(loop.consts), dict[Node, Node]()
    for node in toposort(ends, loop.consts):
        if node.op is CONSTANT:
            outside[node] = node
        elif node.op is p.size:
            outside[node] = size_as_number(**node.params)
        elif node.op is p.iota:
            outside[node] = counting(node.shape)
        elif node.args and all(arg in outside for arg in node.args) and _may_move(node):
            outside[node] = reapply(node, [outside[arg] for arg in node.args])
    for node, value in outside.items():
        # A broadcast is free where it is, and a small constant is part of the code.
        small = node.op is CONSTANT and node.type.size <= MOST_ENTRIES
        if node not in loop.consts and node.op is not p.broadcast and not small:
            inside[node] = placeholder(node.type)
            loop.consts[inside[node]] = value
    moved = iter(rebuild(ends, known=inside))
    loop.carries = [carry._replace(output=next(moved)) for carry in loop.carries]
    loop.ys = list(moved)
    return p.pack(loop.results())


def _may_move(node: Node) -> bool:
    """Whether `node` may run once, even though its loop might not run at all."""
    calls_back = any(map(callable, node.params.values()))
    return node.dtype.kind != "O" and not calls_back and not may_raise(node)


def with_checks_outside(outputs: Sequence[Node]) -> tuple[Sequence[Node], list[Check]]:
    """Make each loop and branch give out its first bad index, which the caller then checks.

    Native code can't raise. A `while_loop` that passes its limit is reported in the same way.
    """
    if not has_control_flow(outputs):
        return outputs, []
    checks: list[Check] = []

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is LOOP:
            return _checked_loop(Loop.of(node, args), checks)
        return _checked_switch(node, args, checks) if node.op is SWITCH else None

    return rebuild(outputs, replace), checks


def _body_checks(outputs: Sequence[Node]) -> tuple[Sequence[Node], list[Check]]:
    """Return the outputs of a body, and its checks, each with one index that fails if any does."""
    outputs, inner = with_checks_outside(outputs)
    checks = []
    for check in dict.fromkeys([*checks_of(outputs), *inner]):
        index, axes = p.convert(check.index, dtype=p.INDEX), tuple(range(check.index.ndim))
        low, high = p.reduce_min(index, axes=axes), p.reduce_max(index, axes=axes)
        checks.append(check._replace(index=p.where(_passes(low, check.size), high, low)))
    return outputs, checks


def _passes(index: Node, size: int) -> Node:
    first, end = size_as_number(-size, p.INDEX), size_as_number(size, p.INDEX)
    return p.logical_and(p.less_equal(first, index), p.less(index, end))


def _checked_loop(loop: Loop, checks: list[Check]) -> Node:
    count = len(loop.carries)
    ends, inner = _body_checks([*[carry.output for carry in loop.carries], *loop.ys])
    loop.carries = [c._replace(output=end) for c, end in zip(loop.carries, ends, strict=False)]
    loop.ys = list(ends[count:])
    reverse = any(carry.reverse for carry in loop.carries)
    for check in inner:
        earlier = placeholder(_SCALAR)
        worst = p.where(_passes(earlier, check.size), check.index, earlier)
        loop.carries.append(Carry(earlier, p.full(_SCALAR, 0), worst, reverse))
        if loop.conditional:
            # With a wrong entry in place of the missing one, it might never end.
            flag = loop.carries[0]
            goes_on = p.logical_and(flag.output, _passes(worst, check.size))
            loop.carries[0] = flag._replace(output=goes_on)
    results = loop.results()
    checks += [c._replace(index=y) for c, y in zip(inner, results[count:], strict=False)]
    if loop.conditional and loop.length is not None:
        checks.append(Check(p.convert(results[0], dtype=p.INDEX), 1, _Limit(loop.length)))
    return p.pack([*results[:count], *results[count + len(inner) :]])


class _Limit:
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def __call__(self, still_true: Array, size: int) -> None:
        if still_true:
            raise too_many_steps(self._steps)


def _checked_switch(node: Node, args: list[Node], checks: list[Check]) -> Node:
    branches: Sequence[Graph] = node.params["branches"]
    found = [_body_checks(branch.outputs) for branch in branches]
    inner = [(number, check) for number, (_, own) in enumerate(found) for check in own]
    zero = p.full(_SCALAR, 0)
    bodies = tuple(
        body_of(branch.inputs, [*ys, *[c.index if at == number else zero for at, c in inner]])
        for number, (branch, (ys, _)) in enumerate(zip(branches, found, strict=True))
    )
    results, count = p.results(SWITCH(*args, branches=bodies)), len(branches[0].outputs)
    checks += [c._replace(index=y) for (_, c), y in zip(inner, results[count:], strict=True)]
    return p.pack(results[:count])
