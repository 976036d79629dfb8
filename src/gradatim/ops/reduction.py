"""Sums, extremes and truth over axes."""

from typing import Any

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import DType
from gradatim.ops.arguments import ordered
from gradatim.ops.axes import Axes, count, kept_shape, normal_axes
from gradatim.ops.operands import cast

__all__ = ["all", "any", "max", "mean", "min", "sum"]


def accumulated(x: Tensor, dtype: Any) -> Tensor:
    """Convert `x` to the dtype in which it is summed or multiplied: small integers widen."""
    widened: dict[str, DType | str] = {"b": "int64", "i": "int64", "u": "uint64"}
    default = widened.get(x.dtype.kind, x.dtype)
    return cast(x, dtypes.as_dtype(default if dtype is None else dtype))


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
    x = ordered(name, x)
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


@operator
def any(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether some entry over `axis`, or some entry at all, is not zero."""
    return reduced("any", p.reduce_sum, cast(as_tensor(x), dtypes.bool), axis, keepdims)


@operator
def all(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every entry over `axis`, or every entry at all, is not zero."""
    zero = emit(p.logical_not, cast(as_tensor(x), dtypes.bool))
    return emit(p.logical_not, reduced("all", p.reduce_sum, zero, axis, keepdims))
