"""Measures of spread."""

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.axes import Axes, count
from gradatim.ops.comparison import where
from gradatim.ops.norms import scaled_down, squared_magnitude, unit
from gradatim.ops.operands import as_scalar, cast
from gradatim.ops.reduction import mean, sum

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
    x = as_tensor(x)
    freedom = _freedom("std", x, axis, correction, ddof)
    # Centred twice, equal entries give exactly zero, and not the root of a rounding error.
    centred = x - mean(x, axis, keepdims=True).detach()
    scale = unit(centred, axis)
    spread = emit(p.root, _variance(scaled_down(centred, scale), axis, freedom, keepdims))
    return spread * emit(p.reshape, scale, shape=spread.shape)
