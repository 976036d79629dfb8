"""Run a graph's segments one after another."""

from collections.abc import Sequence

from gradatim.backends.numpy import Runner
from gradatim.ir import Array, Graph, Node


def chained(graph: Graph, segments: Sequence[tuple[Runner, list[Node], list[Node]]]) -> Runner:
    """Return a runner for `graph` from its segments, each with the nodes it reads and makes."""

    def run_segments(*arrays: Array) -> list[Array]:
        values = dict(zip(graph.inputs, arrays, strict=True))
        for run, reads, makes in segments:
            values.update(zip(makes, run(*[values[node] for node in reads]), strict=True))
        return [values[node] for node in graph.outputs]

    return run_segments
