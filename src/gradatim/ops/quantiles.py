"""The median and other quantiles."""

import math
from collections.abc import Callable

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ops.arguments import check_choice, real_floats
from gradatim.ops.axes import Axes, kept_shape, normal_axes
from gradatim.ops.comparison import isfinite, isnan, where
from gradatim.ops.creation import full
from gradatim.ops.manipulation import permute_dims
from gradatim.ops.operands import Operand, as_scalar, cast
from gradatim.ops.rounding import ceil, floor, round
from gradatim.ops.selection import take
from gradatim.ops.sorting import sort

__all__ = ["median", "quantile"]

#: From the place of a quantile in the sorted entries to the place that is read.
_METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda place: place,
    "lower": floor,
    "higher": ceil,
    "nearest": round,
    "midpoint": lambda place: (floor(place) + ceil(place)) / 2,
}


def _sorted_first(name: str, x: Tensor, axis: Axes) -> Tensor:
    """Merge the axes that are reduced into a first one, and sort along it."""
    axes = normal_axes(name, axis, x.ndim)
    lines = permute_dims(x, [*axes, *[a for a in range(x.ndim) if a not in axes]])
    size = math.prod(lines.shape[: len(axes)])
    return sort(lines.reshape(size, *lines.shape[len(axes) :]), axis=0)


@operator
def _quantile(x: Tensor, q: Tensor, name: str, axis: Axes, method: str, keepdims: bool) -> Tensor:
    x, q = real_floats(name, x), cast(real_floats(name, q), dtypes.float64)
    lines = _sorted_first(name, x, axis)
    shape = (*q.shape, *kept_shape(x.shape, normal_axes(name, axis, x.ndim), keepdims))
    if lines.shape[0] == 0:
        return full(shape, math.nan, dtype=x.dtype)
    last = as_scalar(lines.shape[0] - 1, dtypes.float64)
    place = _METHODS[method](q * last)
    # At q = 1 the slope is that of the last interval. An index past the end raises.
    start = where((place == last) & (last > 0), last - 1, floor(place))
    start = where((q >= 0) & (q <= 1), start, last + 1)
    low, high = (take(lines, cast(i, p.INDEX), axis=0) for i in (start, start + (last > 0)))
    share = cast(place - start, x.dtype).reshape(*q.shape, *[1] * (lines.ndim - 1))
    gap = high - low
    between = where(share < 0.5, low + share * gap, high - (1 - share) * gap)
    unbounded = where(share == 0, low, where(share == 1, high, (1 - share) * low + share * high))
    # NaN is sorted last.
    return where(isnan(lines[-1]), lines[-1], where(isfinite(gap), between, unbounded)).reshape(
        shape
    )


def quantile(
    x: Operand, q: Operand, /, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """Return the values below which the shares `q` of the entries lie. The axes of `q` come first.

    Between two entries, `method` is "linear", "lower", "higher", "nearest" or "midpoint".

    >>> gd.quantile([4.0, 0.0, 2.0], [0.25, 1]).tolist()
    [1.0, 4.0]
    """
    check_choice("quantile", "method", method, _METHODS)
    shares = as_tensor(q, dtypes.float64)
    if isinstance(q, int | float) or shares._home is None:
        known = np.asarray(q if shares._home else shares.numpy())
        if not np.all((known >= 0) & (known <= 1)):
            raise ValueError(f"quantile: q must be from 0 to 1, got {known}.")
    return _quantile(as_tensor(x), shares, "quantile", axis, method, keepdims)


@operator
def median(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the middle entry over `axis`, or the mean of the middle two.

    >>> gd.median([4.0, 0.0, 2.0, 9.0]).item()
    3.0
    """
    half = as_tensor(0.5, dtypes.float64)
    return _quantile(as_tensor(x), half, "median", axis, "linear", keepdims)
