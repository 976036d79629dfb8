"""Indices in native code, which can't raise: what stands for them, and the check that does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.rewrite.expansions import from_the_front
from gradatim.compiler.views import source_of
from gradatim.control.failures import FAIL_IF, Failure
from gradatim.ir import CONSTANT, Array, Graph, Node, rebuild, toposort
from gradatim.ir.sizes import symbolic
from gradatim.primitives.gathering import check_range


class Check(NamedTuple):
    """An index that may be out of range, for an axis of `size`. `test` raises if it is."""

    index: Node  # type: ignore[assignment]
    size: int
    test: Callable[..., object] = check_range
    #: Further arguments of `test`, for its message. They and the index keep their one shape.
    numbers: tuple[Node, ...] = ()


class IndexChecks:
    """The indices of a graph, and `more`, to check on each run. Constant ones are checked at once.

    What runs is `self.graph`, which also returns the indices that are computed.
    """

    def __init__(self, graph: Graph, more: Sequence[Check] = ()) -> None:
        values = [*graph.inputs, *graph.outputs]
        slots = {x: slot for slot, x in enumerate(values)}
        self._results = len(graph.outputs)
        self._tests: list[tuple[list[int], Callable[..., object]]] = []
        sizes = []
        for index, size, test, numbers in dict.fromkeys([*more, *checks_of(graph.outputs)]):
            if index.op is CONSTANT and not symbolic(size) and not numbers:
                test(index.params["value"], size)
                continue
            for x in (index, *numbers):
                if slots.setdefault(x, len(values)) == len(values):
                    values.append(x)
            self._tests.append(([slots[x] for x in (index, *numbers)], test))
            sizes.append(size)
        #: The size of the axis that each of those values indexes.
        self.sizes = tuple(sizes)
        self.graph = Graph(graph.inputs, tuple(values[len(graph.inputs) :]))
        self.any = bool(self._tests)

    def passed(
        self,
        inputs: Sequence[Any],
        results: list[Any],
        read: Callable[[Any], Array] = np.asarray,
        sizes: Sequence[int] | None = None,
    ) -> list[Any]:
        """Return the results that were asked for, or raise `IndexError`.

        `sizes` are the numbers for `self.sizes`, if those are formulas.
        """
        values = [*inputs, *results]
        for (slots, test), size in zip(self._tests, sizes or self.sizes, strict=True):
            test(read(values[slots[0]]), size, *[read(values[slot]) for slot in slots[1:]])
        return results[: self._results]


def may_raise(node: Node) -> bool:
    return node.op is FAIL_IF or _limit(node) is not None


def _limit(node: Node) -> int | None:
    """Return the size of the axis that `node` indexes, if its index may be out of range."""
    size: int
    if node.op is p.position:
        size = node.params["size"]
    elif node.op in (p.gather, p.scatter_add, p.scatter_max, p.last_write):
        size = (node.args[0] if node.op is p.gather else node).shape[node.params.get("axis", -1)]
    else:
        return None
    index = node.args[-1]
    return size if index.type.size and not _is_within(source_of(index), size) else None


def checks_of(outputs: Sequence[Node]) -> Iterator[Check]:
    """Yield each index that may be out of range, with the size of its axis."""
    for node in toposort(outputs):
        if node.op is FAIL_IF:
            index = p.convert(node.args[0], dtype=p.INDEX)
            yield Check(index, 1, Failure(node.params["message"]), node.args[1:])
        elif (size := _limit(node)) is not None:
            index = node.args[-1]
            while index.op in (p.reshape, p.broadcast, p.permute):
                index = index.args[0]
            yield Check(index, size)


def harmless_indices(outputs: Sequence[Node]) -> list[Node]:
    """Put zero for each index out of range, which on a GPU would end the process."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is FAIL_IF:
            return args[0]
        size = _limit(node)
        if size is None:
            return p.convert(args[0], dtype=p.INDEX) if node.op is p.position else None
        index = from_the_front(args[-1], size)
        zero, end = p.full(index.type, 0), p.full(index.type, size)
        index = p.where(p.logical_and(p.less_equal(zero, index), p.less(index, end)), index, zero)
        return index if node.op is p.position else node.op.with_args(node, [*args[:-1], index])

    return rebuild(outputs, replace)


def _is_within(index: Node, size: int) -> bool:
    if index.op is p.position:
        return bool(index.params["size"] <= size)
    if index.op in (p.search_left, p.search_right):
        return index.args[0].shape[-1] < size
    return index.op is p.argsort and index.shape[-1] <= size
