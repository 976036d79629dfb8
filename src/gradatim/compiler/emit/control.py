"""Emit loops and branches. Each is one kernel call, which runs the whole of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradatim.compiler.codegen.calls import Block, Call, KernelStep
from gradatim.compiler.codegen.kernels.control import (
    ENDLESS,
    Computed,
    Invoke,
    Repeat,
    Updated,
    frame_words,
)
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, lanes_for
from gradatim.compiler.codegen.kernels.registers import RegisterLoop, needs_tape
from gradatim.compiler.codegen.kernels.stacks import TAPE_BYTES
from gradatim.compiler.codegen.layout import ARENA, Buffer, Place, dense_strides
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.tree import Branch, Iterate, Schedule, computed_by
from gradatim.control.update import UPDATE
from gradatim.ir import Node, Shape
from gradatim.ir.bodies import with_nested
from gradatim.ir.graph import result_types

#: Emits a schedule's statements, and the copies of its outputs.
Emitter = Callable[[Schedule, Arrays], None]

_WORD = np.dtype(np.int64)
_USUAL_STEPS = 32


def emit_loop(loop: Iterate, arrays: Arrays, emit: Emitter) -> None:
    if loop.body is None:
        _in_registers(loop, arrays)
        return
    node, params = loop.node, loop.node.params
    first, count, length = params["consts"], len(params["reverse"]), params["length"]
    operands = [_dense(x, 0, node, arrays) for x in node.args[: first + count]]
    fixed, starts = operands[:first], operands[first:]
    read = [_dense(x, 1, node, arrays) for x in node.args[first + count :]]
    results = _results(loop, arrays)
    body, graph = params["body"], loop.body.graph
    args: list[int | Place] = []
    for start, result, x in zip(starts, results, body.outputs, strict=False):
        args += [start, result, x.type.nbytes]
    slices = (*body.inputs[first + count :], *body.outputs[count:])
    for stack, x in zip((*read, *results[count:]), slices, strict=True):
        stride = stack.strides[0]
        last = stack.with_strides((), (length - 1) * stride)
        args += [last, -stride] if any(params["reverse"]) else [stack, stride]
        args.append(x.type.nbytes)
    nodes = [*body.inputs, *computed_by(body)]
    outputs = tuple(nodes.index(y.args[0] if y.op is UPDATE else y) for y in body.outputs)
    computed = [_computed(i, outputs, first, count) for i in range(len(body.inputs), len(nodes))]
    for x, (buffers, _, _) in zip(graph.outputs, computed, strict=True):
        args += [arrays.temporary(x.shape, x.dtype) for _ in range(buffers)]
    updated = []
    for index, y in enumerate(body.outputs):
        if y.op is UPDATE:
            updated.append(Updated(index, *map(nodes.index, y.args[1:])))
            before, keys, after = y.args[1].shape
            args += [before, keys, y.type.size // (before * after), after * y.dtype.itemsize]
    block, constants = _block(loop.body, first, arrays, emit)
    sizes = first, len(constants), count, len(read)
    kernel = Repeat(*sizes, tuple(computed), outputs, tuple(updated), params["conditional"])
    call = Call(kernel, [*block, _length(node), loop.work, *fixed, *constants, *args])
    arrays.add(KernelStep(1, 1, 1, [call]), [node])


def _computed(array: int, outputs: Sequence[int], first: int, carries: int) -> Computed:
    """Follow one of a block's arrays from carry to carry, for as many steps as some hold it."""
    holders, delay, home = {array}, 0, None
    while holders:
        stacks = [index for index, source in enumerate(outputs[carries:]) if source in holders]
        if stacks and not home:
            home = stacks[0], delay
        holders = {first + index for index in range(carries) if outputs[index] in holders}
        delay += 1
    return Computed(delay if home[1] else 0, *home) if home else Computed(delay, None, 0)


def _length(loop: Node) -> int:
    return ENDLESS if loop.params["length"] is None else loop.params["length"]


