"""Indices in native code, which can't raise: what stands for them, and the check that does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.views import source_of
from gradatim.ir import CONSTANT, Array, Graph, Node, constant, rebuild, toposort


class IndexChecks:
    """The indices of a graph, to check on each run. Constant ones are checked at once.

    What runs is `self.graph`, which also hands out the indices that are computed.
    """

    def __init__(self, graph: Graph) -> None:
        values = [*graph.inputs, *graph.outputs]
        self._results = len(graph.outputs)
        self._checks: list[tuple[int, Callable[[Array], Array]]] = []
        for index, size in dict.fromkeys(_limits(graph.outputs)):
            check = p.position.evaluator(index.type, size=size)
            if index.op is CONSTANT:
                check(index.params["value"])
                continue
            if index not in values:
                values.append(index)
            self._checks.append((values.index(index), check))
        self.graph = Graph(graph.inputs, tuple(values[len(graph.inputs) :]))
        self.any = bool(self._checks)

    def passed(
        self, inputs: Sequence[Any], results: list[Any], read: Callable[[Any], Array] = np.asarray
    ) -> list[Any]:
        """Return the results that were asked for, or raise `IndexError`."""
        values = [*inputs, *results]
        for slot, check in self._checks:
            check(read(values[slot]))
        return results[: self._results]


def _limit(node: Node) -> int | None:
    """Return the size of the axis that `node` indexes, if its index may be out of range."""
    size: int
    if node.op is p.position:
        size = node.params["size"]
    elif node.op in (p.gather, p.scatter_add, p.last_write):
        size = (node.args[0] if node.op is p.gather else node).shape[node.params.get("axis", -1)]
    else:
        return None
    index = node.args[-1]
    return size if index.type.size and not _is_within(source_of(index), size) else None


def _limits(outputs: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Yield each index that may be out of range, with the size of its axis."""
    for node in toposort(outputs):
        if (size := _limit(node)) is not None:
            index = node.args[-1]
            while index.op in (p.reshape, p.broadcast, p.permute):
                index = index.args[0]
            yield index, size


def harmless_indices(outputs: Sequence[Node]) -> list[Node]:
    """Put zero for each index out of range, which on a GPU would end the process."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        size = _limit(node)
        if size is None:
            return p.convert(args[0], dtype=p.INDEX) if node.op is p.position else None
        index = _from_the_front(args[-1], size)
        zero, end = p.full(index.type, 0), p.full(index.type, size)
        index = p.where(p.logical_and(p.less_equal(zero, index), p.less(index, end)), index, zero)
        return index if node.op is p.position else node.op.with_args(node, [*args[:-1], index])

    return rebuild(outputs, replace)


def _from_the_front(index: Node, size: int) -> Node:
    index = p.convert(index, dtype=p.INDEX)
    wrapped = p.add(index, p.full(index.type, size))
    return p.where(p.less(index, p.full(index.type, 0)), wrapped, index)


def _is_within(index: Node, size: int) -> bool:
    if index.op is p.position:
        return bool(index.params["size"] <= size)
    if index.op in (p.search_left, p.search_right):
        return index.args[0].shape[-1] < size
    return index.op is p.argsort and index.shape[-1] <= size


def without_index_primitives(outputs: Sequence[Node]) -> list[Node]:
    """Write `position`, less its check, and short sorts with what has kernels."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is p.position:
            return _from_the_front(args[0], node.params["size"])
        return _order(args[0]) if node.op is p.argsort else None

    return rebuild(outputs, replace)


def _order(x: Node) -> Node:
    """Sort by counting the entries that come before each: all rows do the same work."""
    *lead, size = x.shape
    pairs = (*lead, size, size)
    own = p.broadcast(p.reshape(x, shape=(*lead, size, 1)), shape=pairs)
    other = p.broadcast(p.reshape(x, shape=(*lead, 1, size)), shape=pairs)
    earlier = p.broadcast(constant(np.tri(size, k=-1, dtype=bool)), shape=pairs)
    before = p.where(earlier, p.logical_not(_sorts_before(own, other)), _sorts_before(other, own))
    ranks = p.reduce_sum(p.convert(before, dtype=p.INDEX), axes=(x.ndim,))
    return p.last_write(ranks, size=size)


def _sorts_before(a: Node, b: Node) -> Node:
    return p.logical_or(p.less(a, b), p.logical_and(p.not_equal(b, b), p.equal(a, a)))
