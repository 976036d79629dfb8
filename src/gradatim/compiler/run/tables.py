"""Steps as tables of kernel calls, their temporary memory, and the one call that runs them."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence

import numpy as np

from gradatim.compiler.codegen.calls import Block, Call, Kernel, KernelStep
from gradatim.compiler.codegen.kernels.control import PLAN_WORDS, Control, Poll
from gradatim.compiler.codegen.layout import ARENA, CACHE_LINE, Buffer, Place, allocate, round_up
from gradatim.compiler.run import machine
from gradatim.compiler.run.threads import get_num_threads, pool, runtime_source
from gradatim.compiler.target import Target, host
from gradatim.ir import Array
from gradatim.ir.size_guards import Values, evaluator
from gradatim.ir.sizes import symbolic

_STEP_WORDS = 7
_PLAN = struct.Struct(f"{PLAN_WORDS}q")
_PAGE = 4096
_HUGE_PAGE = 2 * 2**20
# For each thread. More than this is given back after the call.
_LARGEST_KEPT = 64 * 2**20


class TapeFull(Exception):
    """A loop had more states to keep than its tape holds."""


class _Workspace:
    """The temporary memory of one call. All programs share the idle ones."""

    def __init__(self) -> None:
        self.memory = aligned_bytes(0)
        self.address = 0
        #: It starts with the plan, which is the first argument of the function that runs a program.
        self.control = np.zeros(max(Control) + 1, np.int64)
        self.plan = self.control.ctypes.data
        self.planned: tuple[object, ...] = ()
        self.control[Control.RUN] = pool().entry
        for word in Control:
            if word.name.startswith("Py"):
                self.control[word] = machine.function_address(getattr(ctypes.pythonapi, word.name))
        self._words = self.control.data

    def prepare(
        self,
        steps: tuple[int, int],
        arena: int,
        scratch: int,
        threads: int,
        workers: int,
        poll: int,
    ) -> None:
        """Fill in the plan, with room for `arena` bytes and `scratch` more for each thread."""
        if (size := arena + threads * scratch) > self.memory.size:
            self.memory = aligned_bytes(size)
            self.address = self.memory.ctypes.data
        _PLAN.pack_into(
            self._words, 0, *steps, self.address + arena, scratch, threads, workers, poll
        )
        self.planned = (steps, arena, scratch, threads, workers, poll)

    def raise_if_stopped(self) -> None:
        """Raise what a signal's handler did while a loop ran, or else say why it stopped."""
        if self.control[Control.STOPPED]:
            parts = self.control[Control.EXCEPTION :][:3].tolist()
            if not parts[0]:
                raise TapeFull
            ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, parts))


_idle: list[_Workspace] = []


