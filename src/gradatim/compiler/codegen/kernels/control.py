"""Kernels that run a block of steps: again and again, or only if a branch is taken.

A block is a program of its own, with a table of arrays in a *frame*. Moving to the next slice of a
stack, or exchanging the two buffers of a carry, only changes an address there.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gradatim.compiler.codegen.builder import Builder, Value
from gradatim.compiler.codegen.kernels.gathering import in_range

#: The words of a plan, which runtime.ll takes: the steps, their number, and how to run them.
PLAN_WORDS = 7
#: A loop with no limit has this length.
ENDLESS = 2**62
# In the units of the cost model: some tens of milliseconds.
_WORK_BETWEEN_POLLS = 2**29


class Control(enum.IntEnum):
    """The words of a call's control block, which starts with its plan."""

    #: The scratch of the thread that made the call.
    SCRATCH = 2
    #: The runtime's function that runs a plan.
    RUN = PLAN_WORDS
    #: Not zero once all loops must end: a signal's handler has raised, or a tape is full.
    STOPPED = RUN + 1
    #: The type, value and traceback of what the handler raised.
    EXCEPTION = RUN + 2
    #: Functions of Python's C API.
    PyGILState_Ensure = RUN + 5
    PyErr_CheckSignals = RUN + 6
    PyErr_Fetch = RUN + 7
    PyGILState_Release = RUN + 8
    #: The work that loops may still do before one looks for a signal. It changes at every step, so
    #: it shares no cache line with what other threads read.
    BUDGET = RUN + 16


def frame_words(arrays: int) -> int:
    """Return the size of the frame for a block with this many arrays, its arena included."""
    return PLAN_WORDS + 1 + 2 * arrays


@contextmanager
def iterations(
    f: Builder, length: Value, work: Value, carried: Sequence[Value], start: Value | None = None
) -> Iterator[Iteration]:
    """Emit a loop that Ctrl-C can stop. With `start`, it runs while a condition holds."""
    control = f.control()
    stopped, budget = control.at(8 * Control.STOPPED), control.at(8 * Control.BUDGET)
    enters = (length > 0) & f.load(stopped).compare("eq", 0)
    is_caller = f.load(control.at(8 * Control.SCRATCH), "ptr").compare("eq", f.scratch)
    with f.when(enters & start if start else enters, [f.constant(0), *carried]) as results:
        with f.loop(length, carried=results[1:]) as loop:
            iteration = Iteration(loop.index, loop.values)
            yield iteration
            with f.when(is_caller):
                left = f.load(budget) - work
                f.store(left, budget)
                with f.when(left < 0):
                    _poll(f, control)
            running = f.load(stopped).compare("eq", 0)
            loop.values = iteration.values
            loop.goes_on = running & iteration.goes_on if iteration.goes_on else running
        results[:] = [loop.index + 1, *loop.values]
    iteration.index, *iteration.values = results


@dataclass
class Iteration:
    #: After the loop, the number of steps that it took.
    index: Value
    #: The carried values. The body replaces them, and they hold the last ones after the loop.
    values: list[Value]
    goes_on: Value | None = None


def stop(f: Builder) -> None:
    """Make every loop of this call end."""
    f.store(f.constant(1), f.control().at(8 * Control.STOPPED))


def _poll(f: Builder, control: Value) -> None:
    """Run Python's signal handlers, and keep the exception that one raises for the caller."""

    def call(name: Control, result: str, *args: Value) -> Value:
        return f.call(f.load(control.at(8 * name), "ptr"), result, *args)

    f.store(f.constant(_WORK_BETWEEN_POLLS), control.at(8 * Control.BUDGET))
    state = call(Control.PyGILState_Ensure, "i32")
    # A second signal waits for Python, so that it doesn't replace the first exception.
    first = f.load(control.at(8 * Control.EXCEPTION)).compare("eq", 0)
    with f.when(first), f.when(call(Control.PyErr_CheckSignals, "i32").compare("ne", 0)):
        parts = [control.at(8 * (Control.EXCEPTION + i)) for i in range(3)]
        call(Control.PyErr_Fetch, "void", *parts)
        stop(f)
    call(Control.PyGILState_Release, "void", state)


@dataclass(frozen=True)
class Poll:
    """What the calling thread runs while it waits for workers, which may be in an endless loop."""

    def emit(self, f: Builder) -> None:
        _poll(f, f.control())


class _Frame:
    """Reads the frame, the arena and the block from the arguments, and runs the block."""

    def __init__(self, f: Builder, arrays: int) -> None:
        self._f, self._plan = f, f.pointer(in_scratch=False)
        arena = f.pointer(in_scratch=False)
        self.prologue, self.steps = ((f.word(), f.word()) for _ in range(2))
        self._table = self._plan.at(8 * (PLAN_WORDS + 1))
        self._addresses = self._table.at(8 * (1 + arrays))
        for word in range(2, PLAN_WORDS):
            f.store(f.load(f.control().at(8 * word)), self._plan.at(8 * word))
        f.store(f.load(f.arrays.at(-8), "ptr"), self._table.at(-8))
        # Kernels find an array's address inside its object, so each entry points just before one.
        for index in range(1 + arrays):
            f.store(self._addresses.at(8 * index - f.data_offset), self._table.at(8 * index))
        f.store(arena, self._addresses)

    def place(self, addresses: Sequence[Value]) -> None:
        for index, address in enumerate(addresses, 1):
            self._f.store(address, self._addresses.at(8 * index))

    def run(self, steps: tuple[Value, Value]) -> None:
        f = self._f
        for word, value in enumerate(steps):
            f.store(value, self._plan.at(8 * word))
        f.call(f.load(f.control().at(8 * Control.RUN), "ptr"), "void", self._plan, self._table)


