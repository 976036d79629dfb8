"""What a process knows of its MPI job before it joins, and how its failure ends the whole job.

This is imported with the library, since a rank can fail long before it uses `gd.distributed`.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

#: How MPICH and Intel MPI, Open MPI, MVAPICH and Slurm tell a process the size of its job.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_size() -> int:
    """Return how many ranks a launcher has started, which is one if there was none."""
    return next((int(size) for key in _SIZES if (size := os.getenv(key, "")).isdecimal()), 1)


class Failure:
    """Reports an uncaught exception, and then ends every rank."""

    def __init__(self, report: Callable[..., Any]) -> None:
        self._report, self._process = report, os.getpid()

    def __call__(self, *exception: Any) -> None:
        try:
            self._report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if os.getpid() == self._process:
                # The launcher needs a moment to pass the message on.
                time.sleep(0.1)
                mpi = sys.modules.get("mpi4py.MPI")
                if mpi is None or not mpi.Is_initialized():
                    # The others wait for this rank to join, unless the launcher sees it killed.
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    signal.raise_signal(signal.SIGTERM)
                elif not mpi.Is_finalized():
                    mpi.COMM_WORLD.Abort(1)


def end_the_job_on_failure() -> None:
    if not isinstance(sys.excepthook, Failure):
        sys.excepthook = Failure(sys.excepthook)


if launched_size() > 1:
    end_the_job_on_failure()
