"""How the benchmarks take a time."""

import os
import statistics
import subprocess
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


def timed(call, clock=time.perf_counter):
    """Return how long one call takes, and its result."""
    start = clock()
    result = call()
    return clock() - start, result


def cpu_timed(call):
    """As `timed`, in the CPU time of all threads, which other processes don't disturb."""
    return timed(call, time.process_time)


def seconds(call, least=0.5):
    """Return the median time of `call`, over `least` seconds or more, after warming it up."""
    call()
    # Let the threads of the library before this one stop spinning.
    time.sleep(0.2)
    call()
    times = []
    while len(times) < 5 or sum(times) < least:
        times.append(timed(call)[0])
    return statistics.median(times)


def in_turns(calls, rounds):
    """Return the times of each call. They take turns, so that noise falls on all alike."""
    return list(zip(*[[timed(call)[0] for call in calls] for _ in range(rounds)], strict=True))


def best_times(*calls, rounds=30):
    """Return the least time of each call."""
    return list(map(min, in_turns(calls, rounds)))


def import_seconds(package, environment):
    """Return the CPU time of importing `package` in a fresh process."""
    code = f"from time import thread_time as t; start = t(); import {package}; print(t() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))
