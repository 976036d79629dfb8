"""Reverse a `while_loop` that lies inside another loop, on stacks of a fixed capacity.

    while(F forward, B in reverse)

becomes

    n, states = while(F), for at most as many steps as the stacks hold
    while(i < n: B on states[n - 1 - i])

A loop that fills its stacks raises `TapeFull`, and the program then runs again with checkpoints.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.compiler.lowerings import runs_in_registers, tape_capacity
from gradatim.control.base import Structured
from gradatim.control.loops import LOOP, MAPPED_LOOP, TAPING_LOOP
from gradatim.control.passes import has_several_sweeps, reverses
from gradatim.control.structure import Carry, Loop, Sweep
from gradatim.ir import BOOL, Graph, Node, array_type, placeholder, rebuild, toposort

_COUNT = array_type((), p.INDEX)


def with_tapes(graph: Graph) -> Graph:
    """Leave several sweeps only to loops in registers. No node may have an obstacle."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if not reverses([node]):
            return None
        assert isinstance(node.op, Structured)
        if node.op is MAPPED_LOOP or (node.op is LOOP and runs_in_registers(node)):
            return None
        call = node.op.mapped(node, args, lambda body: with_tapes(body).outputs)
        return _taped(Loop.of(call), tape_capacity(node)) if has_several_sweeps(call) else call

    if not reverses(toposort(graph.outputs)):
        return graph
    return Graph(graph.inputs, tuple(rebuild(graph.outputs, replace)))


def _taped(loop: Loop, capacity: int) -> Node:
    plain = loop.sweeps()
    sweeps = list(map(loop.looking_back, plain))
    read = set(loop.states_read(sweeps))
    step, steps = placeholder(_COUNT), placeholder(_COUNT)
    counter = Carry(step, p.full(_COUNT, 0), p.add(step, p.full(_COUNT, 1)), False)
    consts, finals = dict(loop.consts), dict[Node, Node]()
    room = min(capacity, loop.length or capacity)
    #: For each state on a stack, the input that stands for the stack, and its sweep's direction.
    stacks: dict[Node, tuple[Node, bool]] = {}
    for before, sweep in zip(plain, sweeps, strict=True):
        own = [carry.input for carry in before.carries]
        kept = [x for x in own if x in read]
        carries = [*_reading(sweep, stacks, finals, step, p.sub(steps, counter.output)), counter]
        if steps in consts:
            start, more = p.less(counter.init, consts[steps]), p.less(counter.output, steps)
            carries.insert(0, Carry(placeholder(array_type((), BOOL)), start, more, False))
        primitive, most = (TAPING_LOOP, room) if kept else (LOOP, None)
        ends, made = Loop(primitive, most, True, dict(consts), carries).build([*own, step], kept)
        finals |= ends
        consts.setdefault(steps, ends[step])
        for x in kept:
            stacks[x] = placeholder(made[x].type), sweep.reverse
            consts[stacks[x][0]] = made[x]
    return p.pack([finals[carry.input] for carry in loop.carries])


def _reading(
    sweep: Sweep, stacks: dict[Node, tuple[Node, bool]], finals: dict[Node, Node], *indices: Node
) -> Sequence[Carry]:
    """Return the carries of `sweep`, which look up earlier states: from the front, or the back."""
    known = {}
    for x, (stack, reverse) in stacks.items():
        index = p.reshape(indices[reverse != sweep.reverse], shape=(1,) * stack.ndim)
        known[x] = p.reshape(p.gather(stack, index, axis=0), shape=x.shape)
    outputs = rebuild([carry.output for carry in sweep.carries], known=known)
    return [
        Carry(x, finals[sweep.resumes[x]] if x in sweep.resumes else init, output, False)
        for (x, init, _, _), output in zip(sweep.carries, outputs, strict=True)
    ]
