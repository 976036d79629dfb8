"""The largest and the smallest entry. The sum is linear, and in `structural`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type
from gradatim.primitives.base import Tangents
from gradatim.primitives.elementwise import convert, mul, reciprocal
from gradatim.primitives.logic import equal, less, logical_not, where
from gradatim.primitives.structural import Reduction, full, reduce_sum

__all__ = ["reduce_max", "reduce_min"]


class Extreme(Reduction):
    """The largest or smallest entry. `loses(x, y)` says where `x` falls short of the result."""

    def __init__(self, name: str, pick: np.ufunc, loses: Callable[[Node, Node], Node]) -> None:
        super().__init__(name)
        self.pick = pick
        self.loses = loses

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

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (tangent,), axes = node.args, tangents, node.params["axes"]
        assert tangent
        # It selects, so that an entry that isn't taken may have any slope, even NaN.
        taken = logical_not(self.loses(x, self.restore(node, node)))
        ties = reduce_sum(convert(taken, dtype=x.dtype), axes=axes)
        share = where(equal(node, node), reciprocal(ties), full(node.type, math.nan))
        return mul(share, reduce_sum(where(taken, tangent, full(x.type, 0)), axes=axes))


reduce_max = Extreme("max", np.maximum, less)
reduce_min = Extreme("min", np.minimum, lambda x, y: less(y, x))
