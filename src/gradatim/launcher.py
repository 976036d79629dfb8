"""What a process knows of its MPI job before it joins, and how its end reaches the other ranks.

This is imported with the library, since a rank can end long before it uses `gd.distributed`.
"""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

#: How MPICH and Intel MPI, Open MPI, MVAPICH, torchrun and Slurm state the size of a job. Slurm
#: is last, since it may have started one of the others.
_SIZES = (
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
#: These state only a rank: MPICH's -pmi-port, PMIx, Cray's PALS and ALPS, and Flux.
_RANKS = ("PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK")
#: In MPI's name service, a rank that has started MPI and exits without joining.
DEPARTED = "gradatim-departed"


def _stated(keys: Iterable[str]) -> list[int]:
    return [int(value) for key in keys if (value := os.getenv(key, "")).isdecimal()]


def local_size() -> int:
    """Return how many ranks Hydra, the launcher of MPICH and Intel MPI, started on this host."""
    return sum(_stated(["MPI_LOCALNRANKS"]))


def least_size() -> int:
    """Return how many ranks the job has at least, which is one if there was no launcher."""
    return max(1, local_size(), *_stated(_SIZES)[:1], *[rank + 1 for rank in _stated(_RANKS)])


def may_have_peers() -> bool:
    """Whether a launcher has started other ranks, or leaves it to MPI to say."""
    return least_size() > 1 or bool(_stated(_RANKS))


def running_mpi() -> Any:
    """Return `mpi4py.MPI` if this process has started it and not ended it, and otherwise `None`."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


class ExceptHook:
    """Reports an uncaught exception, and then ends every rank if this one is using MPI."""

    def __init__(self, report: Callable[..., Any]) -> None:
        self._report, self._process = report, os.getpid()

    def __call__(self, *exception: Any) -> None:
        try:
            self._report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if os.getpid() == self._process:
                _end_the_job()


def _end_the_job() -> None:
    if mpi := running_mpi():
        # The launcher needs a moment to pass the message on.
        time.sleep(0.1)
        mpi.COMM_WORLD.Abort(1)
    elif 0 < local_size() < least_size() and os.name == "posix":
        # Ranks on other hosts can't see this one go, and Hydra heeds only a death by signal. C's
        # exit handlers run, last first, after Python has run its own and closed its files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGKILL), None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def end_the_job_on_failure() -> None:
    if not isinstance(sys.excepthook, ExceptHook):
        sys.excepthook = ExceptHook(sys.excepthook)


def announce_departure(process: int) -> None:
    """Tell ranks that wait to join. This one stays alive in MPI_Finalize, so they can't see it."""
    if os.getpid() == process and (mpi := running_mpi()):
        # Another rank may have published the name already.
        with contextlib.suppress(mpi.Exception):
            mpi.Publish_name(DEPARTED, str(mpi.COMM_WORLD.Get_rank()))


if may_have_peers():
    end_the_job_on_failure()
    atexit.register(announce_departure, os.getpid())
