"""Write a long loop and its reverse sweep as nested scans, with a checkpoint for each segment.

    loop(F forward, B in reverse; n steps)

becomes, for segments of about √n steps,

    checkpoints = loop(loop(F; one segment))
    loop(loop(F forward, B in reverse; one segment from its checkpoint) in reverse)

The inner loop's states are few enough to stack, so every loop that is left has one direction.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradatim import primitives as p
from gradatim.control.loops import LOOP
from gradatim.control.passes import has_several_sweeps, optimise
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Graph, Node, array_type, placeholder, rebuild, toposort
from gradatim.ir.sizes import derived


def with_checkpoints(graph: Graph) -> Graph:
    """Rewrite the scans that `optimise` has left whole, as their states are past its budget."""
    if not any(map(_suits, toposort(graph.outputs))):
        return graph

    def nested(node: Node, args: list[Node]) -> Node | None:
        return _nested(Loop.of(node, args)) if _suits(node) else None

    return optimise(Graph(graph.inputs, tuple(rebuild(graph.outputs, nested))))


def _suits(node: Node) -> bool:
    if not has_several_sweeps(node) or node.params["conditional"] or node.params["length"] < 4:
        return False
    return [sweep.reverse for sweep in Loop.of(node).sweeps()] == [False, True]


def _stretch(loop: Loop, length: int, states: Mapping[Node, Node], xs: Mapping[Node, Node]) -> Loop:
    """Return `length` steps of `loop`, with just the carries that have one of these `states`."""
    carries = [c._replace(init=states[c.input]) for c in loop.carries if c.input in states]
    return replace(loop, length=length, carries=carries, xs=dict(xs))


def _steps(stack: Node, start: int, count: int) -> Node:
    return p.slice_(stack, window=p.band(stack.shape, 0, start, count))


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
        slices[x]: p.reshape(_steps(stack, 0, head), shape=(segments, *slices[x].shape))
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
        tail = {x: _steps(stack, head, rest) for x, stack in loop.xs.items()}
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
