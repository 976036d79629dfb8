"""Norms of vectors and matrices."""

import math

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.linalg._factors import svdvals
from gradatim.linalg._matrices import matrices
from gradatim.ops.axes import Axes, kept_shape, normal_axes
from gradatim.ops.evenness import even_by_default
from gradatim.ops.manipulation import moveaxis
from gradatim.ops.norms import norm_over

__all__ = ["matrix_norm", "norm", "vector_norm"]

#: For each order, the norm that is taken of the singular values.
_OF_SINGULAR_VALUES = {"nuc": 1, 2: math.inf, -2: -math.inf}
#: For each order, the axis along which magnitudes are summed.
_SUMMED_AXES = {1: -2, -1: -2, math.inf: -1, -math.inf: -1}


@even_by_default
@operator
def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """Return the `ord`-norm over `axis`, or of all entries.

    It overflows or underflows only if the result does. Where it is zero its first derivative is
    zero, and the higher ones are NaN.
    """
    return norm_over("vector_norm", as_tensor(x), axis, ord, keepdims)


def _of_matrices(name: str, x: Tensor, order: float | str) -> Tensor:
    if order == "fro":
        return norm_over(name, x, (-2, -1), 2)
    if order in _OF_SINGULAR_VALUES:
        return norm_over(name, svdvals(x), -1, _OF_SINGULAR_VALUES[order])
    if isinstance(order, str) or order not in _SUMMED_AXES:
        raise ValueError(
            f"{name}: the order of a matrix's norm is 'fro', 'nuc', ±1, ±2 or ±inf, got {order!r}."
        )
    return norm_over(name, abs(x).sum(_SUMMED_AXES[order]), -1, math.copysign(math.inf, order))


@even_by_default
@operator
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Return the norm of each matrix. `ord` is "fro", "nuc", ±1, ±2 or ±inf."""
    result = _of_matrices("matrix_norm", matrices("matrix_norm", x), "fro" if ord is None else ord)
    return result[..., None, None] if keepdims else result


@even_by_default
@operator
def norm(
    x: Tensor, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """Return NumPy's `norm`: that of vectors over one axis, and that of matrices over two."""
    x = as_tensor(x)
    axes = normal_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return norm_over("norm", x, axes, 2 if ord is None else ord, keepdims)
    if len(axes) != 2 or ord is None:
        raise ValueError(f"norm: expected one or two axes, got axis {axis} of the shape {x.shape}.")
    result = _of_matrices("norm", matrices("norm", moveaxis(x, axes, (-2, -1))), ord)
    return emit(p.reshape, result, shape=kept_shape(x.shape, axes, keepdims))
