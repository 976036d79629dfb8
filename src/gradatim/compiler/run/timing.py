"""Time each kernel call of a program, by reading the clock between one and the next."""

from __future__ import annotations

import ctypes
import dataclasses
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from gradatim.compiler.codegen.builder import Builder
from gradatim.compiler.codegen.calls import Call, KernelStep
from gradatim.compiler.codegen.layout import ARENA, CACHE_LINE, Buffer, Place
from gradatim.compiler.run.machine import function_address
from gradatim.compiler.run.threads import get_num_threads
from gradatim.ir import Node

_WORD = np.dtype(np.int64)


@dataclasses.dataclass(frozen=True)
class Tick:
    """Add the nanoseconds since this thread's last tick to a counter.

    Arguments: room for the last time and a `timespec`; C's `timespec_get`; the counter's address.
    """

    in_scratch: bool

    def emit(self, f: Builder) -> None:
        last, clock, counter = f.pointer(self.in_scratch), f.word("ptr"), f.word("ptr")
        reading = last.at(8)
        f.call(clock, "i32", reading, f.constant(1, "i32"))
        now = f.load(reading) * 10**9 + f.load(reading.at(8), "i32").cast("sext", "i64")
        f.emit(f"atomicrmw add {counter}, {now - f.load(last)} monotonic", "i64")
        f.store(now, last)


class Stopwatch:
    """A copy of `steps` that counts the time of each call. It must outlive their tables' runs."""

    def __init__(self, steps: Sequence[KernelStep]) -> None:
        # On Windows, `timespec_get` is only an inline function of the headers.
        windows = sys.platform == "win32"
        clock = (
            ctypes.CDLL("ucrtbase")["_timespec64_get"]
            if windows
            else ctypes.CDLL(None).timespec_get
        )
        self._clock = function_address(clock)
        count = sum(len(step.body) + len(step.calls()) for step in steps)
        # Each counter has a cache line. The first takes the time between lists of calls.
        self._counters = np.zeros((1 + count, CACHE_LINE // 8), _WORD)
        self._timed: list[tuple[Call, int]] = []
        self.steps = list(map(self._with_ticks, steps))

    def _with_ticks(self, step: KernelStep) -> KernelStep:
        # The steps of a loop's body use the scratch themselves.
        nests = any(call.blocks() for call in step.body)
        room = Place(Buffer(CACHE_LINE, ARENA if nests else None), _WORD, 0, ())

        def tick(index: int) -> Call:
            return Call(
                Tick(room.in_scratch), [room, self._clock, self._counters[index].ctypes.data]
            )

        def timed(calls: Sequence[Call]) -> list[Call]:
            ticking = [tick(0)] if calls else []
            for call in calls:
                self._timed.append((call, min(step.chunks, get_num_threads())))
                ticking += [call, tick(len(self._timed))]
            return ticking

        ragged = step.ragged and timed(step.ragged)
        lists = timed(step.body), ragged, timed(step.begin), timed(step.end)
        return KernelStep(step.rows, step.tile, step.chunks, *lists)

    def reset(self) -> None:
        self._counters[...] = 0

    def seconds(self) -> Iterator[tuple[Sequence[Node], float]]:
        """Yield each call's nodes, and its time so far, divided among its threads."""
        for (call, threads), counter in zip(self._timed, self._counters[1:, 0], strict=False):
            yield call.nodes, int(counter) * 1e-9 / threads
