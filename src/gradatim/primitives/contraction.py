"""The one product that sums: every matrix product and tensor contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim.ir import Array, Node, Type, array_type
from gradatim.primitives.accumulators import accumulator
from gradatim.primitives.base import Labels
from gradatim.primitives.elementwise import Bilinear, mul
from gradatim.primitives.structural import broadcast, full, permute, reshape, unbroadcast

__all__ = ["Contract", "contract", "contract_as"]

Axes: TypeAlias = tuple[int, ...]

# A longer sum in single precision is split into blocks, whose results are added in double.
_LONGEST_SUM, _BLOCK = 16384, 2048


def contract_as(
    a: Node, left: Sequence[int], b: Node, right: Sequence[int], out: Sequence[int]
) -> Node:
    """Multiply as `einsum` does, with numbers for letters. Summed labels are on both sides."""
    names = {label: axis for axis, label in enumerate(out)}
    for label in left:
        names.setdefault(label, len(out) - len(names) - 1)
    return contract(a, b, left=tuple(names[i] for i in left), right=tuple(names[i] for i in right))


class Contract(Bilinear):
    """`left` and `right` label the axes of each side: with the result's axis, or below zero."""

    def result_type(self, a: Type, b: Type, *, left: Axes, right: Axes) -> Type:
        sizes = dict(zip(left, a.shape, strict=False)) | dict(zip(right, b.shape, strict=False))
        kept = sorted(label for label in sizes if label >= 0)
        if (
            a.dtype != b.dtype
            or any(
                len(set(side)) != len(side) or tuple(sizes.get(i) for i in side) != type.shape
                for side, type in ((left, a), (right, b))
            )
            or kept != list(range(len(kept)))
            or any(label < 0 for label in set(left) ^ set(right))
        ):
            raise ValueError(f"{self.name}: can't contract {a} as {left} with {b} as {right}.")
        return array_type(tuple(sizes[label] for label in kept), a.dtype)

    def evaluator(self, a: Type, b: Type, *, left: Axes, right: Axes) -> Callable[..., Array]:
        batch, rows, summed, columns = _groups(left, right)
        if rows and columns and columns[0] < rows[0]:
            # With the sides swapped, the product comes out in the order wanted.
            swapped = self.evaluator(b, a, left=right, right=left)
            return lambda x, y: swapped(y, x)
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        first = [left.index(i) for i in batch + rows + summed]
        second = [right.index(i) for i in batch + summed + columns]
        m, k, n = (math.prod(sizes[i] for i in group) for group in (rows, summed, columns))
        long = k > _LONGEST_SUM and accumulator(a.dtype, k) != a.dtype
        matmul: Callable[..., Array] = _matmul_by_blocks if long else np.matmul
        if not batch and len(rows) == len(columns) == len(summed) == 1:
            if first == second == [0, 1]:
                return matmul
            return lambda x, y: matmul(x.transpose(first), y.transpose(second))
        stack = [sizes[label] for label in batch]
        labels = batch + rows + columns
        shape, order = [sizes[i] for i in labels], [labels.index(i) for i in range(len(labels))]

        def product(x: Array, y: Array) -> Array:
            x = x.transpose(first).reshape(*stack, m, k)
            y = y.transpose(second).reshape(*stack, k, n)
            result: Array = matmul(x, y).reshape(shape).transpose(order)
            return result

        return product

    def spelled(self, xp: Any, a: Any, b: Any, *, left: Axes, right: Axes) -> Any:
        sizes = dict(zip(left + right, (*a.shape, *b.shape), strict=True))
        batch, rows, summed, columns = _groups(left, right)

        def matrices(x: Any, labels: Axes, first: list[int], second: list[int]) -> Any:
            ordered = xp.permute_dims(x, tuple(labels.index(i) for i in batch + first + second))
            groups = [*[[label] for label in batch], first, second]
            return xp.reshape(ordered, tuple(math.prod(sizes[i] for i in g) for g in groups))

        product = xp.matmul(matrices(a, left, rows, summed), matrices(b, right, summed, columns))
        labels = batch + rows + columns
        unfolded = xp.reshape(product, tuple(sizes[label] for label in labels))
        return xp.permute_dims(unfolded, tuple(labels.index(i) for i in range(len(labels))))

    def simplify(self, type: Type, a: Node, b: Node, *, left: Axes, right: Axes) -> Node | None:
        if a.type.size == 0 or b.type.size == 0:
            return full(type, 0)
        if all(size == 1 for size, label in zip(a.shape, left, strict=True) if label < 0):
            return mul(_spread(a, left, type), _spread(b, right, type))
        out = range(len(type.shape))
        for x, labels, y, others in ((a, left, b, right), (b, right, a, left)):
            if x.op is permute:
                inner = [labels[x.params["axes"].index(axis)] for axis in range(x.ndim)]
                return contract_as(x.args[0], inner, y, others, out)
            if x.op is broadcast:
                # Where only one side has an axis, and is constant along it, so is the result.
                small = unbroadcast(x)
                sizes = zip(labels, x.shape, small.shape, strict=True)
                shape = tuple(big if label in others else n for label, big, n in sizes)
                if shape != x.shape:
                    product = contract_as(broadcast(small, shape=shape), labels, y, others, out)
                    return broadcast(product, shape=type.shape)
        return None

    def labels(self, node: Node) -> list[Labels]:
        return [node.params["left"], node.params["right"]]

    def multiply_adds(self, node: Node) -> int:
        axes = zip(node.args[0].shape, node.params["left"], strict=True)
        return node.type.size * math.prod(size for size, label in axes if label < 0)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        # Where only one side has the new label, the batch is more rows of one product.
        left, right = (
            (0,) * (arg.ndim - len(labels)) + tuple(i + 1 if i >= 0 else i for i in labels)
            for arg, labels in zip(args, (node.params["left"], node.params["right"]), strict=True)
        )
        if args[0].ndim == node.args[0].ndim:
            # The compiler looks for the rows in the first side.
            return self(*reversed(args), left=right, right=left)
        return self(*args, left=left, right=right)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self.transpose_against(node, cotangent, index, node.args[1 - index])

    def transpose_against(self, node: Node, cotangent: Node, index: int, other: Node) -> Node:
        """Return what `transpose` does, with `other` in place of the other argument."""
        sides = node.params["left"], node.params["right"]
        return contract_as(cotangent, range(node.ndim), other, sides[1 - index], sides[index])


