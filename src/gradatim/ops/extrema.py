"""The larger or smaller of two values. The one not chosen has no part in any derivative."""

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import applied, binary
from gradatim.ops.comparison import isnan, where
from gradatim.ops.operands import Operand, aligned, as_operands, cast, is_scalar

__all__ = ["clip", "fmax", "fmin", "maximum", "minimum", "nan_to_num"]


@binary
def maximum(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the larger of `x1` and `x2`, or NaN. A tie shares the derivative equally."""
    return applied("maximum", p.maximum, x1, x2)


@binary
def minimum(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the smaller of `x1` and `x2`, or NaN. A tie shares the derivative equally."""
    return applied("minimum", p.minimum, x1, x2)


@operator
def _clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    for primitive, bound in ((p.at_least, low), (p.at_most, high)):
        if bound is not None:
            same_kind = bound.dtype.kind == x.dtype.kind
            x = applied("clip", primitive, x, cast(bound, x.dtype) if same_kind else bound)
    return x


def _bound(x: Tensor, bound: Operand | None) -> Tensor | None:
    if bound is None:
        return None
    if type(bound) is int and x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        bound = min(max(bound, limits.min), limits.max)
    return as_operands(x, bound)[1] if is_scalar(bound) else as_tensor(bound)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Return `x`, kept between `min` and `max`. At a bound, the derivative goes to `x`."""
    x = as_tensor(x)
    return _clip(x, _bound(x, min), _bound(x, max))


def _ignoring_nan(name: str, primitive: p.Elementwise, x1: Tensor, x2: Tensor) -> Tensor:
    x1, x2 = aligned(name, x1, x2)
    return where(isnan(x2), x1, where(isnan(x1), x2, applied(name, primitive, x1, x2)))


@binary
def fmax(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the larger of `x1` and `x2`, ignoring NaN. A tie's derivative goes to `x1`."""
    return _ignoring_nan("fmax", p.at_least, x1, x2)


@binary
def fmin(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the smaller of `x1` and `x2`, ignoring NaN. A tie's derivative goes to `x1`."""
    return _ignoring_nan("fmin", p.at_most, x1, x2)


@operator
def _nan_to_num(x: Tensor, nan: float, posinf: float | None, neginf: float | None) -> Tensor:
    if x.dtype.kind == "c":
        parts = [_nan_to_num(emit(part, x), nan, posinf, neginf) for part in (p.real, p.imag)]
        return emit(p.complex_, *parts)
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    result = where(isnan(x), nan, x)
    result = where(x == np.inf, largest if posinf is None else posinf, result)
    return cast(where(x == -np.inf, -largest if neginf is None else neginf, result), x.dtype)


def nan_to_num(
    x: Operand, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, by default with zero and the largest finite numbers.

    What is replaced has no part in any derivative.
    """
    return _nan_to_num(as_tensor(x), nan, posinf, neginf)
