"""Kernels that run a block of steps: again and again, or only if a branch is taken.

A block is a program of its own, with a table of arrays in a *frame*. Moving to the next slice of a
stack, or exchanging the two buffers of a carry, only changes an address there.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from gradatim.compiler.codegen.builder import Builder, Value

#: The words of a plan, which runtime.ll takes: the steps, their number, and where to run them.
PLAN_WORDS = 6
#: A loop with no limit has this length.
ENDLESS = 2**62
# In the units of the cost model: some tens of milliseconds.
_WORK_BETWEEN_POLLS = 2**29


class Control(enum.IntEnum):
    """The words that follow the plan in a call's control block."""

    #: The runtime's function that runs a plan.
    RUN = 6
    #: The work that loops may still do before one looks for a signal.
    BUDGET = 7
    #: Not zero once a signal's handler has raised. Then come its type, value and traceback.
    STOPPED = 8
    EXCEPTION = 9
    #: Functions of Python's C API.
    PyGILState_Ensure = 12
    PyErr_CheckSignals = 13
    PyErr_Fetch = 14
    PyGILState_Release = 15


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
    with f.when(enters & start if start else enters, carried) as results:
        with f.loop(length, carried=results) as loop:
            iteration = Iteration(loop.index, loop.values)
            yield iteration
            left = f.load(budget) - work
            f.store(left, budget)
            with f.when(left < 0):
                _poll(f, control)
            running = f.load(stopped).compare("eq", 0)
            loop.values = iteration.values
            loop.goes_on = running & iteration.goes_on if iteration.goes_on else running
        results[:] = loop.values
    iteration.values = results


@dataclass
class Iteration:
    index: Value
    #: The carried values. The body replaces them, and they hold the last ones after the loop.
    values: list[Value]
    goes_on: Value | None = None


def _poll(f: Builder, control: Value) -> None:
    """Run Python's signal handlers, and keep the exception that one raises for the caller."""

    def call(name: Control, result: str, *args: Value) -> Value:
        return f.call(f.load(control.at(8 * name), "ptr"), result, *args)

    f.store(f.constant(_WORK_BETWEEN_POLLS), control.at(8 * Control.BUDGET))
    state = call(Control.PyGILState_Ensure, "i32")
    with f.when(call(Control.PyErr_CheckSignals, "i32").compare("ne", 0)):
        parts = [control.at(8 * (Control.EXCEPTION + i)) for i in range(3)]
        call(Control.PyErr_Fetch, "void", *parts)
        f.store(f.constant(1), control.at(8 * Control.STOPPED))
    call(Control.PyGILState_Release, "void", state)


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


@dataclass(frozen=True)
class Repeat:
    """Run a block for each step of a loop.

    The block's arrays are the fixed operands, the carries, the slices that it reads, the new
    carries, the slices that it writes, and its constants.
    Arguments: the frame, the arena and the block; the length, and the work of a step; each fixed
    operand and constant; for each carry its start, a spare buffer, its result and its bytes; for
    each stack its first slice and the stride to the next.
    """

    fixed: int
    constants: int
    carries: int
    read: int
    written: int
    #: Whether the first carry is a flag, and the loop ends once that is false.
    conditional: bool
    loops: ClassVar[bool] = True

    def emit(self, f: Builder) -> None:
        def pointer() -> Value:
            return f.pointer(in_scratch=False)

        count, stacks = self.carries, self.read + self.written
        frame = _Frame(f, self.fixed + self.constants + 2 * count + stacks)
        length, work = f.word(), f.word()
        fixed, constants = ([pointer() for _ in range(n)] for n in (self.fixed, self.constants))
        carries = [(pointer(), pointer(), pointer(), f.word()) for _ in range(count)]
        slices = [(pointer(), f.word()) for _ in range(stacks)]
        # Each carry is read from one buffer and written to the next. The third follows that.
        buffers = [carry[role] for role in range(3) for carry in carries]
        start = f.load(buffers[0], "i1") if self.conditional else None
        with iterations(f, length, work, buffers, start) as step:
            old, new, spare = (step.values[i * count : (i + 1) * count] for i in range(3))
            at = [first.at(step.index * stride) for first, stride in slices]
            frame.place([*fixed, *old, *at[: self.read], *new, *at[self.read :], *constants])
            with f.when(step.index.compare("eq", 0)):
                frame.run(frame.prologue)
            frame.run(frame.steps)
            step.values = [*new, *spare, *new]
            step.goes_on = f.load(new[0], "i1") if self.conditional else None
        for last, (_, _, result, size) in zip(step.values, carries, strict=False):
            f.move(last, result, size)
