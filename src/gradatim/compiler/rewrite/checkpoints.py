"""Write a long loop and its reverse sweep as nested scans, with a checkpoint for each segment.

    loop(F forward, B in reverse; n steps)

becomes, for segments of about √n steps,

    checkpoints = loop(loop(F; one segment))
    loop(loop(F forward, B in reverse; one segment from its checkpoint) in reverse)

The inner loop's states are few enough to stack, so every loop that is left has one direction.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gradatim import primitives as p
from gradatim.compiler.schedule import cost
from gradatim.control.fusion import fused
from gradatim.control.loops import LOOP
from gradatim.control.passes import has_several_sweeps, optimise, reverses
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Graph, Node, Op, array_type, placeholder, rebuild, toposort
from gradatim.ir.graph import PICK
from gradatim.ir.sizes import derived

#: Stacks of up to this share of the budget stay in the cache.
_IN_CACHE = 1 / 8
# Writing a byte of a larger one and reading it back, in the units of the cost model.
_BYTE_IN_MEMORY = 8
# Of a stack of states, those with which the segments begin. The stack itself is never made.
_CHECKPOINTS = Op("checkpoints")


def with_stored_states(graph: Graph, in_registers: Callable[[Node], bool]) -> Graph:
    """Optimise `graph`, with checkpoints where they are quicker than a stack or it is too large."""
    graph = optimise(graph, in_registers, _IN_CACHE)
    if not reverses(toposort(graph.outputs)):
        return graph
    graph = optimise(_checkpointed(graph, _is_cheap), in_registers)
    nested = _checkpointed(graph, lambda loop: True)
    return graph if nested.outputs == graph.outputs else optimise(nested, in_registers)


def _checkpointed(graph: Graph, chosen: Callable[[Loop], bool]) -> Graph:
    def reverse(node: Node, args: list[Node]) -> Node | None:
        return _in_reverse(Loop.of(node, args)) if _suits(node) and chosen(Loop.of(node)) else None

    outputs = rebuild(graph.outputs, reverse)
    if outputs == list(graph.outputs):
        return graph
    # The loop that computed the function's value can take the checkpoints as well.
    outputs = fused(outputs, among=lambda loop: not any(loop.params["reverse"]))
    return Graph(graph.inputs, tuple(_taking_checkpoints(outputs)))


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


class _Segments:
    """The steps of a loop, as `count` segments of equal length and then the `rest`."""

    def __init__(self, loop: Loop) -> None:
        assert loop.length is not None
        self._loop, self._length = loop, derived(math.isqrt, loop.length)
        self.count = loop.length // self._length
        self._head = self.count * self._length
        self.rest = loop.length - self._head
        #: For each fixed operand and carry, the input that stands for it in the loop over segments.
        self._outer = {
            x: placeholder(x.type) for x in (*loop.consts, *[c.input for c in loop.carries])
        }

    def run(
        self,
        starts: Mapping[Node, Node],
        reverse: bool,
        checkpoints: Mapping[Node, Node],
        kept: Sequence[Node] = (),
    ) -> tuple[dict[Node, Node], list[Node], dict[Node, Node]]:
        """Run the carries in `starts` over the segments. The others begin each at `checkpoints`.

        Return their last values, the stacks of the ys, and the checkpoints of the inputs `kept`.
        """
        loop, outer = self._loop, self._outer
        slices = {x: placeholder(array_type((self._length, *x.shape), x.dtype)) for x in loop.xs}
        xs = {
            slices[x]: p.reshape(
                p.narrow(y, 0, 0, self._head), shape=(self.count, *slices[x].shape)
            )
            for x, y in loop.xs.items()
        }
        xs |= {outer[x]: stack for x, stack in checkpoints.items()}
        inner = replace(loop, consts={x: outer[x] for x in loop.consts})
        ends, ys = _stretch(inner, self._length, outer, slices).build(starts, loop.ys)
        fixed = {outer[x]: arg for x, arg in loop.consts.items()}
        carries = [Carry(outer[x], start, ends[x], reverse) for x, start in starts.items()]
        finals, stacks = Loop(LOOP, self.count, False, fixed, carries, xs).build(
            [outer[x] for x in starts], [*ys.values(), *[outer[x] for x in kept]]
        )
        return (
            {x: finals[outer[x]] for x in starts},
            [p.reshape(stacks[ys[y]], shape=(self._head, *y.shape)) for y in loop.ys],
            {x: stacks[outer[x]] for x in kept},
        )

    def run_rest(self, starts: Mapping[Node, Node]) -> tuple[dict[Node, Node], list[Node]]:
        """Return the last values of all the carries, and the stacks of the ys."""
        loop = self._loop
        xs = {x: p.narrow(stack, 0, self._head, self.rest) for x, stack in loop.xs.items()}
        finals, stacks = _stretch(loop, self.rest, starts, xs).build(starts, loop.ys)
        return finals, [stacks[y] for y in loop.ys]


def _stretch(loop: Loop, length: int, states: Mapping[Node, Node], xs: Mapping[Node, Node]) -> Loop:
    """Return `length` steps of `loop`, with just the carries that have one of these `states`."""
    carries = [c._replace(init=states[c.input]) for c in loop.carries if c.input in states]
    return replace(loop, length=length, carries=carries, xs=dict(xs))


def _results(loop: Loop, finals: Mapping[Node, Node], head: list[Node], rest: list[Node]) -> Node:
    stacks = [p.concat(y, *rest[i : i + 1], axis=0) for i, y in enumerate(head)]
    return p.pack([*[finals[carry.input] for carry in loop.carries], *stacks])


def _in_reverse(loop: Loop) -> Node:
    """Return the results of a loop and its reverse sweep, which reads `_CHECKPOINTS`."""
    assert loop.length is not None
    segments = _Segments(loop)
    forward = {carry.input: carry.init for carry in loop.carries if not carry.reverse}
    backward = {carry.input: carry.init for carry in loop.carries if carry.reverse}
    finals, stacks = _stretch(loop, loop.length, forward, loop.xs).build(forward, forward)
    count = segments.count + (1 if segments.rest else 0)
    taken = {
        x: Node(_CHECKPOINTS, (stacks[x],), {}, array_type((count, *x.shape), x.dtype))
        for x in forward
    }
    last_ys: list[Node] = []
    if segments.rest:
        # The steps that fill no segment come last, so the reverse sweep begins with them.
        last = {x: p.reshape(p.narrow(taken[x], 0, count - 1, 1), shape=x.shape) for x in forward}
        ends, last_ys = segments.run_rest(last | backward)
        backward = {x: ends[x] for x in backward}
    checkpoints = {x: p.narrow(taken[x], 0, 0, segments.count) for x in forward}
    ends, ys, _ = segments.run(backward, True, checkpoints)
    return _results(loop, finals | ends, ys, last_ys)


def _taking_checkpoints(outputs: Sequence[Node]) -> list[Node]:
    """Run in segments each scan whose states `_CHECKPOINTS` reads."""
    wanted: dict[Node, list[Node]] = defaultdict(list)
    for node in toposort(outputs):
        if node.op is _CHECKPOINTS:
            wanted[node.args[0].args[0]].append(node)
    taken: dict[Node, Node] = {}

    def in_segments(node: Node, args: list[Node]) -> Node | None:
        if node not in wanted:
            return taken.get(node)
        loop = Loop.of(node, args)
        segments, starts = _Segments(loop), {carry.input: carry.init for carry in loop.carries}
        states = {n: loop.ys[n.args[0].params["index"] - len(starts)] for n in wanted[node]}
        finals, ys, stacks = segments.run(starts, False, {}, list(states.values()))
        for reader, x in states.items():
            last = p.reshape((loop.consts | finals)[x], shape=(1, *x.shape))
            taken[reader] = p.concat(stacks[x], last, axis=0) if segments.rest else stacks[x]
        finals, last_ys = segments.run_rest(finals) if segments.rest else (finals, [])
        return _results(loop, finals, ys, last_ys)

    return rebuild(outputs, in_segments)
