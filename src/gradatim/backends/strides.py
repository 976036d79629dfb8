"""Run a graph on transposed or broadcast arrays as they lie in memory.

Native code takes arrays in C order, and a copy into that order can take longer than the operator.
So the view becomes part of the graph, which is compiled for each way in which its inputs lie:

    tanh(x) * g    becomes    permute(tanh(x_stored) * broadcast(g_stored))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.backends.binding import Schedules
from gradatim.backends.numpy import Bindable, Runner
from gradatim.compiler.views import source_of
from gradatim.ir import Array, Graph, Node, array_type, placeholder, rebuild
from gradatim.ir.size_guards import Values

#: A smaller array is copied, which doesn't take long enough to repay another program.
FEWEST_LEFT_IN_PLACE = 32768
_MOST_VARIANTS = 16
_strides = attrgetter("strides")


class _Order(NamedTuple):
    """How an array is a view of one in C order, or of a slice of that."""

    #: For each stored axis, the array's own.
    axes: tuple[int, ...]
    #: For each of the array's axes, whether one entry is repeated along it.
    repeats: tuple[bool, ...]

    @staticmethod
    def of(array: Array) -> _Order | None:
        """Return `None` for an array that is in C order, or is better copied into it."""
        if array.size < FEWEST_LEFT_IN_PLACE or array.flags.c_contiguous:
            return None
        strides, shape = array.strides, array.shape
        moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
        slowest_first = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
        axes = tuple(next(slowest_first) if i in moving else i for i in range(array.ndim))
        repeats = tuple(
            size > 1 and not stride for size, stride in zip(shape, strides, strict=True)
        )
        return _Order(axes, repeats) if any(repeats) or list(axes) != sorted(axes) else None

    def storage(self) -> Callable[[Array], Array]:
        """Return what gives the stored array."""
        key, axes = tuple(slice(1 if repeats else None) for repeats in self.repeats), self.axes
        return lambda array: array[key].transpose(axes)

    def view(self, node: Node) -> Node:
        """Return a node of the same type, as a view of a new input."""
        shape = tuple(1 if self.repeats[axis] else node.shape[axis] for axis in self.axes)
        stored = placeholder(array_type(shape, node.dtype))
        return p.broadcast(p.permute(stored, axes=_inverse(self.axes)), shape=node.shape)


def _inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


def _in_stored_order(node: Node, args: list[Node]) -> Node | None:
    """Move a transposition after an elementwise step, if all its whole arguments have it."""
    whole = [arg for arg in args if arg.op is not p.broadcast]
    if not isinstance(node.op, p.Elementwise) or any(arg.op is not p.permute for arg in whole):
        return None
    orders = {arg.params["axes"] for arg in whole}
    if len(orders) != 1:
        return None
    axes = orders.pop()
    stored = [p.permute(arg, axes=_inverse(axes)) for arg in args]
    return p.permute(node.op(*stored, **node.params), axes=axes)


def _with_views(graph: Graph, orders: Sequence[_Order | None]) -> Graph:
    """Return `graph` with a further input for the storage of each one that has an order."""
    views = {x: order.view(x) for x, order in zip(graph.inputs, orders, strict=True) if order}
    if not views:
        return graph
    results = rebuild(graph.outputs, _in_stored_order, known=dict(views))
    # What is only passed on stays the very same array.
    pairs = zip(graph.outputs, results, strict=True)
    outputs = tuple(new if source_of(old).args else old for old, new in pairs)
    return Graph((*graph.inputs, *map(source_of, views.values())), outputs)


class ByStrides:
    """The programs that `build` makes of one graph, each when its inputs first lie that way."""

    def __init__(self, build: Callable[[Graph], Bindable], graph: Graph) -> None:
        self._build, self._graph = build, graph
        self._variants: dict[tuple[_Order | None, ...], Schedules[Bindable]] = {}

    def bind(self, values: Values) -> Runner:
        runners: dict[tuple[tuple[int, ...], ...], Runner] = {}

        def run(*arrays: Array) -> Sequence[Array]:
            key = (*map(_strides, arrays),)
            runner = runners.get(key)
            if runner is None:
                if len(runners) >= _MOST_VARIANTS:
                    runners.clear()
                runner = runners[key] = self._runner((*map(_Order.of, arrays),), values)
            return runner(*arrays)

        return run

    def _runner(self, orders: tuple[_Order | None, ...], values: Values) -> Runner:
        schedules = self._variants.get(orders)
        if schedules is None:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            schedules = Schedules(self._build, _with_views(self._graph, orders))
            self._variants[orders] = schedules
        run = schedules.bind(values)
        storages = [(index, order.storage()) for index, order in enumerate(orders) if order]
        if not storages:
            return run
        return lambda *arrays: run(*arrays, *[stored(arrays[i]) for i, stored in storages])
