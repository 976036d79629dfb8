"""How the benchmarks take a time."""

import os
import statistics
import sys
import time

# Peers run much faster when glibc keeps the large blocks that they free after each step.
GENEROUS_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TOP_PAD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
}


def restart_with_generous_malloc():
    if not GENEROUS_MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | GENEROUS_MALLOC)


def seconds(call, least=0.5):
    """Return the median time of `call`, over `least` seconds or more, after warming it up."""
    call()
    # Let the threads of the library before this one stop spinning.
    time.sleep(0.2)
    call()
    times = []
    while len(times) < 5 or sum(times) < least:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