def _in_registers(loop: Iterate, arrays: Arrays) -> None:
    node, params = loop.node, loop.node.params
    body, examples, count = params["body"], params.get("examples"), len(params["reverse"])
    pairs = zip(node.args, body.inputs, strict=True)
    places = [_dense(arg, arg.ndim - x.ndim, node, arrays) for arg, x in pairs]
    places += _results(loop, arrays)
    stacks = {*range(params["consts"] + count, len(node.args))}
    stacks |= {*range(len(node.args) + count, len(places))}
    tape = Place(Buffer(TAPE_BYTES if needs_tape(node) else 0), _WORD, 0, ())
    args: list[int | Place] = [_length(node), tape]
    mapped = []
    for index, (place, x) in enumerate(zip(places, (*body.inputs, *body.outputs), strict=True)):
        outer = list(place.strides[: len(place.strides) - x.ndim])
        stride = outer.pop() if index in stacks else 0
        apart = outer.pop() if outer else 0
        args += [place, apart, stride]
        mapped.append(examples is not None and (index >= len(node.args) or apart != 0))
    lanes, step = 1, KernelStep(1, 1, 1)
    if examples is not None:
        floats = [x.dtype for x in with_nested(body.nodes) if x.dtype.kind == "f"]
        lanes = lanes_for(floats or [_WORD], arrays.target.vector_bytes)
        steps = _USUAL_STEPS if params["conditional"] else params["length"]
        work = examples * steps * loop.work // lanes
        step = KernelStep(examples, lanes, cost.tile_chunks(work, examples, lanes, 0, 0))
    consts, reverse, conditional = params["consts"], params["reverse"], params["conditional"]
    kernel = RegisterLoop(body, consts, reverse, conditional, lanes, tuple(mapped))
    step.body.append(Call(kernel, args))
    arrays.add(step, [node])


def emit_branch(branch: Branch, arrays: Arrays, emit: Emitter) -> None:
    node, calls = branch.node, []
    operands = [_dense(arg, 0, node, arrays) for arg in node.args]
    results = _results(branch, arrays)
    for number, body in enumerate(branch.bodies):
        block, constants = _block(body, 0, arrays, emit)
        places = [*operands, *results, *constants]
        calls.append(Call(Invoke(len(places)), [*block, operands[0], number, *places]))
    arrays.add(KernelStep(1, 1, 1, calls), [node])


def _results(statement: Iterate | Branch, arrays: Arrays) -> list[Place]:
    return [
        arrays.create(node) if node else arrays.temporary(type.shape, type.dtype)
        for node, type in zip(statement.results, result_types(statement.node), strict=True)
    ]


def _block(
    body: Schedule, invariants: int, arrays: Arrays, emit: Emitter
) -> tuple[Sequence[Place | Block], list[Place]]:
    """Return the arguments that stand for a block, and the places of its constants."""
    inner = Arrays(body.graph, arrays.target, invariants)
    emit(body, inner)
    block = Block(inner.prologue, inner.steps, Buffer(0, ARENA))
    count = 1 + len(body.graph.inputs) + len(body.graph.outputs) + len(inner.constants)
    frame, arena = arrays.room(frame_words(count), _WORD), Place(block.arena, _WORD, 0, ())
    return [frame, arena, block], list(map(arrays.place, inner.constants))


def _is_dense(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    axes = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return all(size == 1 or own == dense for size, own, dense in axes)


def _dense(operand: Node, lead: int, reader: Node, arrays: Arrays) -> Place:
    """Return a place for `operand` that is dense past its `lead` first axes, which may repeat."""
    place, shape = arrays.place(operand), operand.shape
    if _is_dense(shape[lead:], place.strides[lead:], place.dtype.itemsize):
        return place
    shape = tuple(
        1 if axis < lead and not place.strides[axis] else n for axis, n in enumerate(shape)
    )
    copy = arrays.temporary(shape, place.dtype)
    arrays.loop(IDENTITY, shape, [place], [copy], [reader])
    return copy
