"""Linear primitives that reorder, repeat or add up all the entries of an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from gradatim.ir import CONSTANT, Array, Node, Shape, Type, array_type, constant
from gradatim.primitives.accumulators import accumulator
from gradatim.primitives.base import Labels, Linearity, Primitive, Tangents

__all__ = [
    "Reduction",
    "aligned",
    "broadcast",
    "full",
    "permute",
    "reduce_sum",
    "reshape",
    "resized",
    "squeezed",
    "unbroadcast",
    "uniform_value",
]

# Up to here, filling an array is several times quicker than making NumPy's view.
_LARGEST_FILLED = 1024


def full(type: Type, value: complex) -> Node:
    """Return a node of this type that holds `value` everywhere."""
    return broadcast(constant(value, type.dtype), shape=type.shape)


def uniform_value(node: Node) -> Any:
    """Return the Python number that fills `node`, or `None` if it isn't known to be one."""
    source = node.args[0] if node.op is broadcast else node
    if source.op is CONSTANT and source.type.size == 1:
        return source.params["value"].item()
    return None


def aligned(shape: Shape, ndim: int) -> Shape:
    """Return `shape` with leading ones, so that it has `ndim` axes."""
    return (1,) * (ndim - len(shape)) + shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with another size along `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


class Linear(Primitive):
    """A primitive that is its own derivative."""

    linearity = Linearity.LINEAR
    transposes_masks = True

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        args = [
            tangent or (full(arg.type, 0) if arg.type.inexact else arg)
            for arg, tangent in zip(node.args, tangents, strict=True)
        ]
        return self(*args, **node.params)


class Broadcast(Linear):
    """Repeat along new leading axes and along axes of size one."""

    transposes_masks = False

    def result_type(self, x: Type, *, shape: Shape) -> Type:
        padded = aligned(x.shape, len(shape))
        if len(padded) > len(shape) or any(
            a not in (1, b) for a, b in zip(padded, shape, strict=True)
        ):
            raise ValueError(f"{self.name}: can't broadcast {x.shape} to {shape}.")
        return array_type(shape, x.dtype)

    def evaluator(self, x: Type, *, shape: Shape) -> Callable[..., Array]:
        if math.prod(shape) > _LARGEST_FILLED:
            return lambda value: np.broadcast_to(value, shape)
        dtype = x.dtype

        def filled(value: Array) -> Array:
            result = np.empty(shape, dtype)
            result[...] = value
            return result

        return filled

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def spelled(self, xp: Any, x: Any, *, shape: Shape) -> Any:
        return xp.broadcast_to(x, shape)

    def simplify(self, type: Type, x: Node, *, shape: Shape) -> Node | None:
        if x.shape == shape:
            return x
        if x.op is self:
            return self(x.args[0], shape=shape)
        if x.type.size == type.size and x.op is not CONSTANT:
            return reshape(x, shape=shape)
        # One entry has one form, so a scalar made of sizes simplifies as its constant would.
        if x.type.size == 1 and x.ndim:
            return self(reshape(x, shape=()), shape=shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        (x,) = node.args
        axes = range(node.ndim - x.ndim, node.ndim)
        return [
            tuple(a if node.shape[a] == n else None for a, n in zip(axes, x.shape, strict=True))
        ]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        lined_up = reshape(args[0], shape=(size, *aligned(node.args[0].shape, node.ndim)))
        return self(lined_up, shape=(size, *node.shape))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        (x,) = node.args
        padded = aligned(x.shape, node.ndim)
        axes = tuple(axis for axis, size in enumerate(node.shape) if padded[axis] != size)
        return reshape(reduce_sum(cotangent, axes=axes), shape=x.shape)


def unbroadcast(node: Node) -> Node:
    """Return the smallest array that broadcasts to `node`, with as many axes as it has."""
    if node.op is not broadcast:
        return node
    return reshape(node.args[0], shape=aligned(node.args[0].shape, node.ndim))


class Reshape(Linear):
    def result_type(self, x: Type, *, shape: Shape) -> Type:
        if math.prod(shape) != x.size:
            raise ValueError(f"{self.name}: can't reshape {x.shape} to {shape}.")
        return array_type(shape, x.dtype)

    def evaluator(self, x: Type, *, shape: Shape) -> Callable[..., Array]:
        return methodcaller("reshape", shape)

    def spelled(self, xp: Any, x: Any, *, shape: Shape) -> Any:
        return xp.reshape(x, shape)

    def simplify(self, type: Type, x: Node, *, shape: Shape) -> Node | None:
        if x.shape == shape:
            return x
        if x.op is self:
            return self(x.args[0], shape=shape)
        if x.op is broadcast:
            if x.args[0].type.size == 1:
                return broadcast(self(x.args[0], shape=()), shape=shape)
            if squeezed(x.shape) == squeezed(shape):
                small = aligned(x.args[0].shape, x.ndim)
                sizes = iter(n for n, big in zip(small, x.shape, strict=True) if big != 1)
                inner = tuple(1 if size == 1 else next(sizes) for size in shape)
                return broadcast(self(x.args[0], shape=inner), shape=shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        # An axis survives if it keeps its size and has as many entries before it.
        def spans(shape: Shape) -> list[tuple[int, int]]:
            return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

        axes = {span: axis for axis, span in enumerate(spans(node.shape))}
        return [tuple(axes.get(span) for span in spans(node.args[0].shape))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], shape=(size, *node.shape))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, shape=node.args[0].shape)


def squeezed(shape: Shape) -> Shape:
    """Return `shape` without its axes of size one."""
    return tuple(size for size in shape if size != 1)


class Permute(Linear):
    def result_type(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        if sorted(axes) != list(range(len(x.shape))):
            raise ValueError(f"{self.name}: {axes} is not an order of the axes of {x}.")
        return array_type(tuple(x.shape[axis] for axis in axes), x.dtype)

    def evaluator(self, x: Type, *, axes: tuple[int, ...]) -> Callable[..., Array]:
        return methodcaller("transpose", axes)

    def spelled(self, xp: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
        return xp.permute_dims(x, axes)

    def simplify(self, type: Type, x: Node, *, axes: tuple[int, ...]) -> Node | None:
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return reshape(x, shape=type.shape)
        if x.op is self:
            return self(x.args[0], axes=tuple(x.params["axes"][axis] for axis in axes))
        if x.op is broadcast:
            return broadcast(self(unbroadcast(x), axes=axes), shape=type.shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        return [tuple(node.params["axes"].index(axis) for axis in range(node.ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], axes=(0, *[axis + 1 for axis in node.params["axes"]]))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, axes=self.labels(node)[0])


class Reduction(Primitive):
    """Combine the entries along `axes` (sorted), which the result doesn't have."""

    def result_type(self, x: Type, *, axes: tuple[int, ...]) -> Type:
        if list(axes) != [axis for axis in range(len(x.shape)) if axis in axes]:
            raise ValueError(f"{self.name}: {axes} are not sorted axes of {x}.")
        return array_type(tuple(n for i, n in enumerate(x.shape) if i not in axes), x.dtype)

    def simplify(self, type: Type, x: Node, *, axes: tuple[int, ...]) -> Node | None:
        if all(x.shape[axis] == 1 for axis in axes):
            return reshape(x, shape=type.shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        kept = iter(range(node.ndim))
        axes = node.params["axes"]
        return [tuple(-1 - i if i in axes else next(kept) for i in range(node.args[0].ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], axes=tuple(axis + 1 for axis in node.params["axes"]))

    def compare(self, node: Node, comparison: Primitive, side: int) -> Node | None:
        """Return `comparison` of the argument with the result, which is on `side`, if known."""
        return None

    def restore(self, node: Node, value: Node) -> Node:
        """Repeat `value`, which is shaped like the result, along the reduced axes."""
        shape = node.args[0].shape
        kept = tuple(1 if i in node.params["axes"] else n for i, n in enumerate(shape))
        return broadcast(reshape(value, shape=kept), shape=shape)


class Sum(Reduction, Linear):
    """Add in the argument's own dtype. For booleans that is `any`."""

    def evaluator(self, x: Type, *, axes: tuple[int, ...]) -> Callable[..., Array]:
        dtype, reduce = x.dtype, np.add.reduce
        wide = accumulator(dtype, math.prod(x.shape[axis] for axis in axes))
        if wide == dtype:
            return lambda value: reduce(value, axes, dtype)
        trailing = axes[0] + len(axes) == len(x.shape)

        def long_sum(value: Array) -> Array:
            pairwise = trailing and value.flags.c_contiguous
            total: Array = reduce(value, axes, dtype if pairwise else wide)
            return total.astype(dtype, copy=False)

        return long_sum

    def spelled(self, xp: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
        return xp.sum(x, axis=axes, dtype=x.dtype)

    def simplify(self, type: Type, x: Node, *, axes: tuple[int, ...]) -> Node | None:
        return full(type, 0) if x.type.size == 0 else super().simplify(type, x, axes=axes)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self.restore(node, cotangent)


broadcast = Broadcast("broadcast")
reshape = Reshape("reshape")
permute = Permute("permute")
reduce_sum = Sum("sum")