@dataclass(frozen=True)
class Invoke:
    """Run a block if an index has one value.

    Arguments: the frame, the arena and the block; the index, and that value; each array.
    """

    arrays: int

    def emit(self, f: Builder) -> None:
        frame = _Frame(f, self.arrays)
        with f.when(f.load(f.pointer(in_scratch=False)).compare("eq", f.word())):
            frame.place([f.pointer(in_scratch=False) for _ in range(self.arrays)])
            frame.run(frame.prologue)
            frame.run(frame.steps)


class Computed(NamedTuple):
    """Where a step writes one of its results."""

    #: The length of its ring of buffers: enough that no carry still points to the next one.
    buffers: int
    #: A stack that will hold it, if one does, and after how many more steps. It goes there at once.
    stack: int | None
    delay: int


class Updated(NamedTuple):
    """A carry that is changed in place, and which of the block's arrays say how."""

    carry: int
    lines: int
    keys: int


@dataclass(frozen=True)
class Repeat:
    """Run a block for each step of a loop. A carry is only an address, so passing one on is free.

    The block's arrays are the fixed operands, the carries, the slices that it reads, what it
    computes, and its constants.
    Arguments: the frame, the arena and the block; the length, and the work of a step; each fixed
    operand and constant; for each carry its start, its result and its bytes; for each stack its
    first slice, the stride to the next and its bytes; the buffers for what is computed; for each
    carry that is updated, its numbers of blocks, keys and lines, and the bytes of a line.
    """

    fixed: int
    constants: int
    carries: int
    read: int
    computed: tuple[Computed, ...]
    #: Which of the block's arrays is each next carry, and then each slice that is written.
    outputs: tuple[int, ...]
    updated: tuple[Updated, ...]
    #: Whether the first carry is a flag, and the loop ends once that is false.
    conditional: bool
    loops: ClassVar[bool] = True

    def emit(self, f: Builder) -> None:
        def pointer() -> Value:
            return f.pointer(in_scratch=False)

        count = self.carries
        frame = _Frame(f, self.fixed + count + self.read + len(self.computed) + self.constants)
        length, work = f.word(), f.word()
        fixed, constants = ([pointer() for _ in range(n)] for n in (self.fixed, self.constants))
        carries = [(pointer(), pointer(), f.word()) for _ in range(count)]
        stacks = self.read + len(self.outputs) - count
        slices = [(pointer(), f.word(), f.word()) for _ in range(stacks)]
        read, written = slices[: self.read], slices[self.read :]
        starts = [start for start, _, _ in carries]
        starts += [pointer() for result in self.computed for _ in range(result.buffers)]
        shapes = [[f.word() for _ in range(4)] for _ in self.updated]
        for update in self.updated:
            f.move(*carries[update.carry])
            starts[update.carry] = carries[update.carry][1]
        start = f.load(starts[0], "i1") if self.conditional else None
        with iterations(f, length, work, starts, start) as step:
            arrays = [*fixed, *step.values[:count]]
            arrays += [first.at(step.index * stride) for first, stride, _ in read]
            buffers, rotated = iter(step.values[count:]), []
            for result in self.computed:
                ring = list(itertools.islice(buffers, result.buffers))
                rotated += [*ring[1:], *ring[:1]]
                if result.stack is not None:
                    (first, stride, _), later = written[result.stack], step.index + result.delay
                    slot = first.at(later * stride)
                    ring = [(later < length).select(slot, ring[0]) if ring else slot]
                arrays.append(ring[0])
            frame.place([*arrays, *constants])
            with f.when(step.index.compare("eq", 0)):
                frame.run(frame.prologue)
            frame.run(frame.steps)
            outputs = [arrays[index] for index in self.outputs]
            for output, (first, stride, size) in zip(outputs[count:], written, strict=True):
                slot = first.at(step.index * stride)
                with f.when(output.compare("ne", slot)):
                    f.move(output, slot, size)
            for (carry, lines, keys), shape in zip(self.updated, shapes, strict=True):
                _put(f, outputs[carry], arrays[lines], arrays[keys], *shape)
            step.values = [*outputs[:count], *rotated]
            step.goes_on = f.load(outputs[0], "i1") if self.conditional else None
        for last, (_, result_at, size) in zip(step.values, carries, strict=False):
            f.move(last, result_at, size)


def _put(f: Builder, array: Value, lines: Value, keys: Value, *shape: Value) -> None:
    before, count, size, width = shape
    with f.loop(before) as block, f.loop(count) as key:
        place = block.index * size + in_range(f.load(keys.at(key.index * 8)), size)
        f.move(lines.at((block.index * count + key.index) * width), array.at(place * width), width)
