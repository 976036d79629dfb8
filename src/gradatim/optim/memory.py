"""How much memory this process can ever have."""

import contextlib
import math
import os

from gradatim.compiler.run.cores import control_groups


def memory_limit() -> float:
    """Return the least of the machine's bytes and the limits of a container or a batch job."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    # Slurm limits the job, which is a group above the task's.
    for folder in control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)
