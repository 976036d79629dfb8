"""The larger or smaller of two values. The one not chosen has no part in any derivative."""

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.operands import Operand, aligned, as_operands, binary, cast, is_scalar

__all__ = ["clip", "maximum", "minimum"]


@binary
def maximum(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the larger of `x1` and `x2`, or NaN. A tie shares the derivative equally."""
    return emit(p.maximum, *aligned("maximum", x1, x2))


@binary
def minimum(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the smaller of `x1` and `x2`, or NaN. A tie shares the derivative equally."""
    return emit(p.minimum, *aligned("minimum", x1, x2))


@operator
def _clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    for primitive, bound in ((p.at_least, low), (p.at_most, high)):
        if bound is not None:
            same_kind = bound.dtype.kind == x.dtype.kind
            x = emit(primitive, *aligned("clip", x, cast(bound, x.dtype) if same_kind else bound))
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
