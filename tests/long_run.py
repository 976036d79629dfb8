"""Try many seeds of the random programs, or of the damaged files.

    python tests/long_run.py programs --first 0 --count 100000 --log out/programs.log

Progress and each fault, shrunk, are appended to the log. The seed in hand is kept beside it, in a
file that ends in `.next`: the same command resumes there, and after a crash it names the cause.
"""

import argparse
import faulthandler
import functools
import gc
import importlib
import os
import signal
import time
import traceback
from pathlib import Path

import gradatim as gd

#: Each has a function from a seed to the report of a fault, or `None`.
_FUZZERS = {
    "programs": ("random_programs", "report"),
    "loops": ("random_loops", "report"),
    "checkpoints": ("damaged_files", "checkpoint_report"),
    "saved-programs": ("damaged_files", "saved_program_report"),
}
_MOST_CPU_SECONDS = 120
_SEEDS_PER_LINE = 500


class _Hang(BaseException):
    """Not an `Exception`, so that no check takes it for the library's own."""


def _interrupt(number, frame):
    raise _Hang


def _tried(report, seed):
    # The clock of the process, so that a busy machine or a pause is not taken for a hang.
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_SECONDS)
    try:
        return report(seed)
    except (Exception, _Hang):
        return traceback.format_exc(limit=-8)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _mark(log):
    return log.with_name(f"{log.name}.next")


def _next_seed(seeds, log):
    return max(seeds.start, int(_mark(log).read_text() or 0) if _mark(log).exists() else 0)


def run(report, seeds, log):
    """Try those of `seeds` that an earlier run with this log hasn't. Return the count of faults."""
    start, faults = _next_seed(seeds, log), 0
    with log.open("a", buffering=1) as lines, _mark(log).open("w") as marker:
        lines.write(f"starting at seed {start}\n")
        for seed in range(start, max(start, seeds.stop) + 1):
            marker.seek(0)
            print(seed, file=marker, flush=True)
            if seed == seeds.stop or (seed > start and seed % _SEEDS_PER_LINE == 0):
                spent = time.process_time()
                lines.write(f"reached seed {seed}: {faults} new faults, {spent:.0f} CPU seconds\n")
            if seed < seeds.stop and (found := _tried(report, seed)):
                faults += 1
                lines.write(f"FAULT at seed {seed}: {found}\n")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=_FUZZERS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--log", type=Path, help="the default is out/WHAT.log")
    parser.add_argument("--kind", help="only programs of this kind, such as physics")
    options = parser.parse_args()
    log = options.log or Path("out", f"{options.what}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    module, name = _FUZZERS[options.what]
    report = getattr(importlib.import_module(module), name)
    if options.kind:
        report = functools.partial(report, kind=options.kind)

    os.environ["GRADATIM_CACHE_DIR"] = ""
    # Results don't depend on the number of threads.
    gd.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)
    faulthandler.enable()
    signal.signal(signal.SIGVTALRM, _interrupt)
    run(report, range(options.first, options.first + options.count), log)
    faults = log.read_text().count("FAULT at seed")
    print(f"{faults} faults. See {log}.")
    raise SystemExit(faults > 0)


if __name__ == "__main__":
    main()