def aligned_bytes(size: int) -> Array:
    """Return new memory that starts on a cache line, or on a huge page if it is large."""
    # NumPy asks for huge pages from 4 MB. They spread a scratch evenly over the cache.
    alignment = _HUGE_PAGE if size > _HUGE_PAGE // 8 else CACHE_LINE
    size = round_up(size, alignment)
    raw = np.empty(size + alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def _in_arena(steps: Sequence[KernelStep]) -> list[list[Buffer]]:
    return [
        [b for call in step.calls() for b in call.buffers() if b.array == ARENA] for step in steps
    ]


def _laid_out(
    prologue: Sequence[KernelStep], steps: Sequence[KernelStep]
) -> tuple[int, list[KernelStep]]:
    """Allocate the buffers of some steps. Return their arena's size, and all steps at any depth."""
    found = [*prologue, *steps]
    for block in [block for step in found for call in step.body for block in call.blocks()]:
        block.arena.size, inner = _laid_out(block.prologue, block.steps)
        found += inner
    before = _in_arena(prologue)
    return allocate([*before, *_in_arena(steps), *before]), found


class Tables:
    """Steps in the form that runtime.ll reads, as one array of words. Some may be formulas."""

    def __init__(self, steps: Sequence[KernelStep], target: Target) -> None:
        self._words: list[int] = []
        #: The words that point into the array. They hold offsets until it is bound.
        self._pointers: list[int] = []
        self._count = len(steps)
        arena, nested = _laid_out([], steps)
        scratch = [
            allocate([[b for b in call.buffers() if b.array is None] for call in step.calls()])
            for step in nested
        ]
        calls = [call for step in nested for call in step.calls()]
        loops = any(getattr(call.kernel, "loops", False) for call in calls)
        # The first program compiles the runtime side by side with its kernels.
        extras: list[Kernel | machine.Source] = [runtime_source()] if target == host() else []
        kernels = [*[call.kernel for call in calls], *[Poll()] * loops, *extras]
        self._code = machine.load(kernels, target, get_num_threads())
        self._poll = self._code[Poll()].address if loops else 0
        self._records(steps)

        words = self._words
        formulas: dict[int, int] = {}
        patches = [
            (position, formulas.setdefault(word, len(formulas)))
            for position, word in enumerate(words)
            if symbolic(word)
        ]
        self._patched, self._formula_of = np.array(patches, np.intp).reshape(-1, 2).T.copy()
        self._fixed = np.array([0 if symbolic(word) else word for word in words], np.int64)
        self._relocated = np.array(self._pointers, np.intp)
        chunks = tuple({step.chunks for step in nested})
        self._sizes = evaluator([arena, (0, *set(scratch)), (1, *chunks), *formulas])
        del self._words, self._pointers

    def _records(self, steps: Sequence[KernelStep]) -> int:
        """Add a `%Step` for each of `steps`, followed by their calls, and return their offset."""
        words, start = self._words, len(self._words)
        words += [0] * (_STEP_WORDS * len(steps))
        for first, step in zip(itertools.count(start, _STEP_WORDS), steps):
            body = self._table(step.body)
            uneven = step.ragged and (symbolic(step.rows) or step.rows % step.tile)
            ragged = self._table(step.ragged) if step.ragged and uneven else body
            lists = [self._table(step.begin), body, ragged, self._table(step.end)]
            words[first : first + _STEP_WORDS] = [step.rows, step.tile, step.chunks, *lists]
            self._pointers += range(first + 3, first + _STEP_WORDS)
        return 8 * start

    def _table(self, calls: Sequence[Call]) -> int:
        """Add a list of `%Call`s, followed by their arguments, and return its offset."""
        words, first = self._words, len(self._words)
        words += [0] * (2 * len(calls) + 1)
        for entry, call in zip(itertools.count(first, 2), calls):
            lists = [steps for block in call.blocks() for steps in (block.prologue, block.steps)]
            nested = iter([(self._records(steps), len(steps)) for steps in lists])
            words[entry : entry + 2] = self._code[call.kernel].address, 8 * len(words)
            self._pointers.append(entry + 1)
            for arg in call.args:
                if isinstance(arg, Place):
                    words += [arg.buffer.array] if arg.buffer.array is not None else []
                    words.append(arg.buffer.start + arg.offset)
                elif isinstance(arg, Block):
                    self._pointers += len(words), len(words) + 2
                    words += *next(nested), *next(nested)
                else:
                    words.append(arg)
        return 8 * first

    def bind(self, values: Values) -> BoundTables:
        """Return a copy with a number for each formula."""
        arena, scratch, chunks, *numbers = self._sizes(values)
        words = self._fixed.copy()
        if numbers:
            words[self._patched] = np.array(numbers, np.int64)[self._formula_of]
        address = words.__array_interface__["data"][0]
        words[self._relocated] += address
        scratch = -(-max(scratch) // _PAGE) * _PAGE
        return BoundTables(
            (address, self._count), arena, scratch, max(chunks), self._poll, (words, self._code)
        )


class BoundTables:
    """Tables for one set of sizes. Every kernel is run through one of these."""

    def __init__(
        self,
        steps: tuple[int, int],
        arena: int,
        scratch: int,
        most_chunks: int,
        poll: int,
        kept: object,
    ) -> None:
        self._steps = steps
        self._arena_bytes = arena
        self._scratch_bytes = scratch
        self._most_chunks = most_chunks
        #: Zero if it has no loops.
        self._poll = poll
        #: The memory and the machine code that the addresses point to.
        self._kept = kept

    def run(self, arrays: Sequence[Array]) -> None:
        """Run the steps on the arrays that follow the arena. The caller must have checked them."""
        workers = pool()
        chunks = self._most_chunks
        threads = 1 if chunks == 1 else workers.threads(min(get_num_threads(), chunks))
        try:
            space = _idle.pop()
        except IndexError:
            space = _Workspace()
        wanted = (
            self._steps,
            self._arena_bytes,
            self._scratch_bytes,
            threads,
            workers.address,
            self._poll,
        )
        if space.planned != wanted:
            space.prepare(*wanted)
        everything = (space.control, space.memory, *arrays)
        workers.run(space.plan, id(everything) + machine.ITEMS_OFFSET + 8)
        if self._poll:
            space.raise_if_stopped()
        if space.memory.size <= _LARGEST_KEPT * threads:
            _idle.append(space)
