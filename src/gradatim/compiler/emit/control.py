"""Emit loops and branches. Each is one kernel call, which runs the whole of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradatim.compiler.codegen.calls import Block, Call, Step
from gradatim.compiler.codegen.kernels.control import ENDLESS, Invoke, Repeat, frame_words
from gradatim.compiler.codegen.kernels.expressions import IDENTITY
from gradatim.compiler.codegen.kernels.unrolled import UnrolledLoop
from gradatim.compiler.codegen.layout import ARENA, Buffer, Place, dense_strides
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.schedule.tree import Branch, Iterate, Schedule
from gradatim.ir import Node, Shape
from gradatim.ir.graph import result_types

#: Emits a schedule's statements, and the copies of its outputs.
Emitter = Callable[[Schedule, Arrays], None]

_WORD = np.dtype(np.int64)


def emit_loop(loop: Iterate, arrays: Arrays, emit: Emitter) -> None:
    node, params = loop.node, loop.node.params
    first, count, length = params["consts"], len(params["reverse"]), params["length"]
    operands = [_dense(arrays.place(x), x.shape, node, arrays) for x in node.args[: first + count]]
    fixed, starts = operands[:first], operands[first:]
    read = [_dense_slices(x, node, arrays) for x in node.args[first + count :]]
    results = _results(loop, arrays)
    stacks: list[int | Place] = []
    for stack in (*read, *results[count:]):
        stride = stack.strides[0]
        last = stack.with_strides((), (length - 1) * stride)
        stacks += [last, -stride] if any(params["reverse"]) else [stack, stride]
    steps = ENDLESS if length is None else length

    carries: list[int | Place] = []
    if loop.body is None:
        for ends in zip(starts, results, strict=False):
            carries += ends
        kernel = UnrolledLoop(params["body"], first, count, params["conditional"])
        call = Call(kernel, [steps, *fixed, *carries, *stacks])
    else:
        for start, result, type in zip(starts, results, result_types(node), strict=False):
            spare = arrays.temporary(type.shape, type.dtype)
            carries += [start, spare, result, type.size * type.dtype.itemsize]
        block, constants = _block(loop.body, first, arrays, emit)
        sizes = first, len(constants), count, len(read), len(results) - count
        args = [*block, steps, loop.work, *fixed, *constants, *carries, *stacks]
        call = Call(Repeat(*sizes, params["conditional"]), args)
    arrays.add(Step(1, 1, 1, [call]), [node])


def emit_branch(branch: Branch, arrays: Arrays, emit: Emitter) -> None:
    node, calls = branch.node, []
    operands = [_dense(arrays.place(arg), arg.shape, node, arrays) for arg in node.args]
    results = _results(branch, arrays)
    for number, body in enumerate(branch.bodies):
        block, constants = _block(body, 0, arrays, emit)
        places = [*operands, *results, *constants]
        calls.append(Call(Invoke(len(places)), [*block, operands[0], number, *places]))
    arrays.add(Step(1, 1, 1, calls), [node])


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


def _dense(place: Place, shape: Shape, reader: Node, arrays: Arrays) -> Place:
    if _is_dense(shape, place.strides, place.dtype.itemsize):
        return place
    copy = arrays.temporary(shape, place.dtype)
    arrays.loop(IDENTITY, shape, [place], [copy], [reader])
    return copy


def _dense_slices(stack: Node, reader: Node, arrays: Arrays) -> Place:
    """Return a place for `stack` in which each slice is dense. They may all be the same one."""
    place = arrays.place(stack)
    if _is_dense(stack.shape[1:], place.strides[1:], place.dtype.itemsize):
        return place
    return _dense(place, stack.shape if place.strides[0] else (1, *stack.shape[1:]), reader, arrays)
