"""Diagonals, products and powers."""

import operator as python_operator
from typing import Any

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.linalg._matrices import identity_like, matrices, stack_of
from gradatim.linalg._systems import inv
from gradatim.ops import diagonals, products
from gradatim.ops.comparison import where
from gradatim.primitives.closed_forms import whole_power

__all__ = ["diagonal", "expm", "matrix_power", "outer", "trace"]


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """Return the entries `[i, i + offset]` of each matrix."""
    return diagonals.diagonal(x, offset, -2, -1)


def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """Return the sum of the entries `[i, i + offset]` of each matrix."""
    return diagonals.trace(x, offset, -2, -1, dtype)


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the outer product of two vectors."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"outer: expected two vectors, got the shapes {x1.shape} and {x2.shape}.")
    return products.outer(x1, x2)


@operator
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Return the product of `n` copies of `x`, or of `-n` copies of its inverse."""
    x = stack_of("matrix_power", x, square=True)
    if not hasattr(n, "__index__"):
        raise TypeError(f"matrix_power: the exponent must be an integer, got {n!r}.")
    n = python_operator.index(n)
    if n == 0:
        # It still depends on `x`, with a derivative of zero.
        return where(False, x, identity_like(x))
    return whole_power(x if n > 0 else inv(x), abs(n), products.matmul)


@operator
def expm(x: Tensor, /) -> Tensor:
    """Return the exponential of each matrix."""
    return emit(p.expm, matrices("expm", x, square=True))
