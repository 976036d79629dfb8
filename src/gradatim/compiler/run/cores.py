"""The cores that this process may use."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def current_core() -> int | None:
    """Return the core that this thread is on, if the system lets a thread avoid one."""
    getter = hasattr(os, "sched_setaffinity") and getattr(ctypes.CDLL(None), "sched_getcpu", None)
    return getter() if getter else None


def avoid_core(core: int | None) -> None:
    """Keep this thread off `core`. A busy Linux takes 50 ms to part a thread from its parent."""
    if core is not None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(0) - {core})


def usable_cores() -> int:
    """Return the number of cores that it may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_quotas()]))


def _quotas() -> Iterator[int]:
    """Yield the whole cores that each control group above this process allows."""
    for folder in control_groups("cpu"):
        # Version 2 has one file and version 1 has two. Without a limit, they say "max" and -1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    yield quota // period


def control_groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup for `controller`, and of each group above it."""
    try:
        lines = _MEMBERSHIP.read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controllers.
        if not controllers or controller in controllers.split(","):
            # A container may see its own group as the root, under the path that the host has.
            group = Path(path.lstrip("/"))
            yield from (_HIERARCHY / controllers / above for above in (group, *group.parents))
