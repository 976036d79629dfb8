"""Run a graph's segments one after another."""

from collections.abc import Sequence

from gradatim.backends.numpy import Runner
from gradatim.ir import Array, Graph, Node


def chained(graph: Graph, segments: Sequence[tuple[Runner, list[Node], list[Node]]]) -> Runner:
    """Return a runner for `graph` from its segments, each with the nodes it reads and makes."""
    last_readers = {node: index for index, (_, reads, _) in enumerate(segments) for node in reads}
    dead: list[list[Node]] = [[] for _ in segments]
    for node in last_readers.keys() - graph.outputs:
        dead[last_readers[node]].append(node)
    steps = [(*segment, finished) for segment, finished in zip(segments, dead, strict=True)]

    def run_segments(*arrays: Array) -> list[Array]:
        values = dict(zip(graph.inputs, arrays, strict=True))
        for run, reads, makes, finished in steps:
            values.update(zip(makes, run(*[values[node] for node in reads]), strict=True))
            for node in finished:
                del values[node]
        return [values[node] for node in graph.outputs]

    return run_segments
