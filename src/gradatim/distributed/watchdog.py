"""End a rank that waits to join its job, once the others can't be expected any more.

mpi4py holds the GIL while MPI starts, so the watch is kept by a process of its own. That runs this
file as a script, which therefore imports only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_LIMIT = "GRADATIM_JOIN_TIMEOUT"
_DEFAULT_SECONDS = 1800.0
_PAUSE_SECONDS = 0.5
REMEDY = "Every rank must reach its first call to gd.distributed."


@contextlib.contextmanager
def watched(local_size: int) -> Iterator[None]:
    """Watch this process during the block. Hydra started `local_size` ranks on this host."""
    try:
        seconds = float(os.getenv(_LIMIT) or _DEFAULT_SECONDS)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise ValueError(
            f"{_LIMIT} must be a number of seconds above 0, got {os.getenv(_LIMIT)!r}."
        )
    command = [sys.executable, "-I", "-S", __file__, *map(str, (os.getpid(), local_size, seconds))]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _living_ranks(process: int) -> int | None:
    """Count the children of the Hydra proxy above `process`, if Linux shows one."""
    parents, names = {}, {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            name, _, rest = (path / "stat").read_bytes().partition(b"(")[2].rpartition(b")")
            state, parent = rest.split()[:2]
            if state != b"Z":
                parents[int(path.name)], names[int(path.name)] = int(parent), name
    while process in parents:
        process = parents[process]
        if names.get(process) == b"hydra_pmi_proxy":
            return list(parents.values()).count(process)
    return None


def _verdict(process: int, local_size: int, seconds: float) -> str | None:
    """Return why `process` should wait no longer, or `None` if it has ended."""
    ended = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    ended.start()
    deadline, misses = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        ended.join(_PAUSE_SECONDS)
        if not ended.is_alive():
            return None
        living = _living_ranks(process) if local_size > 1 else None
        misses = misses + 1 if living is not None and living < local_size else 0
        # One miss may be a rank that Hydra has yet to start.
        if misses > 2:
            return f"A rank has exited, and the others are waiting for it to join. {REMEDY}"
    return (
        f"Not every rank has joined in {seconds:g} seconds, so one may have exited. {REMEDY} "
        f"If some take longer, set {_LIMIT} to more seconds."
    )


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    rank = int(sys.argv[1])
    if verdict := _verdict(rank, int(sys.argv[2]), float(sys.argv[3])):
        print(f"gd.distributed: {verdict}", file=sys.stderr, flush=True)
        # The launcher needs a moment to pass the message on. No Python handler can run in the rank.
        time.sleep(0.1)
        os.kill(rank, getattr(signal, "SIGKILL", signal.SIGTERM))
