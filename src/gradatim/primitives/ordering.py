"""Sorting and searching along the last axis. The results are indices, and NaN sorts last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, Literal

import numpy as np

from gradatim.ir import Array, Node, Type, array_type
from gradatim.primitives.base import Labels, Primitive, mixing
from gradatim.primitives.gathering import INDEX
from gradatim.primitives.structural import broadcast, full

__all__ = ["argsort", "search_left", "search_right"]


def _check_ordered(name: str, x: Type) -> None:
    if x.dtype.kind == "c" or not x.shape:
        raise TypeError(f"{name}: {x} has no order along a last axis.")


class Argsort(Primitive):
    """The order of a stable ascending sort."""

    differentiable = False

    def result_type(self, x: Type) -> Type:
        _check_ordered(self.name, x)
        return array_type(x.shape, INDEX)

    def evaluator(self, x: Type) -> Callable[..., Array]:
        return methodcaller("argsort", kind="stable")

    def simplify(self, type: Type, x: Node) -> Node | None:
        return full(type, 0) if type.size == 0 or type.shape[-1] == 1 else None

    def spelled(self, xp: Any, x: Any) -> Any:
        return xp.argsort(x, axis=-1, stable=True)

    def labels(self, node: Node) -> list[Labels]:
        return [mixing(node.ndim, node.ndim - 1)]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0])


class Search(Primitive):
    """Where each value would go in a sorted table, on one `side` of those equal to it.

    The table's axes, but for its last, are the leading axes of the values.
    """

    differentiable = False

    def __init__(self, side: Literal["left", "right"]) -> None:
        super().__init__(f"search_{side}")
        self.side = side

    def result_type(self, table: Type, values: Type) -> Type:
        _check_ordered(self.name, table)
        if table.dtype != values.dtype or values.shape[: len(table.shape) - 1] != table.shape[:-1]:
            raise TypeError(f"{self.name}: {table} is no table for {values}.")
        return array_type(values.shape, INDEX)

    def evaluator(self, table: Type, values: Type) -> Callable[..., Array]:
        return self._search

    def _search(self, table: Array, values: Array) -> Array:
        result = np.empty(values.shape, INDEX)
        for at in np.ndindex(table.shape[:-1]):
            result[at] = table[at].searchsorted(values[at], self.side)
        return result

    def simplify(self, type: Type, table: Node, values: Node) -> Node | None:
        return full(type, 0) if 0 in (type.size, table.type.size) else None

    def spelled(self, xp: Any, table: Any, values: Any) -> Any:
        if table.ndim == 1:
            return xp.searchsorted(table, values, side=self.side)
        # The standard searches one table at a time, so count the entries that come before.
        lead = tuple(table.shape[:-1])
        x = xp.reshape(values, (*lead, math.prod(values.shape[len(lead) :]), 1))
        entries = xp.expand_dims(table, axis=-2)
        if self.side == "left":
            before = (entries < x) | ((x != x) & (entries == entries))
        else:
            before = (entries <= x) | (x != x)
        return xp.reshape(xp.count_nonzero(before, axis=-1), values.shape)

    def labels(self, node: Node) -> list[Labels]:
        return [(*range(node.args[0].ndim - 1), None), tuple(range(node.ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        (table, values), old = args, node.args[0]
        if table.ndim > 1:
            table = broadcast(table, shape=(size, *old.shape))
        return self(table, broadcast(values, shape=(size, *node.shape)))


argsort = Argsort("argsort")
search_left = Search("left")
search_right = Search("right")
