"""Steps as tables of kernel calls, their temporary memory, and the one call that runs them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from gradatim.compiler.codegen.calls import Call, Step
from gradatim.compiler.codegen.layout import ARENA, CACHE_LINE, Place, allocate, round_up
from gradatim.compiler.run import machine
from gradatim.compiler.run.threads import get_num_threads, pool
from gradatim.compiler.target import Target
from gradatim.ir import Array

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
    """Steps in the form that runtime.ll reads. Every kernel is run through one of these."""

    def __init__(self, steps: Sequence[Step], target: Target) -> None:
        uses = [[list(call.buffers()) for call in step.calls()] for step in steps]
        self._arena_bytes = allocate(
            [[b for call in step for b in call if b.array == ARENA] for step in uses]
        )
        scratch = [
            allocate([[b for b in call if b.array is None] for call in step]) for step in uses
        ]
        self._scratch_bytes = round_up(max(scratch, default=0), _PAGE)
        self._most_chunks = max((step.chunks for step in steps), default=1)
        self._code = machine.load((call.kernel for step in steps for call in step.calls()), target)
        self._kept: list[Array] = []
        records = []
        for step in steps:
            body = self._table(step.body)
            ragged = self._table(step.ragged) if step.ragged and step.rows % step.tile else body
            lists = [self._table(step.begin), body, ragged, self._table(step.end)]
            records += [step.rows, step.tile, step.chunks, *lists]
        self._steps = self._keep(records), len(steps)

    def _keep(self, words: Sequence[int]) -> int:
        self._kept.append(np.array(words, np.int64))
        address: int = self._kept[-1].ctypes.data
        return address

    def _table(self, calls: Sequence[Call]) -> int:
        """Return the address of a list of `%Call`s."""
        args = list(map(_words, calls))
        address = self._keep([word for words in args for word in words]) if calls else 0
        entries = []
        for call, words in zip(calls, args, strict=True):
            entries += [self._code[call.kernel].address, address]
            address += 8 * len(words)
        return self._keep([*entries, 0])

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
