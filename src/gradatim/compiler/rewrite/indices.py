"""Indices in native code, which can't raise: what stands for them, and the check that does."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.rewrite.expansions import from_the_front
from gradatim.compiler.views import VIEWS, source_of
from gradatim.control.failures import FAIL_IF, Failure
from gradatim.ir import CONSTANT, Array, Graph, Node, Op, rebuild, toposort
from gradatim.ir.sizes import symbolic
from gradatim.primitives.gathering import check_range

_DEEPEST = 8
#: The operations whose least and greatest results come from the bounds of their arguments.
_AT_CORNERS: dict[Op, Callable[..., int]] = {
    **dict.fromkeys((*VIEWS, p.convert), int),
    p.add: operator.add,
    p.sub: operator.sub,
    p.mul: operator.mul,
    **dict.fromkeys((p.minimum, p.at_most), min),
    **dict.fromkeys((p.maximum, p.at_least), max),
}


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
    if index.op is p.argsort:
        return index.shape[-1] <= size
    low, high = _bounds(index)
    return low >= 0 and not symbolic(size) and high < size


def _bounds(index: Node, depth: int = _DEEPEST) -> tuple[int, int]:
    """Return bounds on the entries of an integer array, as those of `i % n` or a `clip`."""
    limits, op = np.iinfo(index.dtype), index.op
    low, high = limits.min, limits.max
    if op is CONSTANT and index.type.size:
        return int(index.params["value"].min()), int(index.params["value"].max())
    if op is p.position and not symbolic(index.params["size"]):
        return 0, index.params["size"] - 1
    if not depth or any(arg.dtype.kind not in "iu" for arg in index.args):
        return low, high
    if op is p.remainder and (divisor := _bounds(index.args[1], depth - 1))[0] > 0:
        return 0, divisor[1] - 1
    if op in _AT_CORNERS:
        corners = itertools.product(*[_bounds(arg, depth - 1) for arg in index.args])
        values = list(itertools.starmap(_AT_CORNERS[op], corners))
        # What overflows may wrap to anywhere.
        if low <= min(values) and max(values) <= high:
            return min(values), max(values)
    return low, high
