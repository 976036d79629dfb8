"""Norms of vectors.

Where a norm is zero its first derivative is zero, as in PyTorch, and the higher ones are NaN:
zeros would give its square a wrong curvature.
"""

import math

import numpy as np

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.axes import Axes, count, kept_shape, normal_axes
from gradatim.ops.comparison import logical_and, where
from gradatim.ops.operands import floats
from gradatim.ops.reduction import max, min, sum

# Between these, squares and their derivatives are far from overflow, and scaling would only round.
_LEAST_UNSCALED, _MOST_UNSCALED = 2.0**-6, 2.0**10


def squared_magnitude(x: Tensor) -> Tensor:
    """Return `abs(x) ** 2` with no kink at zero, in the body of an operator."""
    if x.dtype.kind != "c":
        return x * x
    return squared_magnitude(emit(p.real, x)) + squared_magnitude(emit(p.imag, x))


def kinked_at_zero(norm: Tensor) -> Tensor:
    """Return `norm`, with the derivatives that a norm has where it is zero."""
    return where(norm == 0, emit(p.root, norm), norm)


def unit(x: Tensor, axis: Axes, order: float = 2) -> Tensor:
    """Return a constant near the size of the entries that dominate a norm of `order`."""
    if count("norm", x, axis) == 0:
        return sum(abs(x.detach()), axis, keepdims=True) + 1
    size = (max if order > 0 else min)(abs(x.detach()), axis, keepdims=True)
    if order == 2:
        size = where(logical_and(size > _LEAST_UNSCALED, size < _MOST_UNSCALED), 1, size)
    # Its reciprocal has to be a normal number too.
    tiny = float(np.finfo(size.dtype).tiny)
    return where(
        size < tiny, where(size == 0, 1, size + tiny), where(size < 1 / tiny, size, 1 / tiny)
    )


def _powers(x: Tensor, order: float) -> Tensor:
    if order > 0 and order % 2 == 0:
        # These are smooth where an entry is zero, which a power of `abs` would hide.
        return squared_magnitude(x) ** int(order // 2)
    size = abs(x)
    return where(size == 0, emit(p.root, size), size**order) if 0 < order < 1 else size**order


def _with_axes_kept(name: str, x: Tensor, axes: tuple[int, ...], order: float) -> Tensor:
    if order == 0:
        return sum(x != 0, axes, dtype=np.finfo(x.dtype).dtype, keepdims=True)
    empty = count(name, x, axes) == 0
    if order == -math.inf and empty:
        raise ValueError(f"{name}: the shape {x.shape} has no entries along the axes {axes}.")
    if order == 1 or (empty and order > 0):
        return kinked_at_zero(sum(abs(x), axes, keepdims=True))
    if math.isinf(order):
        return kinked_at_zero((max if order > 0 else min)(abs(x), axes, keepdims=True))
    scale = unit(x, axes, order)
    total = sum(_powers(scaled_down(x, scale), order), axes, keepdims=True)
    if order == 2:
        return emit(p.root, total) * scale
    return where(total == 0, emit(p.root, total), total ** (1 / order)) * scale


def scaled_down(x: Tensor, scale: Tensor) -> Tensor:
    """Return `x / scale` for a real `scale`, with one division for each scale."""
    factor = 1 / scale
    if x.dtype.kind != "c":
        return x * factor
    # A complex product would make NaN of an infinite part.
    return emit(p.complex_, emit(p.real, x) * factor, emit(p.imag, x) * factor)


def norm_over(
    name: str, x: Tensor, axis: Axes, order: float | str, keepdims: bool = False
) -> Tensor:
    """Return the norm of the entries along `axis`, in the body of an operator."""
    if not isinstance(order, int | float | np.integer | np.floating) or math.isnan(order):
        raise ValueError(f"{name}: the order of a vector's norm is a number, got {order!r}.")
    axes = normal_axes(name, axis, x.ndim)
    norm = _with_axes_kept(name, floats(x), axes, float(order))
    return emit(p.reshape, norm, shape=kept_shape(x.shape, axes, keepdims))
