"""Systems whose matrix is a band."""

from collections.abc import Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.ops.manipulation import moveaxis
from gradatim.ops.operands import broadcast_shapes, fitted, floats, promoted, repeated

__all__ = ["solve_banded"]


@operator
def solve_banded(l_and_u: Sequence[int], ab: Tensor, b: Tensor) -> Tensor:
    """Return the `x` with `A @ x = b`, where `A[i, j]` is `ab[u + i - j, j]`, as in SciPy.

    `l_and_u` counts the diagonals below and above the main one. `b` is one vector, or matrices
    whose stack broadcasts with that of `ab`.

    >>> gd.linalg.solve_banded((1, 0), [[2.0, 4.0], [1.0, 0.0]], [2.0, 9.0]).tolist()
    [1.0, 2.0]
    """
    counts = list(l_and_u) if isinstance(l_and_u, tuple | list) else []
    if len(counts) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in counts):
        raise ValueError(
            f"solve_banded: l_and_u must be two integers of at least 0, got {l_and_u!r}."
        )
    ab, b = map(floats, promoted(as_tensor(ab), as_tensor(b)))
    width = int(sum(counts)) + 1
    if ab.ndim < 2 or not may_equal(ab.shape[-2], width):
        raise ValueError(
            f"solve_banded: with l_and_u = {tuple(counts)}, ab must have a row for each of the "
            f"{width} diagonals, got the shape {ab.shape}."
        )
    size = ab.shape[-1]
    if not b.ndim or not may_equal(size, b.shape[max(b.ndim - 2, 0)]):
        raise ValueError(
            f"solve_banded: the shapes {ab.shape} and {b.shape} don't fit. b must be one vector, "
            "or matrices, with a row for each column of ab."
        )
    ab = fitted(ab, (*ab.shape[:-2], width, size))
    columns = b[:, None] if b.ndim == 1 else b
    columns = fitted(columns, (*columns.shape[:-2], size, columns.shape[-1]))
    if ab.ndim == 2:
        # One factorisation serves the whole stack of right-hand sides.
        x = emit(p.banded_solve, ab, moveaxis(columns, -2, 0), upper=int(counts[1]))
        x = moveaxis(x, 0, -2)
    else:
        stack = broadcast_shapes("solve_banded", ab.shape[:-2], columns.shape[:-2])
        whole = [repeated(x, (*stack, *x.shape[-2:])) for x in (ab, columns)]
        x = emit(p.banded_solve, *whole, upper=int(counts[1]))
    return x[..., 0] if b.ndim == 1 else x
