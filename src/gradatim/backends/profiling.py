"""Measure how much of a compiled graph's time each of its nodes takes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim.backends.binding import Unbound
from gradatim.backends.compiled import NumpyProgram
from gradatim.backends.native import SegmentedProgram
from gradatim.backends.numpy import Runner, evaluator_of
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.run.tables import Tables
from gradatim.compiler.run.timing import Stopwatch
from gradatim.compiler.schedule.cost import cost_of
from gradatim.ir import CONSTANT, Array, Node, TupleType, toposort

# The number is fixed, as the ranks of a job must all make the same exchanges.
_RUNS = 5


class Share(NamedTuple):
    node: Node
    on_numpy: bool
    #: Of the whole time.
    fraction: float


def seconds_for(run: Callable[..., Any], arrays: Sequence[Any]) -> float:
    """Return the least time of a few runs."""
    times = []
    for _ in range(1 + _RUNS):
        start = time.perf_counter()
        run(*arrays)
        times.append(time.perf_counter() - start)
    return min(times)


def shares(program: Unbound, arrays: Sequence[Array]) -> list[Share]:
    """Run `program`, whose sizes are numbers, with clocks in it. It is of no other use after."""
    on_numpy: dict[Node, float] = defaultdict(float)
    watches = []
    if isinstance(program, SegmentedProgram):
        runners: list[Runner] = []
        for part in program.programs:
            if isinstance(part, NativeProgram):
                watches.append(Stopwatch(part.steps))
                part.tables = Tables(watches[-1].steps, part.target)
                runners.append(part.bind({}))
            else:
                runners.append(_timed_on_numpy(part, on_numpy))
        run = program.joined(runners, {})
    else:
        assert isinstance(program, NumpyProgram)
        run = _timed_on_numpy(program, on_numpy)
    # The first run pays for touching new memory.
    run(*arrays)
    on_numpy.clear()
    for watch in watches:
        watch.reset()
    for _ in range(_RUNS):
        run(*arrays)

    native: dict[Node, float] = defaultdict(float)
    for nodes, seconds in (timed for watch in watches for timed in watch.seconds()):
        # A fused kernel has one time, which the cost model divides.
        costs = [max(1, cost_of(node)) if node.args else 1 for node in nodes]
        for node, cost in zip(nodes, costs, strict=True):
            native[node] += seconds * cost / sum(costs)
    total = sum(native.values()) + sum(on_numpy.values()) or 1
    return [
        Share(node, times is on_numpy, seconds / total)
        for times in (native, on_numpy)
        for node, seconds in times.items()
    ]


def _timed_on_numpy(program: NumpyProgram, seconds: dict[Node, float]) -> Runner:
    graph = program.graph
    nodes = toposort(graph.outputs, set(graph.inputs))
    constants = {node: node.params["value"] for node in nodes if node.op is CONSTANT}
    functions = {
        node: evaluator_of(node, [arg.type for arg in node.args], node.params, program.compile)
        for node in nodes
        if node not in constants
    }
    last_readers = {arg: node for node in functions for arg in node.args}
    results = set(graph.outputs)

    @np.errstate(all="ignore")
    def run(*arrays: Array) -> list[Array]:
        values = constants | dict(zip(graph.inputs, arrays, strict=True))
        for node, function in functions.items():
            args, start = [values[arg] for arg in node.args], time.perf_counter()
            value = function(*args)
            values[node] = value if isinstance(node.type, TupleType) else np.asarray(value)
            seconds[node] += time.perf_counter() - start
            for arg in set(node.args) - results:
                if last_readers[arg] is node:
                    del values[arg]
        return [values[node] for node in graph.outputs]

    return run
