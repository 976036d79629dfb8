"""Diagonals and traces."""

import functools
import operator as python_operator
from typing import Any

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import symbolic
from gradatim.ops.operands import normal_axes
from gradatim.ops.reduction import accumulated, part

__all__ = ["diagonal", "trace"]

# Up to here each entry is a slice of its own. The planner then sees which entries of a Hessian
# are read, and carries their sum as one Laplacian.
_MOST_SINGLE_ENTRIES = 64


def _pieces(name: str, x: Tensor, offset: int, axis1: int, axis2: int) -> list[Tensor]:
    """Return the diagonal in pieces along a last axis, which replaces the two given."""
    if x.ndim < 2:
        raise ValueError(f"{name}: expected two axes or more, got the shape {x.shape}.")
    first, second = normal_axes(name, (axis1, axis2), x.ndim)
    offset = python_operator.index(offset)
    top, left = max(-offset, 0), max(offset, 0)
    height, width = x.shape[first], x.shape[second]
    count = min(height - top, width - left) if offset or height != width else height
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    shape = [x.shape[axis] for axis in others]
    if not symbolic(count) and 0 < count <= _MOST_SINGLE_ENTRIES:
        entries = [part(part(x, first, top + i), second, left + i) for i in range(count)]
        return [emit(p.reshape, entry, shape=(*shape, 1)) for entry in entries]
    ordered = emit(p.permute, x, axes=(*others, first, second))
    flat = emit(p.reshape, ordered, shape=(*shape, height * width))
    count = count if symbolic(count) else max(count, 0)
    return [part(flat, len(shape), top * width + left, count, width + 1)]


@operator
def diagonal(x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the entries `[i, i + offset]` of two axes, along a new last axis."""
    pieces = _pieces("diagonal", as_tensor(x), offset, axis1, axis2)
    return emit(p.concat, *pieces, axis=pieces[0].ndim - 1)


@operator
def trace(
    x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """Return the sum of the entries `[i, i + offset]` of two axes."""
    pieces = _pieces("trace", accumulated(as_tensor(x), dtype), offset, axis1, axis2)
    sums = [emit(p.reduce_sum, piece, axes=(piece.ndim - 1,)) for piece in pieces]
    return functools.reduce(python_operator.add, sums)
