"""Bound the speed-up of a training step on many cores, from its times on one.

A native step takes as long as the thread with the most chunks, and the Python of the call is
serial. The bound leaves out memory bandwidth, and the time to start and join threads.
"""

import argparse
import math
import statistics
from functools import partial
from unittest import mock

import numpy as np
from equations import PROBLEMS
from spellings import gradatim_step
from timing import timed

import gradatim as gd
from gradatim.backends.native import native_program
from gradatim.compiler.run.tables import BoundTables, Tables
from gradatim.compiler.run.timing import Stopwatch
from gradatim.ir import graph_of

CORES, RUNS = (16, 64, 128), 7


def python_seconds(problem, weights, points):
    """Return the time of a step outside native code, which leaves the caches cold for it."""
    run, native = BoundTables.run, []

    def timed_run(tables, arrays):
        native.append(timed(lambda: run(tables, arrays))[0])

    with mock.patch.object(BoundTables, "run", timed_run):
        call = partial(gradatim_step(problem, []), weights, points)
        # Python's own caches take some calls to warm up.
        for _ in range(2 * RUNS):
            call()
        return statistics.median(timed(call)[0] - native[-1] for _ in range(RUNS))


def native_steps(graph):
    """Return the least time of each step, and its chunks."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, 0.1, x.shape).astype(x.dtype) for x in graph.inputs]
    (program,) = native_program(graph).programs
    watches = [Stopwatch([step]) for step in program.steps]
    program.tables = Tables([step for watch in watches for step in watch.steps], program.target)
    run, times = program.bind({}), []
    for _ in range(RUNS):
        for watch in watches:
            watch.reset()
        run(*arrays)
        times.append([sum(seconds for _, seconds in watch.seconds()) for watch in watches])
    return [(min(own), step.chunks) for step, *own in zip(program.steps, *times, strict=True)]


def report(name, problem, dtype):
    weights, points = problem.data(dtype)
    python = python_seconds(problem, weights, points)
    graph = graph_of(gradatim_step(problem, []).program(weights, points))
    steps = [(python, 1), *native_steps(graph)]
    total = sum(seconds for seconds, _ in steps)
    serial = sum(seconds for seconds, chunks in steps if chunks == 1)
    bounds = [total / sum(t * math.ceil(n / cores) / n for t, n in steps) for cores in CORES]
    print(
        f"{name}, {problem.rows} rows: {total * 1e3:.2f} ms in {max(steps[1:])[1]} chunks, "
        f"{serial / total:.2%} serial ({python / total:.2%} Python); at most "
        + ", ".join(f"{x:.1f}x on {cores}" for x, cores in zip(bounds, CORES, strict=True)),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PROBLEMS)
    parser.add_argument("--rows", type=int, help="in place of each problem's own number")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    gd.set_num_threads(1)
    for name in args.names:
        report(name, PROBLEMS[name]._replace(rows=args.rows or PROBLEMS[name].rows), args.dtype)


if __name__ == "__main__":
    main()
