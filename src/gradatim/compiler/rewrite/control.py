"""Rewrites of loops and branches: what needn't be inside a body, and what can't raise there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gradatim import primitives as p
from gradatim.compiler.rewrite.constants import counting, size_as_number
from gradatim.compiler.rewrite.indices import Check, checks_of
from gradatim.compiler.run.tables import TapeFull
from gradatim.compiler.schedule import cost
from gradatim.control.base import Structured, has_control_flow
from gradatim.control.hoisting import Hoisting
from gradatim.control.loops import LOOPS, TAPING_LOOP
from gradatim.control.running import too_many_steps
from gradatim.control.structure import Carry, Loop
from gradatim.control.switches import SWITCH
from gradatim.ir import Array, Graph, Node, placeholder, rebuild
from gradatim.ir.bodies import body_of

_ALWAYS_HOISTED = 4096


def in_bodies(
    outputs: Sequence[Node], rewrite: Callable[[Sequence[Node]], Sequence[Node]]
) -> list[Node]:
    """Return `outputs`, with the bodies of their loops and branches rewritten."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if not isinstance(node.op, Structured):
            return None
        return node.op.mapped(node, args, lambda body: rewrite(body.outputs))

    return rebuild(outputs, replace)


class _NativeHoisting(Hoisting):
    def known(self, node: Node) -> Node | None:
        if node.op is p.iota:
            return counting(node.shape)
        return size_as_number(**node.params) if node.op is p.size else None

    def pays(
        self, before: Collection[Node], after: Collection[Node], work: Collection[Node]
    ) -> bool:
        # The layers of a narrow network are quicker to compute again than to load into tiles.
        if not any(node.op is p.contract for node in work):
            return True
        more = sum(x.type.size for x in after) - sum(x.type.size for x in before)
        return more <= _ALWAYS_HOISTED or cost.IN_ARRAY * more < cost.total(work)


def hoisted(graph: Graph) -> Graph:
    """Compute before each loop what is the same at every step."""
    return Graph(graph.inputs, tuple(_NativeHoisting()(graph.outputs)))


def with_checks_outside(outputs: Sequence[Node]) -> tuple[Sequence[Node], list[Check]]:
    """Make each loop and branch give out its first bad index, which the caller then checks.

    Native code can't raise. A `while_loop` that passes its limit is reported in the same way.
    """
    if not has_control_flow(outputs):
        return outputs, []
    checks: list[Check] = []

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op in LOOPS:
            return _checked_loop(Loop.of(node, args), checks)
        return _checked_switch(node, args, checks) if node.op is SWITCH else None

    outputs = rebuild(outputs, replace)
    # Once a tape is full, any other check may fail on values that mean nothing.
    return outputs, sorted(checks, key=lambda check: check.test is not _fills_its_tape)


def _body_checks(outputs: Sequence[Node]) -> tuple[Sequence[Node], list[Check]]:
    """Return the outputs of a body, and its checks, each with one index that fails if any does."""
    outputs, inner = with_checks_outside(outputs)
    checks = []
    for check in dict.fromkeys([*checks_of(outputs), *inner]):
        checks.append(check if check.numbers else check._replace(index=_worst(check)))
    return outputs, checks


def _worst(check: Check) -> Node:
    index, axes = p.convert(check.index, dtype=p.INDEX), tuple(range(check.index.ndim))
    low, high = p.reduce_min(index, axes=axes), p.reduce_max(index, axes=axes)
    return p.where(_passes(low, check.size), high, low)


def _reading(checks: Sequence[Check], results: Sequence[Node]) -> list[Check]:
    """Return `checks`, with `results` in place of the index and the numbers of each."""
    rest = iter(results)
    return [
        check._replace(index=next(rest), numbers=tuple(next(rest) for _ in check.numbers))
        for check in checks
    ]


def _passes(index: Node, size: int) -> Node:
    first, end = size_as_number(-size, p.INDEX), size_as_number(size, p.INDEX)
    return p.logical_and(p.less_equal(first, index), p.less(index, end))


def _checked_loop(loop: Loop, checks: list[Check]) -> Node:
    count = len(loop.carries)
    ends, inner = _body_checks([*[carry.output for carry in loop.carries], *loop.ys])
    loop.carries = [c._replace(output=end) for c, end in zip(loop.carries, ends, strict=False)]
    loop.ys = list(ends[count:])
    levels = replace(
        loop, ys=[*loop.ys, *[x for c in inner for x in (c.index, *c.numbers)]]
    ).levels()
    first = min((levels[carry.input] for carry in loop.carries), default=0)
    for check in inner:
        # It joins the first sweep that can compute it.
        level = max(first, *[levels.get(x, 0) for x in (check.index, *check.numbers)])
        reverse = level % 2 == 1
        earlier = [placeholder(x.type) for x in (check.index, *check.numbers)]
        passed = _passes(_worst(check._replace(index=earlier[0])), check.size)
        kept = [
            Carry(x, p.full(x.type, 0), p.where(p.broadcast(passed, shape=x.shape), y, x), reverse)
            for x, y in zip(earlier, (check.index, *check.numbers), strict=True)
        ]
        loop.carries += kept
        if loop.conditional and not level:
            # With a wrong entry in place of the missing one, it might never end.
            flag, worst = loop.carries[0], _worst(check._replace(index=kept[0].output))
            goes_on = p.logical_and(flag.output, _passes(worst, check.size))
            loop.carries[0] = flag._replace(output=goes_on)
    results = loop.results()
    checks += _reading(inner, results[count:])
    if loop.conditional and loop.length is not None:
        test = _fills_its_tape if loop.primitive is TAPING_LOOP else _Limit(loop.length)
        checks.append(Check(p.convert(results[0], dtype=p.INDEX), 1, test))
    return p.pack([*results[:count], *results[len(loop.carries) :]])


def _fills_its_tape(still_true: Array, size: int) -> None:
    if still_true.any():
        raise TapeFull


class _Limit:
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def __call__(self, still_true: Array, size: int) -> None:
        if still_true.any():
            raise too_many_steps(self._steps)


def _checked_switch(node: Node, args: list[Node], checks: list[Check]) -> Node:
    branches: Sequence[Graph] = node.params["branches"]
    found = [_body_checks(branch.outputs) for branch in branches]
    inner = [
        (at, x) for at, (_, own) in enumerate(found) for c in own for x in (c.index, *c.numbers)
    ]
    bodies = tuple(
        body_of(
            branch.inputs, [*ys, *[x if at == number else p.full(x.type, 0) for at, x in inner]]
        )
        for number, (branch, (ys, _)) in enumerate(zip(branches, found, strict=True))
    )
    results, count = p.results(SWITCH(*args, branches=bodies)), len(branches[0].outputs)
    checks += _reading([check for _, own in found for check in own], results[count:])
    return p.pack(results[:count])
