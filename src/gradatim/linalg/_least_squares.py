"""Systems of any shape and rank."""

from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.linalg._factors import svd, svdvals
from gradatim.linalg._matrices import adjoint, is_wide, matrices
from gradatim.linalg._systems import as_columns
from gradatim.ops.comparison import where
from gradatim.ops.creation import arange, eye
from gradatim.ops.norms import squared_magnitude
from gradatim.ops.operands import Operand, as_scalar, broadcasts, repeated
from gradatim.ops.reduction import sum

__all__ = ["lstsq", "matrix_rank", "pinv"]


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _tolerance(name: str, x: Tensor, rtol: Operand | None = None) -> Tensor:
    """Return a relative tolerance for each matrix. The default is the size of rounding errors."""
    real = np.finfo(x.dtype)
    if rtol is None:
        rtol = as_scalar(x.shape[-1 if is_wide(x) else -2], real.dtype) * float(real.eps)
    rtol = as_tensor(rtol, real.dtype).detach()
    if not broadcasts(rtol.shape, x.shape[:-2]):
        raise ValueError(f"{name}: rtol of shape {rtol.shape} doesn't fit the stack of {x.shape}.")
    return repeated(rtol, x.shape[:-2])


def _above(values: Tensor, rtol: Tensor) -> Tensor:
    return values > rtol[..., None] * values[..., :1]


def _truncated_inverse(x: Tensor, rtol: Tensor) -> Tensor:
    u, values, vh = svd(x, full_matrices=False)
    weights = where(_above(values, rtol), 1 / values, 0)
    return adjoint(vh) * weights[..., None, :] @ adjoint(u)


def _pseudoinverse(name: str, x: Tensor, rtol: Operand | None) -> Tensor:
    if is_wide(x):
        return adjoint(_pseudoinverse(name, adjoint(x), rtol))
    tolerance = _tolerance(name, x, rtol)
    result = emit(p.pinv, x, tolerance)
    if rtol is None:
        return result
    # The primitive's rule takes the values dropped for zeros. Where they are more than rounding
    # errors, only the singular vectors give the derivative. Elsewhere those may have none, so they
    # are taken of a harmless matrix.
    values = svdvals(x.detach())
    dropped = _above(values, _tolerance(name, x)) & ~_above(values, tolerance)
    truncates = dropped.any(-1)[..., None, None]
    rows, columns = x.shape[-2:]
    harmless = eye(rows, columns, dtype=x.dtype) * arange(1, columns + 1, dtype=values.dtype)
    return where(truncates, _truncated_inverse(where(truncates, x, harmless), tolerance), result)


@operator
def pinv(x: Tensor, /, *, rtol: Operand | None = None) -> Tensor:
    """Return the pseudoinverse. Singular values up to `rtol` of the largest count as zeros.

    Its derivatives are those at a constant rank.
    """
    return _pseudoinverse("pinv", matrices("pinv", x), rtol)


@operator
def matrix_rank(x: Tensor, /, *, rtol: Operand | None = None) -> Tensor:
    """Return how many singular values are above `rtol` of the largest."""
    x = matrices("matrix_rank", x)
    return sum(_above(svdvals(x), _tolerance("matrix_rank", x, rtol)), -1, dtype=dtypes.int64)


@operator
def lstsq(a: Tensor, b: Tensor, rcond: float | None = None) -> LstsqResult:
    """Return the shortest `x` that minimises the norm of `b - a @ x`, with NumPy's other results.

    `rcond` is the `rtol` of `pinv`. The sums of squared residuals are given at any rank.
    """
    b = as_tensor(b)
    a, columns = as_columns("lstsq", matrices("lstsq", a), b)
    if rcond is not None and rcond < 0:
        rcond = float(np.finfo(a.dtype).eps)
    inverse = _pseudoinverse("lstsq", a, rcond)
    x = inverse @ columns
    # A product with an inverse leaves a larger residual than it need. One more step removes it.
    x = x + inverse @ (columns - a @ x)
    residuals = sum(squared_magnitude(columns - a @ x), -2)
    solution = x[..., 0] if b.ndim == 1 else x
    return LstsqResult(solution, residuals, matrix_rank(a, rtol=rcond), svdvals(a))
