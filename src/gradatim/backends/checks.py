"""Raise on a device for the values that NumPy raises for.

There, an index out of range is clamped without a word, or ends the process. So the graph takes a
harmless one in its place, and hands the host what it needs to raise the usual error.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.ir import Array, Graph, Node, rebuild


def with_checks(graph: Graph) -> tuple[Graph, Callable[[Sequence[Array]], None] | None]:
    """Return `graph` with more outputs, and what checks those, if it needs any."""
    witnesses: list[Node] = []
    checks: list[Callable[..., object]] = []

    def guard(node: Node, args: list[Node]) -> Node | None:
        if node.op is not p.position:
            return None
        index = p.convert(args[0], dtype=p.INDEX)
        if index.type.size:
            for extreme in (p.reduce_min, p.reduce_max):
                witnesses.append(extreme(index, axes=tuple(range(index.ndim))))
                checks.append(p.position.evaluator(index.type, **node.params))
        return _in_range(index, node.params["size"])

    outputs = rebuild(graph.outputs, guard)

    def check(values: Sequence[Array]) -> None:
        for evaluate, value in zip(checks, values, strict=True):
            evaluate(np.asarray(value))

    return Graph(graph.inputs, (*outputs, *witnesses)), check if checks else None


def _in_range(index: Node, size: int) -> Node:
    zero, end = p.full(index.type, 0), p.full(index.type, size)
    index = p.where(p.less(index, zero), p.add(index, end), index)
    return p.where(p.logical_and(p.less_equal(zero, index), p.less(index, end)), index, zero)
