"""The native runtime and its worker threads, which never touch the interpreter."""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gradatim.compiler.run.cores import usable_cores
from gradatim.compiler.run.machine import (
    Source,
    function_address,
    immortal,
    load,
    python_function,
)
from gradatim.compiler.target import host

_MOST_THREADS = 256
_WORKER_WORDS = 16
_PAUSES = {
    "x86_64": ("@llvm.x86.sse2.pause()", "@llvm.x86.sse2.pause()"),
    "aarch64": ("@llvm.aarch64.isb(i32 15)", "@llvm.aarch64.isb(i32)"),
}

_requested: int | None = None
_sharing = 1


@functools.cache
def _default_threads() -> int:
    if named := os.environ.get("GRADATIM_NUM_THREADS", "").strip():
        if not named.isdecimal() or not 1 <= int(named) <= _MOST_THREADS:
            raise ValueError(
                f"GRADATIM_NUM_THREADS is {named!r}. Set it to a number from 1 to {_MOST_THREADS}, "
                "or unset it."
            )
        return int(named)
    # OpenMP takes a number for each level of nesting, and ignores what it can't read.
    shared = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    count = int(shared) if shared.isdecimal() else 0
    return min(count or usable_cores() // _sharing or 1, _MOST_THREADS)


def get_num_threads() -> int:
    """Return how many threads compiled code may use.

    By default that is `GRADATIM_NUM_THREADS`, or else `OMP_NUM_THREADS`, or else the cores that
    the process may use, within its container's quota.
    """
    return _requested or _default_threads()


def set_num_threads(n: int) -> None:
    """Set how many threads compiled code may use. Results don't depend on it, to the bit."""
    global _requested
    if not 1 <= operator.index(n) <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: expected from 1 to {_MOST_THREADS} threads, got {n}.")
    _requested = int(n)


def share_cores(processes: int) -> None:
    """Use by default only this process's share of its cores, which `processes` run on in all."""
    global _sharing
    _sharing = processes
    _default_threads.cache_clear()


@functools.cache
def runtime_source() -> Source:
    """Return the runtime. A thread that spins in it leaves its core to the core's other thread."""
    text = Path(__file__).with_name("runtime.ll").read_text(encoding="utf-8")
    pause = _PAUSES.get(host().triple.partition("-")[0].replace("arm64", "aarch64"))
    if not pause:
        return Source(text)
    return Source(
        text.replace("; PAUSE", f"call void {pause[0]}"), frozenset([f"declare void {pause[1]}"])
    )


@functools.cache
def _runtime() -> tuple[int, int]:
    """Return the addresses of the functions that run a program and a worker."""
    source = runtime_source()
    module, entry = immortal(load([source], host())[source])
    return entry, module.address(f"{source.name(host())}_serve")


class Pool:
    """Laid out as `%Pool` and `%Worker` in runtime.ll. Python's own locks make it portable."""

    def __init__(self) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self.entry = _runtime()[0]
        self.run: Callable[[Any, int], None] = signature(self.entry)
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        api = ctypes.pythonapi
        functions = map(
            function_address, (api.PyThread_acquire_lock, api.PyThread_release_lock, give_way)
        )
        self._workers = np.zeros((_MOST_THREADS, _WORKER_WORDS), np.uint64)
        self._fields = np.array([0, self._workers.ctypes.data, *functions], np.uint64)
        self.address: int = self._fields.ctypes.data
        self._started = 0
        self._starting = threading.Lock()

    def threads(self, wanted: int) -> int:
        """Start workers until there are `wanted` threads, the caller included, if that can be."""
        if wanted <= self._started + 1:
            return wanted
        pointer = ctypes.c_void_p
        with self._starting:
            while self._started + 1 < wanted:
                lock = python_function("PyThread_allocate_lock", pointer)()
                python_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(
                    lock, 1
                )
                worker = self._workers[self._started]
                worker[2:5] = lock, self._started + 1, self.address
                start = python_function(
                    "PyThread_start_new_thread", ctypes.c_long, pointer, pointer
                )
                if start(_runtime()[1], worker.ctypes.data) == -1:
                    break
                self._started += 1
        return min(wanted, self._started + 1)


@functools.cache
def pool() -> Pool:
    """Return this process's pool."""
    created: Pool = immortal(Pool())
    return created


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, and may be given other cores.
    os.register_at_fork(after_in_child=_default_threads.cache_clear)
    os.register_at_fork(after_in_child=pool.cache_clear)
