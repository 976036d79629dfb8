"""Running sums and products along one axis. Their rules never divide, so zeros do no harm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type, array_type
from gradatim.ir.sizes import symbolic
from gradatim.primitives.accumulators import accumulator
from gradatim.primitives.base import Labels, LinearInRest, Primitive, Tangents, mixing
from gradatim.primitives.elementwise import mul, total
from gradatim.primitives.structural import Linear, broadcast, full, resized
from gradatim.primitives.windows import concat, narrow

__all__ = ["cumulative_prod", "cumulative_sum", "recurrence"]


def _reversed(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _delayed(x: Node, axis: int, first: float) -> Node:
    """Move each entry one place along `axis`."""
    edge = array_type(resized(x.shape, axis, 1), x.dtype)
    longer = concat(full(edge, first), x, axis=axis)
    return narrow(longer, axis, 0, x.shape[axis])


def _running(step: np.ufunc, x: Type, axis: int) -> Callable[..., Array]:
    dtype, wide = x.dtype, accumulator(x.dtype, x.shape[axis])
    return lambda value: step.accumulate(value, axis, wide).astype(dtype, copy=False)


class Scan(Primitive):
    """Each result takes in the entries up to its own along `axis`, and has their dtype."""

    def result_type(self, x: Type, *, axis: int) -> Type:
        if not 0 <= axis < len(x.shape):
            raise ValueError(f"{self.name}: {x} has no axis {axis}.")
        return x

    def spelled(self, xp: Any, x: Any, *, axis: int) -> Any:
        return getattr(xp, self.name.removesuffix("_p"))(x, axis=axis, dtype=x.dtype)

    def labels(self, node: Node) -> list[Labels]:
        return [mixing(node.ndim, node.params["axis"])] * len(node.args)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        args = [broadcast(arg, shape=(size, *node.shape)) for arg in args]
        return self(*args, axis=node.params["axis"] + 1)


class CumulativeSum(Scan, Linear):
    transposes_masks = False

    def evaluator(self, x: Type, *, axis: int) -> Callable[..., Array]:
        return _running(np.add, x, axis)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        axis = node.params["axis"]
        return _reversed(self(_reversed(cotangent, axis), axis=axis), axis)


class CumulativeProd(Scan):
    def evaluator(self, x: Type, *, axis: int) -> Callable[..., Array]:
        return _running(np.multiply, x, axis)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (tangent,), axis = tangents, node.params["axis"]
        return tangent and recurrence(*node.args, mul(_delayed(node, axis, 1), tangent), axis=axis)


class Recurrence(LinearInRest):
    """The `y` with `y[0] = b[0]` and `y[i] = a[i] * y[i - 1] + b[i]` along `axis`."""

    labels = Scan.labels
    batch = Scan.batch

    def result_type(self, a: Type, b: Type, *, axis: int) -> Type:
        if a is not b or not 0 <= axis < len(a.shape):
            raise ValueError(f"{self.name}: {a} and {b} must be one type, with an axis {axis}.")
        return a

    def evaluator(self, a: Type, b: Type, *, axis: int) -> Callable[..., Array]:
        return partial(self.spelled, np, axis=axis)

    def spelled(self, xp: Any, a: Any, b: Any, *, axis: int) -> Any:
        if symbolic(a.shape[axis]):
            return _by_all_pairs(xp, a, b, axis)
        before, reach = (slice(None),) * axis, 1
        while reach < a.shape[axis]:
            # Each round doubles how far back an entry has looked.
            spans = slice(reach), slice(-reach), slice(reach, None)
            done, earlier, later = ((*before, span, ...) for span in spans)
            b = xp.concat([b[done], a[later] * b[earlier] + b[later]], axis=axis)
            a = xp.concat([a[done], a[later] * a[earlier]], axis=axis)
            reach *= 2
        return b

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (da, db), axis = tangents, node.params["axis"]
        source = total([da and mul(_delayed(node, axis, 0), da), db])
        return source and self(node.args[0], source, axis=axis)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        axis = node.params["axis"]
        factors = _delayed(_reversed(node.args[0], axis), axis, 0)
        return _reversed(self(factors, _reversed(cotangent, axis), axis=axis), axis)


def _by_all_pairs(xp: Any, a: Any, b: Any, axis: int) -> Any:
    """Solve the recurrence in a fixed number of steps, for a length that isn't known yet."""
    place = xp.cumulative_sum(xp.ones_like(a, dtype=np.dtype("int64")), axis=axis)
    target, source = xp.expand_dims(place, axis=axis + 1), xp.expand_dims(place, axis=axis)
    factors = xp.where(target > source, xp.expand_dims(a, axis=axis + 1), 1)
    terms = xp.cumulative_prod(factors, axis=axis) * xp.expand_dims(b, axis=axis)
    return xp.sum(xp.where(target >= source, terms, 0), axis=axis + 1)


cumulative_sum = CumulativeSum("cumulative_sum")
cumulative_prod = CumulativeProd("cumulative_prod")
recurrence = Recurrence("recurrence")
