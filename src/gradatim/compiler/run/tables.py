"""Steps as tables of kernel calls, their temporary memory, and the one call that runs them."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np

from gradatim.compiler.codegen.calls import Call, Step
from gradatim.compiler.codegen.layout import ARENA, CACHE_LINE, Place, allocate, round_up
from gradatim.compiler.run import machine
from gradatim.compiler.run.threads import get_num_threads, pool
from gradatim.compiler.target import Target
from gradatim.ir import Array
from gradatim.ir.size_guards import Values, evaluator
from gradatim.ir.sizes import symbolic

_STEP_WORDS = 7
_PAGE = 4096
_HUGE_PAGE = 2 * 2**20
# For each thread. More than this is given back after the call.
_LARGEST_KEPT = 64 * 2**20


class _Workspace:
    """The temporary memory of one call. All programs share the idle ones."""

    def __init__(self) -> None:
        self.memory = aligned_bytes(0)
        self.address = 0
        #: The first argument of the runtime's function that runs a program.
        self.plan = (ctypes.c_int64 * 6)()
        self.planned: tuple[object, ...] = ()

    def prepare(
        self, steps: tuple[int, int], arena: int, scratch: int, threads: int, workers: int
    ) -> None:
        """Fill in the plan, with room for `arena` bytes and `scratch` more for each thread."""
        if (size := arena + threads * scratch) > self.memory.size:
            self.memory = aligned_bytes(size)
            self.address = self.memory.ctypes.data
        self.plan[:] = [*steps, self.address + arena, scratch, threads, workers]
        self.planned = (steps, arena, scratch, threads, workers)


_idle: list[_Workspace] = []


def aligned_bytes(size: int) -> Array:
    """Return new memory that starts on a cache line, or on a huge page if it is large."""
    # NumPy asks for huge pages from 4 MB. They spread a scratch evenly over the cache.
    alignment = _HUGE_PAGE if size > _HUGE_PAGE // 8 else CACHE_LINE
    size = round_up(size, alignment)
    raw = np.empty(size + alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def _words(call: Call) -> list[int]:
    words = []
    for arg in call.args:
        if not isinstance(arg, Place):
            words.append(arg)
        elif arg.buffer.array is None:
            words.append(arg.buffer.start + arg.offset)
        else:
            words += [arg.buffer.array, arg.buffer.start + arg.offset]
    return words


class Tables:
    """Steps in the form that runtime.ll reads, as one array of words. Some may be formulas."""

    def __init__(self, steps: Sequence[Step], target: Target) -> None:
        uses = [[list(call.buffers()) for call in step.calls()] for step in steps]
        arena = allocate([[b for call in step for b in call if b.array == ARENA] for step in uses])
        scratch = [
            allocate([[b for b in call if b.array is None] for call in step]) for step in uses
        ]
        self._code = machine.load((call.kernel for step in steps for call in step.calls()), target)
        self._count = len(steps)
        self._words = words = [0] * (_STEP_WORDS * len(steps))
        #: The words that point into the array. They hold offsets until it is bound.
        self._pointers: list[int] = []
        for first, step in zip(range(0, len(words), _STEP_WORDS), steps, strict=True):
            body = self._table(step.body)
            uneven = step.ragged and (symbolic(step.rows) or step.rows % step.tile)
            ragged = self._table(step.ragged) if step.ragged and uneven else body
            lists = [self._table(step.begin), body, ragged, self._table(step.end)]
            words[first : first + _STEP_WORDS] = [step.rows, step.tile, step.chunks, *lists]
            self._pointers += range(first + 3, first + _STEP_WORDS)

        formulas: dict[int, int] = {}
        patches = [
            (position, formulas.setdefault(word, len(formulas)))
            for position, word in enumerate(words)
            if symbolic(word)
        ]
        self._patched, self._formula_of = np.array(patches, np.intp).reshape(-1, 2).T.copy()
        self._fixed = np.array([0 if symbolic(word) else word for word in words], np.int64)
        self._relocated = np.array(self._pointers, np.intp)
        chunks = tuple({step.chunks for step in steps})
        self._sizes = evaluator([arena, (0, *set(scratch)), (1, *chunks), *formulas])
        del self._words, self._pointers

    def _table(self, calls: Sequence[Call]) -> int:
        """Add a list of `%Call`s, followed by their arguments, and return its offset."""
        words, first = self._words, len(self._words)
        words += [0] * (2 * len(calls) + 1)
        for entry, call in zip(itertools.count(first, 2), calls):
            words[entry : entry + 2] = self._code[call.kernel].address, 8 * len(words)
            self._pointers.append(entry + 1)
            words += _words(call)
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
        return BoundTables((address, self._count), arena, scratch, max(chunks), (words, self._code))


class BoundTables:
    """Tables for one set of sizes. Every kernel is run through one of these."""

    def __init__(
        self, steps: tuple[int, int], arena: int, scratch: int, most_chunks: int, kept: object
    ) -> None:
        self._steps = steps
        self._arena_bytes = arena
        self._scratch_bytes = scratch
        self._most_chunks = most_chunks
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
        wanted = (self._steps, self._arena_bytes, self._scratch_bytes, threads, workers.address)
        if space.planned != wanted:
            space.prepare(*wanted)
        everything = (space.memory, *arrays)
        workers.run(space.plan, id(everything) + machine.ITEMS_OFFSET)
        if space.memory.size <= _LARGEST_KEPT * threads:
            _idle.append(space)