def _matmul_by_blocks(a: Array, b: Array) -> Array:
    terms = a.shape[-1]
    wide = accumulator(a.dtype, terms)
    # Unlike its product of matrices, BLAS's product with a vector doesn't split the sum further.
    inner = wide if 1 in (a.shape[-2], b.shape[-1]) else a.dtype
    total = np.zeros((*a.shape[:-1], b.shape[-1]), wide)
    for start in range(0, terms, _BLOCK):
        block = slice(start, start + _BLOCK)
        total += np.matmul(a[..., block], b[..., block, :], dtype=inner)
    return total.astype(a.dtype)


def _groups(left: Axes, right: Axes) -> tuple[list[int], list[int], list[int], list[int]]:
    """Sort the labels as a stack of matrix products has them: stack, rows, summed, columns."""
    batch = sorted(i for i in left if i >= 0 and i in right)
    summed = [label for label in left if label < 0]
    return batch, sorted(set(left) - set(right)), summed, sorted(set(right) - set(left))


def _spread(x: Node, labels: Axes, type: Type) -> Node:
    """Lay `x` out along the result's axes. Its summed axes have size one."""
    ordered = permute(x, axes=tuple(sorted(range(x.ndim), key=labels.__getitem__)))
    shape = tuple(size if axis in labels else 1 for axis, size in enumerate(type.shape))
    return broadcast(reshape(ordered, shape=shape), shape=type.shape)


contract = Contract("contract")
