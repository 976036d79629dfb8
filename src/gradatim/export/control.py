"""Loops and branches as ONNX's `Loop` and `If`.

A `Loop` can stack its states however many steps it takes, so a gradient needs no bound on them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim.control.loops import LOOP
from gradatim.control.structure import Loop, Sweep
from gradatim.export.writer import INDEX, Writer
from gradatim.ir import BOOL, Node, Type, array_type
from gradatim.ir.bodies import Body

#: Writes some nodes, given the names of their inputs, and returns their own names.
Write: TypeAlias = Callable[[Writer, Sequence[Node], Mapping[Node, str]], list[str]]

_FLAG, _COUNT = array_type((), BOOL), array_type((), INDEX)


def control_flow(writer: Writer, write: Write, node: Node, args: Sequence[str]) -> list[str]:
    """Return the names of the results of a loop or a switch."""
    if node.op is LOOP:
        return _loop(writer, write, node, args)
    return _switch(writer, write, node.params["branches"], 0, args)


def _switch(
    writer: Writer, write: Write, branches: Sequence[Body], first: int, args: Sequence[str]
) -> list[str]:
    """Choose among `branches`, whose numbers begin at `first`, by bisection."""
    body, half = branches[0], len(branches) // 2
    if not half:
        return write(writer, body.outputs, dict(zip(body.inputs, args, strict=True)))
    types = [y.type for y in body.outputs]
    below = writer("Less", args[0], writer.constant(first + half))
    lower = writer.subgraph([], types, lambda: _switch(writer, write, branches[:half], first, args))
    upper = writer.subgraph(
        [], types, lambda: _switch(writer, write, branches[half:], first + half, args)
    )
    return writer.several("If", [below], len(types), then_branch=lower, else_branch=upper)


def _loop(writer: Writer, write: Write, node: Node, args: Sequence[str]) -> list[str]:
    inputs, loop = node.params["body"].inputs, Loop.of(node)
    names, sweeps = dict(zip(inputs, args, strict=True)), loop.sweeps()
    read = {x for sweep in sweeps for x in sweep.reads}
    #: What has an entry for each step, and the last value of each carry.
    stacks, finals = {x: names[x] for x in loop.xs}, dict[Node, str]()
    count = "" if loop.length is None else writer.size(loop.length)
    for sweep in sweeps:
        own = [carry.input for carry in sweep.carries]
        tested = loop.conditional and sweep is sweeps[0]
        stacked = list(dict.fromkeys([*sweep.ys, *[x for x in own if x in read]]))
        steps, *results = _sweep(writer, write, sweep, stacked, names, stacks, count, tested)
        count = steps if tested else count
        finals.update(zip(own, results, strict=False))
        for y, name in zip(stacked, results[len(own) :], strict=True):
            if not loop.conditional:
                # With no steps, onnxruntime doesn't know the other axes.
                name = writer.reshape(name, (loop.length, *y.shape))
            stacks[y] = _flipped(writer, name) if sweep.reverse else name
    if loop.conditional and loop.length is not None:
        zero = _failing(writer, finals[loop.carries[0].input], loop.length)
        for x, name in finals.items():
            shape = writer("Add", writer.sizes(x.shape), zero)
            finals[x] = writer("Reshape", name, shape, allowzero=1)
    return [*[finals[carry.input] for carry in loop.carries], *[stacks[y] for y in loop.ys]]


def _sweep(
    writer: Writer,
    write: Write,
    sweep: Sweep,
    stacked: Sequence[Node],
    names: Mapping[Node, str],
    stacks: Mapping[Node, str],
    count: str,
    tested: bool,
) -> list[str]:
    """Return the number of steps, the last carries and the stacks, in the order of the sweep."""
    own, one = [carry.input for carry in sweep.carries], writer.constant(1)

    def step(number: str, running: str, _: str, *carried: str) -> list[str]:
        done = writer("Add", number, one)
        index = writer("Sub", count, done) if sweep.reverse else number
        known = {
            x: writer("Gather", stacks[x], index, axis=0) if x in stacks else names[x]
            for x in sweep.reads
        }
        known.update(zip(own, carried, strict=True))
        outputs = write(writer, [*[carry.output for carry in sweep.carries], *stacked], known)
        return [outputs[0] if tested else running, done, *outputs]

    types: list[Type] = [_FLAG, _COUNT, *[x.type for x in own]]
    body = writer.subgraph([_COUNT, *types], [*types, *[y.type for y in stacked]], step)
    running = names[own[0]] if tested else writer.constant(True, BOOL)
    args = [count, running, writer.constant(0), *[names[x] for x in own]]
    return writer.several("Loop", args, 1 + len(own) + len(stacked), body=body)


def _flipped(writer: Writer, name: str) -> str:
    bounds = (-1, np.iinfo(INDEX).min, 0, -1)
    return writer("Slice", name, *[writer.constant([bound]) for bound in bounds])


def _failing(writer: Writer, running: str, limit: Any) -> str:
    """Return a zero, from a lookup that is out of range if the loop is still `running`."""
    args = [writer.constant([0]), writer.cast(running, BOOL, INDEX)]
    return writer("Gather", *args, note=f"while_loop needs more than {limit} steps")
