"""Differential operators on rows: `u` is computed from `x`, and each row is one point.

`x` has the shape (rows, d), or is a sequence of d tensors of the shape (rows, 1). `u` has the
shape (rows,) or (rows, m, ...). The rows may lie on several axes, as in (functions, points, d).
The graph is kept, and the results can be differentiated again.
"""

from gradatim.calculus.operators import (
    curl,
    divergence,
    gradient,
    hessian,
    jacobian,
    laplacian,
    partial,
)

__all__ = ["curl", "divergence", "gradient", "hessian", "jacobian", "laplacian", "partial"]
