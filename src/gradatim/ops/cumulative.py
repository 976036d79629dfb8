"""Running sums and products, and differences."""

import functools
import itertools
import operator as python_operator
from typing import Any

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal, unguarded
from gradatim.ops.axes import Axes, count, kept_shape, normal_axes, normal_axis, part
from gradatim.ops.creation import full
from gradatim.ops.joining import concat
from gradatim.ops.manipulation import ravel
from gradatim.ops.operands import Operand, as_operands, floats, repeated
from gradatim.ops.reduction import accumulated, sum

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "prod", "trapezoid"]

# An axis up to this long is written out entry by entry, which the native tiles and Taylor mode
# take as plain arithmetic.
_LONGEST_WRITTEN_OUT = 32
_LONGEST_CHAIN = 8
#: The step that each scan repeats, and what it starts from.
_STEPS: dict[p.Primitive, tuple[p.Primitive, int]] = {
    p.cumulative_sum: (p.add, 0),
    p.cumulative_prod: (p.mul, 1),
}


def _scan(name: str, scan: p.Primitive, x: Tensor, axis: int | None, initial: bool) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: the shape {x.shape} has several axes. Name one with axis=.")
    x = x if x.ndim else ravel(x)
    axis = normal_axis(name, 0 if axis is None else axis, x.ndim)
    length, (step, start) = x.shape[axis], _STEPS[scan]
    pieces = [full(p.resized(x.shape, axis, 1), start, dtype=x.dtype)] if initial else []
    if unguarded(length) or not 0 < length <= _LONGEST_WRITTEN_OUT:
        pieces.append(emit(scan, x, axis=axis))
    else:
        entries = [part(x, axis, index) for index in range(length)]
        pieces += itertools.accumulate(entries, functools.partial(emit, step))
    return emit(p.concat, *pieces, axis=axis)


@operator
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along `axis`. With `include_initial`, a zero comes first."""
    x = accumulated(as_tensor(x), dtype)
    return _scan("cumulative_sum", p.cumulative_sum, x, axis, include_initial)


@operator
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the running product along `axis`. With `include_initial`, a one comes first."""
    x = accumulated(as_tensor(x), dtype)
    return _scan("cumulative_prod", p.cumulative_prod, x, axis, include_initial)


@operator
def cumsum(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return the running sum along `axis`, or of the flattened entries."""
    x = accumulated(as_tensor(x), dtype)
    return _scan("cumsum", p.cumulative_sum, ravel(x) if axis is None else x, axis, False)


@operator
def cumprod(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return the running product along `axis`, or of the flattened entries."""
    x = accumulated(as_tensor(x), dtype)
    return _scan("cumprod", p.cumulative_prod, ravel(x) if axis is None else x, axis, False)


def _product_along(x: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    if unguarded(length) or not length:
        return part(_scan("prod", p.cumulative_prod, x, axis, True), axis, length)
    leftovers: list[Tensor] = []
    while length > _LONGEST_CHAIN:
        if length % 2:
            leftovers.insert(0, part(x, axis, length - 1))
        length //= 2
        x = part(x, axis, 0, length, 2) * part(x, axis, 1, length, 2)
    entries = [part(x, axis, index) for index in range(length)]
    return functools.reduce(python_operator.mul, entries + leftovers)


@operator
def prod(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the product over `axis`, or of all entries. No derivative divides by an entry."""
    x = accumulated(as_tensor(x), dtype)
    axes = normal_axes("prod", axis, x.ndim)
    shape = kept_shape(x.shape, axes, keepdims)
    if len(axes) > 1:
        # One axis for all, so that entries are taken in the order in which they lie.
        others = [index for index in range(x.ndim) if index not in axes]
        merged = (*kept_shape(x.shape, axes, False), count("prod", x, axes))
        x = emit(p.reshape, emit(p.permute, x, axes=(*others, *sorted(axes))), shape=merged)
        axes = (len(others),)
    return emit(p.reshape, functools.reduce(_product_along, axes, x), shape=shape)


def _neighbours(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return all the entries but the last, and all but the first."""
    gaps = x.shape[axis] - 1
    return (x, x) if gaps == -1 else (part(x, axis, 0, gaps), part(x, axis, 1, gaps))


@operator
def diff(
    x: Tensor,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """Return the `n`-th differences along `axis`, once `prepend` and `append` are joined on."""
    x = as_tensor(x)
    axis = normal_axis("diff", axis, x.ndim)
    if n < 0:
        raise ValueError(f"diff: the order can't be negative, got {n}.")
    if n:
        pieces = as_operands(*[piece for piece in (prepend, x, append) if piece is not None])
        x = concat(
            [y if y.ndim else repeated(y, p.resized(x.shape, axis, 1)) for y in pieces], axis
        )
    if not unguarded(x.shape[axis]) and n >= x.shape[axis]:
        return part(x, axis, 0, 0)
    for _ in range(n):
        before, after = _neighbours(x, axis)
        x = emit(p.not_equal if x.dtype.kind == "b" else p.sub, after, before)
    return x


@operator
def trapezoid(y: Tensor, /, x: Tensor | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    """Return the trapezoid rule's integral along `axis`, for samples at `x`, or `dx` apart."""
    y = as_tensor(y)
    axis = normal_axis("trapezoid", axis, y.ndim) - y.ndim
    if x is not None:
        x = as_tensor(x)
        along = normal_axis("trapezoid", 0 if x.ndim == 1 else axis, x.ndim)
        if not may_equal(x.shape[along], y.shape[axis]):
            raise ValueError(f"trapezoid: {x.shape} needs a point for each sample of {y.shape}.")
        dx = diff(x, axis=along)
        if x.ndim == 1:
            dx = emit(p.reshape, dx, shape=(*dx.shape, *[1] * (-1 - axis)))
    before, after = _neighbours(floats(y), y.ndim + axis)
    return sum((before + after) * dx, axis) / 2
