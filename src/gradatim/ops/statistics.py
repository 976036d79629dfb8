"""Measures of spread."""

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.axes import Axes, count, kept_shape, normal_axes
from gradatim.ops.comparison import where
from gradatim.ops.norms import scaled_down, squared_magnitude, unit
from gradatim.ops.operands import as_scalar, cast, floats
from gradatim.ops.reduction import max, mean, min, sum

__all__ = ["std", "var"]


def _freedom(name: str, x: Tensor, axis: Axes, correction: float, ddof: float) -> Tensor:
    if correction and ddof:
        raise ValueError(f"{name}: correction and ddof mean the same. Pass only one.")
    left = as_scalar(count(name, x, axis), dtypes.float64) - float(correction or ddof)
    return where(left > 0, left, 0)


def _variance(x: Tensor, axis: Axes, freedom: Tensor, keepdims: bool) -> Tensor:
    squares = sum(squared_magnitude(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return squares / cast(freedom, squares.dtype)


@operator
def var(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:
    """Return the variance over `axis`, or of all entries.

    It divides by the number of entries less `correction`, which NumPy calls `ddof`.
    """
    x = as_tensor(x)
    return _variance(x, axis, _freedom("var", x, axis, correction, ddof), keepdims)


def _about_the_mean(x: Tensor, axis: Axes, freedom: Tensor) -> Tensor:
    # Centred twice, equal entries give exactly zero, and not the root of a rounding error.
    centred = x - mean(x, axis, keepdims=True).detach()
    scale = unit(centred, axis)
    return emit(p.root, _variance(scaled_down(centred, scale), axis, freedom, True)) * scale


def _about_two_means(x: Tensor, axis: Axes, freedom: Tensor) -> Tensor:
    """Split the entries into high and low ones, and take the gap between the two out of the root.

    Beside an outlier the result is nearly linear in that gap. Its small curvature would otherwise
    be the difference of two large terms.
    """

    def total(terms: Tensor) -> Tensor:
        return sum(terms, axis, keepdims=True)

    top, bottom = (extreme(x.detach(), axis, keepdims=True) for extreme in (max, min))
    scale, high = unit(top / 2 - bottom / 2, ()), x - bottom > top - x
    offsets = scaled_down(x - where(high, top, bottom), scale)
    entries, highs = as_scalar(count("std", x, axis), x.dtype), total(cast(high, x.dtype))
    upper = total(where(high, offsets, 0)) / where(highs == 0, 1, highs)
    lower = total(where(high, 0, offsets)) / (entries - highs)
    span = where(scale > 1, (top / 2 - bottom / 2) / scale * 2, (top - bottom) / scale)
    gap = where(highs == 0, 1, span + (upper - lower))
    within = total(squared_magnitude(offsets - where(high, upper, lower))) / (gap * gap)
    between = highs * (entries - highs) / entries
    return emit(p.root, (between + within) / cast(freedom, x.dtype)) * gap * scale


@operator
def std(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:
    """Return the standard deviation over `axis`, or of all entries.

    `correction` is that of `var`. Where all entries are equal, its first derivative is zero
    and the higher ones are NaN.
    """
    x = floats(x)
    freedom = _freedom("std", x, axis, correction, ddof)
    plain = x.dtype.kind == "c" or count("std", x, axis) == 0
    spread = (_about_the_mean if plain else _about_two_means)(x, axis, freedom)
    axes = normal_axes("std", axis, x.ndim)
    return emit(p.reshape, spread, shape=kept_shape(x.shape, axes, keepdims))
