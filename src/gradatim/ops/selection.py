"""Taking and adding entries by index."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import symbolic
from gradatim.ops.arguments import ordered
from gradatim.ops.axes import has_negative, integer, normal_axis
from gradatim.ops.comparison import where
from gradatim.ops.manipulation import along, axis_or_flat, reshape
from gradatim.ops.operands import (
    Operand,
    broadcast_shapes,
    broadcasts,
    cast,
    common_size,
    fitted,
    repeated,
)

__all__ = [
    "index_add",
    "segment_max",
    "segment_sum",
    "take",
    "take_along_axis",
]

P = ParamSpec("P")


def _names_bad_indices(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Put the operator's name in the error that a primitive raises for an index."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        try:
            return function(*args, **kwargs)
        except IndexError as error:
            if type(error) is not IndexError:
                raise
            raise IndexError(f"{function.__name__}: {error}") from None

    return call


def positions(index: Any, size: int) -> Tensor:
    """Return checked indices into an axis of `size`, in the body of an operator."""
    index = as_tensor(index)
    # An empty list has no dtype of its own.
    index = cast(index, p.INDEX) if index.size == 0 else index
    if index.dtype.kind not in "iu":
        raise IndexError(f"Indices must be integers, got {index._type}. Convert them with astype.")
    return emit(p.position, index, size=size)


def unwrapped(index: Tensor) -> Tensor:
    """Push negative indices out of range, so that they raise in compiled code too."""
    index = cast(index, p.INDEX)
    return where(index < 0, index + p.REFUSED, index)


def taken(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Put the axes of checked indices in place of `axis`, in the body of an operator."""
    entries = emit(p.gather, x, along(index, axis, x.ndim), axis=axis)
    return reshape(entries, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def _require_integers(name: str, indices: Any) -> Tensor:
    index = as_tensor(indices)
    if index.dtype.kind not in "iu" and index.size != 0:
        raise TypeError(f"{name}: the indices must be integers, got {index._type}.")
    return index


@_names_bad_indices
@operator
def take(x: Tensor, indices: Any, /, axis: int | None = None) -> Tensor:
    """Return the entries at `indices` along `axis`, or of `x` flattened."""
    x, axis = axis_or_flat("take", x, axis)
    return taken(x, positions(_require_integers("take", indices), x.shape[axis]), axis)


@_names_bad_indices
@operator
def take_along_axis(x: Tensor, indices: Any, /, axis: int | None = -1) -> Tensor:
    """Return, for each line of `x` along `axis`, the entries that its line of `indices` names."""
    index = as_tensor(indices)
    x, axis = axis_or_flat("take_along_axis", x, axis)
    if index.ndim != x.ndim:
        raise ValueError(
            f"take_along_axis: the indices {index.shape} need as many axes as x {x.shape}."
        )
    try:
        others = broadcast_shapes("", *[p.resized(y.shape, axis, 1) for y in (x, index)])
    except ValueError:
        raise IndexError(
            f"The shapes {x.shape} and {index.shape} must broadcast, except along axis {axis}."
        ) from None
    sizes = tuple(1 if own == 1 else size for own, size in zip(index.shape, others, strict=True))
    index = repeated(positions(index, x.shape[axis]), p.resized(sizes, axis, index.shape[axis]))
    return emit(p.gather, repeated(x, p.resized(others, axis, x.shape[axis])), index, axis=axis)


@_names_bad_indices
@operator
def index_add(
    x: Tensor, /, axis: int, index: Any, source: Operand, *, alpha: Operand = 1
) -> Tensor:
    """Return `x` with `alpha * source` added at `index` along `axis`. Repeated indices add up."""
    x, index = as_tensor(x), _require_integers("index_add", index)
    axis = normal_axis("index_add", axis, x.ndim)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    terms = as_tensor(source, x.dtype if isinstance(source, float) and x._type.inexact else None)
    terms = terms if type(alpha) is int and alpha == 1 else terms * alpha
    if not np.can_cast(terms.dtype, x.dtype, "same_kind"):
        raise TypeError(f"index_add: {terms._type} can't be added to {x._type} in its dtype.")
    if index.ndim == 0 and terms.ndim == x.ndim:
        shape = p.resized(x.shape, axis, 1)
    if not broadcasts(terms.shape, shape):
        raise ValueError(f"index_add: the source {terms.shape} doesn't broadcast to {shape}.")
    terms = reshape(repeated(cast(terms, x.dtype), shape), p.resized(x.shape, axis, index.size))
    places = along(positions(index, x.shape[axis]), axis, x.ndim)
    return x + emit(p.scatter_add, terms, places, axis=axis, size=x.shape[axis])


def _by_segment(name: str, primitive: p.Primitive, values: Tensor, index: Any, n: int) -> Tensor:
    index, n = _require_integers(name, index), n if symbolic(n) else integer(name, "n", n)
    if has_negative((n,)):
        raise ValueError(f"{name}: the number of segments must not be negative, got {n}.")
    lengths = [*values.shape[:1], *index.shape]
    rows = common_size(lengths) if values.ndim and index.ndim == 1 else None
    if rows is None:
        raise ValueError(
            f"{name}: the index {index.shape} must have one entry for each row of the values "
            f"{values.shape}."
        )
    values, index = fitted(values, (rows, *values.shape[1:])), fitted(index, (rows,))
    places = along(positions(unwrapped(index), n), 0, values.ndim)
    return emit(primitive, values, places, axis=0, size=n)


@_names_bad_indices
@operator
def segment_sum(values: Tensor, index: Any, n: int) -> Tensor:
    """Return `n` rows, of which row k is the sum of the rows of `values` whose `index` is k.

    The indices may come in any order. One that is not from 0 to `n - 1` raises `IndexError`.

    >>> gd.segment_sum([1.0, 2.0, 4.0], [2, 0, 2], 3).tolist()
    [2.0, 0.0, 5.0]
    """
    values = as_tensor(values)
    # Booleans are counted, as in `sum`.
    values = cast(values, p.INDEX) if values.dtype.kind == "b" else values
    return _by_segment("segment_sum", p.scatter_add, values, index, n)


@_names_bad_indices
@operator
def segment_max(values: Tensor, index: Any, n: int) -> Tensor:
    """Return the maximum of each segment, as `segment_sum` returns its sum.

    An empty segment has `-inf`, or the least integer.

    >>> gd.segment_max([1.0, 2.0, 4.0], [2, 0, 2], 3).tolist()
    [2.0, -inf, 4.0]
    """
    return _by_segment("segment_max", p.scatter_max, ordered("segment_max", values), index, n)
