"""Finding entries: extremes, those that aren't zero, and places in a sorted table."""

from typing import Any, Literal

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, from_array
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import unguarded
from gradatim.ops import reduction
from gradatim.ops.arguments import check_choice, ordered
from gradatim.ops.axes import Axes, normal_axis
from gradatim.ops.comparison import where
from gradatim.ops.creation import arange
from gradatim.ops.known_values import values_of
from gradatim.ops.manipulation import along, ravel, reshape
from gradatim.ops.operands import Operand, as_operands, cast, promoted
from gradatim.ops.selection import take, taken

__all__ = ["argmax", "argmin", "count_nonzero", "isin", "nonzero", "searchsorted"]

# Up to here, comparing with every entry beats a search, and is plain elementwise work.
_LONGEST_SCANNED = 16


def _first_extreme(
    name: str, extreme: p.Reduction, x: Tensor, axis: int | None, keepdims: bool
) -> Tensor:
    x = ordered(name, x)
    if axis is None:
        first = _first_extreme(name, extreme, reshape(x, x.size), 0, False)
        return reshape(first, (1,) * x.ndim) if keepdims else first
    axis = normal_axis(name, axis, x.ndim)
    size = x.shape[axis]
    if size == 0:
        raise ValueError(f"{name}: the shape {x.shape} has no entries along axis {axis}.")
    wins = (x == reduction.reduced(name, extreme, x, axis, True)) | (x != x)
    candidates = where(wins, along(arange(size), axis, x.ndim), size)
    return reduction.reduced(name, p.reduce_min, candidates, axis, keepdims)


@operator
def argmax(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first largest entry, or NaN, along `axis` or in `x` flattened."""
    return _first_extreme("argmax", p.reduce_max, x, axis, keepdims)


@operator
def argmin(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first smallest entry, or NaN, along `axis` or in `x` flattened."""
    return _first_extreme("argmin", p.reduce_min, x, axis, keepdims)


@operator
def count_nonzero(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return how many entries over `axis`, or in all, are not zero."""
    flags = cast(cast(as_tensor(x), dtypes.bool), p.INDEX)
    return reduction.reduced("count_nonzero", p.reduce_sum, flags, axis, keepdims)


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """Return, for each axis, the indices of the entries that aren't zero. `x` can't be traced."""
    values = values_of(x, "nonzero")
    if values.ndim == 0:
        raise ValueError("nonzero: x has no axes to give indices for. Use atleast_1d first.")
    return tuple(from_array(np.array(index, p.INDEX)) for index in values.nonzero())


@operator
def searchsorted(
    x1: Tensor, x2: Operand, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> Tensor:
    """Return where each of `x2` would go in the vector `x1`, sorted already or by `sorter`."""
    table, values = (ordered("searchsorted", x) for x in as_operands(x1, x2))
    check_choice("searchsorted", "side", side, ("left", "right"))
    if table.ndim != 1:
        raise ValueError(f"searchsorted: x1 must have one axis, got the shape {table.shape}.")
    if sorter is not None:
        if (order := as_tensor(sorter)).shape != table.shape:
            raise ValueError(f"searchsorted: sorter {order.shape} must be like x1 {table.shape}.")
        table = take(table, order)
    search = p.search_left if side == "left" else p.search_right
    return emit(search, *promoted(table, values))


@operator
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Return whether each entry of `x1` is among those of `x2`, or with `invert` is not."""
    entries, table = promoted(*as_operands(x1, x2))
    table = ravel(table)
    if table.dtype.kind == "c" or unguarded(table.size) or table.size <= _LONGEST_SCANNED:
        found = reduction.any(reshape(entries, (*entries.shape, 1)) == table, -1)
    else:
        table = taken(table, emit(p.argsort, table), 0)
        found = take(table, searchsorted(table[:-1], entries)) == entries
    return ~found if invert else found
