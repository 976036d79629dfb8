"""This process's place in an MPI job. No failure of one rank may leave the others waiting."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradatim import launcher
from gradatim.compiler.run import threads
from gradatim.distributed import watchdog
from gradatim.extras import import_extra
from gradatim.ir import Array

_PAUSE_SECONDS = 1e-3
# After this long, a waiting rank sleeps between looks, and leaves its core to the others.
_EAGER_SECONDS = 0.05
# MPI-3 counts entries in a C int, and some of its libraries count bytes so too.
_LARGEST_MESSAGE_BYTES = 2**30


def _messages(vector: Array) -> Iterator[Array]:
    step = _LARGEST_MESSAGE_BYTES // vector.itemsize
    return (vector[start : start + step] for start in range(0, len(vector), step))


def _give_up(message: str) -> None:
    # An exchange can't be withdrawn, so there is no going on from here.
    launcher.ExceptHook(sys.__excepthook__)(RuntimeError, RuntimeError(message), None)


class World:
    """A job of several ranks."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        launcher.end_the_job_on_failure()
        self._all = self._join()
        self.rank: int = self._all.Get_rank()
        self.size: int = self._all.Get_size()
        self._share_cores()
        # A rank that leaves tells the next how many exchanges it took part in. If any rank is left
        # waiting for one more, some waiting rank follows one that has gone, and finds out.
        self._exchanges = 0
        self._previous = (self.rank - 1) % self.size
        self._last_of_previous: int | None = None
        atexit.register(self._leave)
        atexit.unregister(launcher.announce_departure)

    def _join(self) -> Any:
        """Return a communicator of our own, which keeps our messages apart from the user's."""
        mpi = self._mpi
        communicator, request = mpi.COMM_WORLD.Idup()
        next_look = time.monotonic() + 1
        while not request.Test():
            time.sleep(_PAUSE_SECONDS / 10)
            if time.monotonic() > next_look:
                next_look = time.monotonic() + 1
                with contextlib.suppress(mpi.Exception):
                    rank = mpi.Lookup_name(launcher.DEPARTED)
                    _give_up(f"Rank {rank} has exited without joining. {watchdog.REMEDY}")
        return communicator

    def _share_cores(self) -> None:
        known = hasattr(os, "sched_getaffinity")
        own = os.sched_getaffinity(0) if known else set(range(os.cpu_count() or 1))
        host = self._all.Split_type(self._mpi.COMM_TYPE_SHARED)
        sharing = sum(not own.isdisjoint(cores) for cores in host.allgather(own))
        host.Free()
        threads.share_cores(sharing)

    def _is_running(self) -> bool:
        return os.getpid() == self._process and not self._mpi.Is_finalized()

    def _previous_has_left(self) -> bool:
        if self._last_of_previous is None and self._all.iprobe(self._previous):
            self._last_of_previous = self._all.recv(source=self._previous)
        return self._last_of_previous is not None

    def _leave(self) -> None:
        if self._is_running():
            farewell = self._all.isend(self._exchanges, (self.rank + 1) % self.size)
            while not self._previous_has_left():
                time.sleep(_PAUSE_SECONDS)
            farewell.wait()

    def _wait(self, request: Any) -> None:
        self._exchanges += 1
        patient = time.monotonic() + _EAGER_SECONDS
        give_way = getattr(os, "sched_yield", int)
        while not request.Test():
            if time.monotonic() < patient:
                give_way()
                continue
            if self._previous_has_left() and (self._last_of_previous or 0) < self._exchanges:
                _give_up(
                    f"Rank {self._previous} has exited, and rank {self.rank} is waiting for it. "
                    "Every rank must take the same steps and make the same calls to gd.distributed."
                )
            time.sleep(_PAUSE_SECONDS / 10)

    def all_reduce(self, array: Array, operation: str = "SUM") -> Array:
        """Return the entries combined over the ranks, by the MPI operation of that name."""
        result = np.array(array, order="C")
        combine = getattr(self._mpi, operation)
        for message in _messages(result.reshape(-1)):
            self._wait(self._all.Iallreduce(self._mpi.IN_PLACE, message, combine))
        return result

    def broadcast(self, content: Array, root: int) -> None:
        """Overwrite a vector of bytes with the root's."""
        for message in _messages(content):
            self._wait(self._all.Ibcast(message, root))


@functools.cache
def world() -> World | None:
    """Join the job, or return `None` if this process is alone."""
    if not launcher.may_have_peers() and "mpi4py.MPI" not in sys.modules:
        return None
    with watchdog.watched(launcher.local_size()):
        mpi = _started_mpi()
        return World(mpi) if mpi.COMM_WORLD.Get_size() > 1 else None


def _started_mpi() -> Any:
    try:
        mpi = import_extra("mpi4py.MPI", "gd.distributed, as one rank of a job,", "mpi")
    except RuntimeError as error:
        raise ImportError(
            f"gd.distributed: mpi4py can't load MPI ({error}). If the machine has none, install "
            "one with: pip install mpich"
        ) from None
    if mpi.COMM_WORLD.Get_size() == 1 and launcher.least_size() > 1:
        raise RuntimeError(
            "gd.distributed: the launcher started several ranks, and MPI sees this one alone. "
            "Use the mpiexec of the MPI library that mpi4py loads."
        )
    return mpi
