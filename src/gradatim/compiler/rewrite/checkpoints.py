"""Write a long loop and its reverse sweep as nested scans, with a checkpoint for each segment.

    loop(F forward, B in reverse; n steps)

becomes, for segments of about √n steps,

    checkpoints = loop(loop(F; one segment))
    loop(loop(F forward, B in reverse; one segment from its checkpoint) in reverse)

The inner loop's states are few enough to stack, so every loop that is left has one direction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gradatim import primitives as p
from gradatim.compiler.schedule import cost
from gradatim.control.loops import LOOP
from gradatim.control.passes import has_several_sweeps, optimise, reverses
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Graph, Node, array_type, placeholder, rebuild, toposort
from gradatim.ir.graph import PICK
from gradatim.ir.sizes import derived

#: Stacks of up to this share of the budget stay in the cache.
_IN_CACHE = 1 / 8
# Writing a byte of a larger one and reading it back, in the units of the cost model.
_BYTE_IN_MEMORY = 8


def with_stored_states(graph: Graph, in_registers: Callable[[Node], bool]) -> Graph:
    """Optimise `graph`, with checkpoints where they are quicker than a stack or it is too large."""
    graph = optimise(graph, in_registers, _IN_CACHE)
    if not reverses(toposort(graph.outputs)):
        return graph
    graph = optimise(_checkpointed(graph, _is_cheap), in_registers)
    nested = _checkpointed(graph, lambda loop: True)
    return graph if nested.outputs == graph.outputs else optimise(nested, in_registers)


def _checkpointed(graph: Graph, chosen: Callable[[Loop], bool]) -> Graph:
    def nested(node: Node, args: list[Node]) -> Node | None:
        return _nested(Loop.of(node, args)) if _suits(node) and chosen(Loop.of(node)) else None

    return Graph(graph.inputs, tuple(rebuild(graph.outputs, nested)))


def _suits(node: Node) -> bool:
    if node.op is not LOOP or not has_several_sweeps(node):
        return False
    if node.params["conditional"] or node.params["length"] < 4:
        return False
    return [sweep.reverse for sweep in Loop.of(node).sweeps()] == [False, True]


def _is_cheap(loop: Loop) -> bool:
    """Whether a step takes less time than storing its states does."""
    forward, backward = loop.sweeps()
    nodes = toposort(carry.output for carry in forward.carries)
    if any(isinstance(node.op, p.HigherOrder) for node in nodes):
        return False
    work = cost.total(node for node in nodes if node.args and node.op is not PICK)
    states = loop.states_read([loop.looking_back(backward)])
    return work < _BYTE_IN_MEMORY * sum(x.type.nbytes for x in states)


def _stretch(loop: Loop, length: int, states: Mapping[Node, Node], xs: Mapping[Node, Node]) -> Loop:
    """Return `length` steps of `loop`, with just the carries that have one of these `states`."""
    carries = [c._replace(init=states[c.input]) for c in loop.carries if c.input in states]
    return replace(loop, length=length, carries=carries, xs=dict(xs))


def _like(nodes: Sequence[Node]) -> dict[Node, Node]:
    return {node: placeholder(node.type) for node in nodes}


def _nested(loop: Loop) -> Node:
    assert loop.length is not None
    length = derived(math.isqrt, loop.length)
    segments = loop.length // length
    head, count = segments * length, len(loop.carries)
    starts = {carry.input: carry.init for carry in loop.carries}
    forward = [carry.input for carry in loop.carries if not carry.reverse]
    backward = [carry.input for carry in loop.carries if carry.reverse]

    # What one segment is given, as inputs of the outer loops' bodies.
    consts, states = _like(list(loop.consts)), _like(list(starts))
    slices = {x: placeholder(array_type((length, *x.shape), x.dtype)) for x in loop.xs}
    inner = replace(loop, consts=consts)
    fixed = {consts[x]: arg for x, arg in loop.consts.items()}
    xs = {
        slices[x]: p.reshape(p.narrow(stack, 0, 0, head), shape=(segments, *slices[x].shape))
        for x, stack in loop.xs.items()
    }

    ends, _ = _stretch(inner, length, {x: states[x] for x in forward}, slices).build(forward)
    carries = [Carry(states[x], starts[x], ends[x], False) for x in forward]
    entering = [states[x] for x in forward]
    reached, checkpoints = Loop(LOOP, segments, False, fixed, carries, xs).build(entering, entering)

    # The steps that fill no segment come last, so the reverse sweep begins with them.
    starts |= {x: reached[states[x]] for x in forward}
    last_ys = []
    if rest := loop.length - head:
        tail = {x: p.narrow(stack, 0, head, rest) for x, stack in loop.xs.items()}
        results = _stretch(loop, rest, starts, tail).results()
        starts, last_ys = dict(zip(starts, results, strict=False)), results[count:]

    ends, ys = _stretch(inner, length, states, slices).build(backward, loop.ys)
    carries = [Carry(states[x], starts[x], ends[x], True) for x in backward]
    outer = Loop(LOOP, segments, False, fixed, carries, xs | checkpoints)
    finals, stacks = outer.build([states[x] for x in backward], ys.values())
    starts |= {x: finals[states[x]] for x in backward}
    joined = [
        p.concat(p.reshape(stacks[ys[y]], shape=(head, *y.shape)), *last_ys[i : i + 1], axis=0)
        for i, y in enumerate(loop.ys)
    ]
    return p.pack([*starts.values(), *joined])
