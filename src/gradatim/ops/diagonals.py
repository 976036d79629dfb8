"""Diagonals, traces and triangles."""

import functools
import operator as python_operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor, from_array, scalar
from gradatim.core.layouts import Layout
from gradatim.core.links import ReadOnly
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.core.views import as_view
from gradatim.ir import Shape
from gradatim.ir.limits import MOST_ENTRIES, check_shape
from gradatim.ir.sizes import unguarded
from gradatim.ops.axes import integer, normal_axes, normal_shape, part
from gradatim.ops.comparison import where
from gradatim.ops.creation import arange
from gradatim.ops.manipulation import flatten, reshape
from gradatim.ops.operands import Operand
from gradatim.ops.reduction import accumulated

__all__ = ["diag", "diagonal", "trace", "tril", "tril_indices", "triu", "triu_indices"]

# Up to here each entry is a slice of its own. The planner then sees which entries of a Hessian
# are read, and carries their sum as one Laplacian.
_MOST_SINGLE_ENTRIES = 64


def _pieces(name: str, x: Tensor, offset: int, axis1: int, axis2: int) -> list[Tensor]:
    """Return the diagonal in pieces along a last axis, which replaces the two given."""
    if x.ndim < 2:
        raise ValueError(f"{name}: expected two axes or more, got the shape {x.shape}.")
    first, second = normal_axes(name, (axis1, axis2), x.ndim)
    offset = integer(name, "the offset", offset)
    top, left = max(-offset, 0), max(offset, 0)
    height, width = x.shape[first], x.shape[second]
    count = min(height - top, width - left) if offset or height != width else height
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    shape = [x.shape[axis] for axis in others]
    if not unguarded(count) and 0 < count <= _MOST_SINGLE_ENTRIES:
        entries = [part(part(x, first, top + i), second, left + i) for i in range(count)]
        return [emit(p.reshape, entry, shape=(*shape, 1)) for entry in entries]
    ordered = emit(p.permute, x, axes=(*others, first, second))
    flat = emit(p.reshape, ordered, shape=(*shape, height * width))
    count = count if unguarded(count) else max(count, 0)
    return [part(flat, len(shape), top * width + left, count, width + 1)]


@operator
def _diagonal(x: Tensor, offset: int, axis1: int, axis2: int) -> Tensor:
    pieces = _pieces("diagonal", x, offset, axis1, axis2)
    return emit(p.concat, *pieces, axis=pieces[0].ndim - 1)


@dataclass(slots=True)
class Diagonal(ReadOnly):
    offset: int
    axes: tuple[int, ...]
    count: int
    #: NumPy's `einsum` gives a diagonal that can be written to, and its `diagonal` doesn't.
    writable: bool = False

    def read(self, x: Tensor) -> Tensor:
        return _diagonal(x, self.offset, *self.axes)

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        if not self.writable:
            return ReadOnly.write(self, x, value)
        flat = flatten(x)
        flat[self.read(reshape(arange(x.size), x.shape))] = value
        return reshape(flat, x.shape)

    def layout(self, layout: Layout) -> Layout:
        down, right = (layout.strides[axis] for axis in self.axes)
        shape, strides = (
            [size for axis, size in enumerate(sizes) if axis not in self.axes]
            for sizes in layout[1:]
        )
        first = layout.moved(self.offset * (right if self.offset > 0 else -down))
        return Layout(
            first, (*shape, self.count), (*strides, 0 if self.count == 1 else down + right)
        )


def diagonal(x: Operand, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the entries `[i, i + offset]` of two axes, along a new last one: a read-only view."""
    x = as_tensor(x)
    result = _diagonal(x, offset, axis1, axis2)
    axes = normal_axes("diagonal", (axis1, axis2), x.ndim)
    return as_view(result, x, Diagonal(int(offset), axes, result.shape[-1]))


@operator
def trace(
    x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """Return the sum of the entries `[i, i + offset]` of two axes."""
    pieces = _pieces("trace", accumulated(as_tensor(x), dtype), offset, axis1, axis2)
    sums = [emit(p.reduce_sum, piece, axes=(piece.ndim - 1,)) for piece in pieces]
    return functools.reduce(python_operator.add, sums)


def diag(v: Operand, /, k: int = 0) -> Tensor:
    """Return the matrix with a vector on its `k`-th diagonal, or that diagonal of a matrix."""
    v, k = as_tensor(v), integer("diag", "k", k)
    if v.ndim not in (1, 2):
        raise ValueError(f"diag: expected a vector or a matrix, got the shape {v.shape}.")
    return diagonal(v, k) if v.ndim == 2 else _diag(v, k)


@operator
def _diag(v: Tensor, k: int) -> Tensor:
    side = v.size + abs(k)
    window = ((max(-k, 0) * side + max(k, 0), v.size, side + 1),)
    return reshape(emit(p.pad, v, window=window, shape=(side * side,)), (side, side))


def _diagonals(name: str, shape: Shape) -> Tensor:
    """Return the number of the diagonal that each entry of a matrix lies on."""
    if not shape:
        raise ValueError(f"{name}: expected a matrix or a stack of them, got no axes.")
    # As in NumPy, a vector stands for the square matrix that has it in every row.
    rows, columns = (shape * 2)[-2:]
    return arange(columns) - reshape(arange(rows), (rows, 1))


def _bound(name: str, k: int) -> int:
    """Return the number of a diagonal. Those beyond every matrix are all alike."""
    return min(max(integer(name, "k", k), -MOST_ENTRIES), MOST_ENTRIES)


@operator
def tril(x: Tensor, /, k: int = 0) -> Tensor:
    """Return `x` with zeros above the `k`-th diagonal of its last two axes."""
    x = as_tensor(x)
    return where(_diagonals("tril", x.shape) <= _bound("tril", k), x, scalar(0, x.dtype))


@operator
def triu(x: Tensor, /, k: int = 0) -> Tensor:
    """Return `x` with zeros below the `k`-th diagonal of its last two axes."""
    x = as_tensor(x)
    return where(_diagonals("triu", x.shape) >= _bound("triu", k), x, scalar(0, x.dtype))


def _triangle(find: Callable[..., Any], n: int, k: int, m: int | None) -> tuple[Tensor, ...]:
    rows, columns = normal_shape(find.__name__, (n, n if m is None else m))
    check_shape((rows, columns))
    found = find(rows, _bound(find.__name__, k), columns)
    return tuple(from_array(np.array(index, p.INDEX)) for index in found)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """Return the rows and columns, up to the `k`-th diagonal, of a matrix of shape (n, m)."""
    return _triangle(np.tril_indices, n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """Return the rows and columns, from the `k`-th diagonal on, of a matrix of shape (n, m)."""
    return _triangle(np.triu_indices, n, k, m)
