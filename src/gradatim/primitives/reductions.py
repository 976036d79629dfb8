"""The largest and the smallest entry. The sum is linear, and in `structural`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.ir import BOOL, Array, Node, Type, array_type
from gradatim.primitives.base import Labels, Primitive, Tangents
from gradatim.primitives.elementwise import convert, mul, reciprocal
from gradatim.primitives.logic import (
    equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    not_equal,
    where,
)
from gradatim.primitives.structural import Reduction, full, reduce_sum

__all__ = ["is_max", "is_min", "reduce_max", "reduce_min"]


class SelectionMask(Primitive):
    """Where an entry is the largest, or the smallest, along `axes`. Beside a NaN, all are.

    It reads only the argument, so it finds an entry however often that has been computed again.
    """

    differentiable = False

    def __init__(self, name: str, largest: bool) -> None:
        super().__init__(name)
        self.largest = largest

    def result_type(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        reduce_max.result_type(x, axes=axes)
        if x.dtype.kind != "f":
            raise TypeError(f"{self.name}: {x.dtype} is not supported.")
        return array_type(x.shape, BOOL)

    def evaluator(self, x: Type, *, axes: tuple[int, ...]) -> Callable[..., Array]:
        reduce = (np.maximum if self.largest else np.minimum).reduce
        loses = np.less if self.largest else np.greater
        return lambda value: ~loses(value, reduce(value, axes, keepdims=True))

    def spelled(self, xp: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
        # A plain comparison with the extreme would simplify to this primitive again.
        if self.largest:
            top = xp.max(x, axis=axes, keepdims=True)
            return ~(xp.minimum(x, top) < top)
        bottom = xp.min(x, axis=axes, keepdims=True)
        return ~(bottom < xp.maximum(x, bottom))

    def labels(self, node: Node) -> list[Labels]:
        return [tuple(None if axis in node.params["axes"] else axis for axis in range(node.ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], axes=tuple(axis + 1 for axis in node.params["axes"]))


class Extreme(Reduction):
    """The largest or smallest entry, which `mask` selects."""

    def __init__(self, name: str, pick: np.ufunc, mask: SelectionMask) -> None:
        super().__init__(name)
        self.pick = pick
        self.mask = mask

    def result_type(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        result = super().result_type(x, axes=axes)
        if x.dtype.kind == "c":
            raise TypeError(f"{self.name}: {x.dtype} has no order.")
        if any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"{self.name}: {x} has no entries along the axes {axes}.")
        return result

    def evaluator(self, x: Type, *, axes: tuple[int, ...]) -> Callable[..., Array]:
        reduce = self.pick.reduce
        return lambda value: reduce(value, axes)

    def spelled(self, xp: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
        return getattr(xp, self.name.removesuffix("_p"))(x, axis=axes)

    def compare(self, node: Node, comparison: Primitive, side: int) -> Node | None:
        taken = self.mask(node.args[0], **node.params)
        # On this side, `<` asks where an entry falls short. On the other, `<=` asks for a tie.
        short = side == int(self.mask.largest)
        if comparison is less:
            return logical_not(taken) if short else None
        if comparison is less_equal and short:
            return None
        ties = logical_and(taken, self.restore(node, equal(node, node)))
        return logical_not(ties) if comparison is not_equal else ties

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (tangent,), axes = node.args, tangents, node.params["axes"]
        assert tangent
        # It selects, so that an entry that isn't taken may have any slope, even NaN.
        taken = self.mask(x, axes=axes)
        ties = reduce_sum(convert(taken, dtype=x.dtype), axes=axes)
        share = where(equal(node, node), reciprocal(ties), full(node.type, math.nan))
        return mul(share, reduce_sum(where(taken, tangent, full(x.type, 0)), axes=axes))


is_max = SelectionMask("is_max", largest=True)
is_min = SelectionMask("is_min", largest=False)
reduce_max: Extreme = Extreme("max", np.maximum, is_max)
reduce_min = Extreme("min", np.minimum, is_min)
