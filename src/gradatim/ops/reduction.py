"""Sums, extremes and truth over axes."""

import math
from typing import Any

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import DType, Shape
from gradatim.ops.operands import Axes, cast, normal_axes

__all__ = ["all", "amax", "amin", "any", "max", "mean", "min", "sum"]


def accumulated(x: Tensor, dtype: Any) -> Tensor:
    """Convert `x` to the dtype in which it is summed or multiplied: small integers widen."""
    widened: dict[str, DType | str] = {"b": "int64", "i": "int64", "u": "uint64"}
    default = widened.get(x.dtype.kind, x.dtype)
    return cast(x, dtypes.as_dtype(default if dtype is None else dtype))


def part(x: Tensor, axis: int, start: int, count: int = 1, step: int = 1) -> Tensor:
    """Return `count` entries along `axis`, which is kept, in the body of an operator."""
    window = list(p.whole(x.shape))
    window[axis] = (start, count, step)
    return emit(p.slice_, x, window=tuple(window))


def count(name: str, x: Tensor, axis: Axes) -> int:
    """Return how many entries of `x` each result of a reduction over `axis` takes in."""
    return math.prod(x.shape[index] for index in normal_axes(name, axis, x.ndim))


def kept_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    """Return the shape that a reduction over `axes` leaves."""
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def reduced(name: str, primitive: p.Reduction, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Apply a reduction, in the body of an operator."""
    axes = tuple(sorted(normal_axes(name, axis, x.ndim)))
    return emit(p.reshape, emit(primitive, x, axes=axes), shape=kept_shape(x.shape, axes, keepdims))


@operator
def sum(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the sum over `axis`, or of all entries."""
    return reduced("sum", p.reduce_sum, accumulated(as_tensor(x), dtype), axis, keepdims)


@operator
def mean(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the mean over `axis`, or of all entries."""
    x = as_tensor(x)
    entries = count("mean", x, axis)
    dtype = dtypes.inexact(x.dtype) if dtype is None else dtypes.as_dtype(dtype)
    return cast(sum(x, axis, dtype=dtype, keepdims=keepdims) / entries, dtype)


def _extreme(name: str, primitive: p.Reduction, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: {x.dtype} has no order. Take abs or real first.")
    if isinstance(axis, Tensor | float):
        raise TypeError(
            f"{name}: the second argument is an axis, and must be an int. To compare two operands "
            f"entry by entry, use gd.{name}imum."
        )
    if count(name, x, axis) == 0:
        raise ValueError(f"{name}: the shape {x.shape} has no entries along axis {axis}.")
    return reduced(name, primitive, x, axis, keepdims)


@operator
def max(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest entry over `axis`, or of all. Ties share the gradient evenly."""
    return _extreme("max", p.reduce_max, as_tensor(x), axis, keepdims)


@operator
def min(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest entry over `axis`, or of all. Ties share the gradient evenly."""
    return _extreme("min", p.reduce_min, as_tensor(x), axis, keepdims)


def amax(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `max`, under NumPy's other name for it."""
    return max(x, axis, keepdims=keepdims)


def amin(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `min`, under NumPy's other name for it."""
    return min(x, axis, keepdims=keepdims)


@operator
def any(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether some entry over `axis`, or some entry at all, is not zero."""
    return reduced("any", p.reduce_sum, cast(as_tensor(x), dtypes.bool), axis, keepdims)


@operator
def all(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every entry over `axis`, or every entry at all, is not zero."""
    zero = emit(p.logical_not, cast(as_tensor(x), dtypes.bool))
    return emit(p.logical_not, reduced("all", p.reduce_sum, zero, axis, keepdims))
