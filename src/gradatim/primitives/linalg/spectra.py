"""Eigenvalues, singular values and their vectors.

The values have primitives of their own, whose first derivatives stay finite where values are
repeated. The vectors have no derivative there, and their rules give NaN: dividing by a gap that
only rounding has made would give a finite number with no right digit.
"""

from typing import Any

import numpy as np

from gradatim.ir import Node
from gradatim.primitives.complex_parts import complex_dtype, real, real_dtype, to_complex
from gradatim.primitives.elementwise import add, mul, reciprocal, scale, sub
from gradatim.primitives.linalg.algebra import (
    adjoint,
    diagonal_of_product,
    hermitian,
    identity,
    in_each_row,
    largest_magnitude,
    magnitude,
    off_diagonal,
    resolution,
    times,
    transposed,
    undefined_where,
)
from gradatim.primitives.linalg.base import (
    Factorisation,
    MatrixFunction,
    spelled_adjoint,
    spelled_hermitian,
)
from gradatim.primitives.linalg.systems import inverse
from gradatim.primitives.logic import less, less_equal, logical_and
from gradatim.primitives.piecewise import minimum
from gradatim.primitives.structural import broadcast, full, reduce_sum, reshape
from gradatim.primitives.tuples import results


def _least_gap(values: Node, like: Node) -> Node:
    """Return the least difference of `values` that means something, for each entry of `like`."""
    largest = largest_magnitude(values)
    least = reshape(scale(largest, resolution(values)), shape=(*largest.shape, 1, 1))
    return broadcast(least, shape=like.shape)


def _gaps(values: Node, like: Node) -> Node:
    """Return the matrix of `values[j] - values[i]`."""
    row = in_each_row(values, like)
    return sub(row, transposed(row))


def _over(divisor: Node, least: Node) -> Node:
    return undefined_where(less_equal(magnitude(divisor), least), reciprocal(divisor))


def _over_off_diagonal(x: Node, divisor: Node, least: Node) -> Node:
    """Return `x / divisor` off the diagonal, and zeros on it."""
    return mul(off_diagonal(_over(add(off_diagonal(divisor), identity(x)), least)), x)


def _eigvalsh_rule(a: Node, values: Node, da: Node) -> Node:
    v = eigvecsh(a)
    return real(diagonal_of_product(adjoint(v), times(da, v)))


def _eigvecsh_rule(a: Node, v: Node, da: Node) -> Node:
    values, within = eigvalsh(a), times(adjoint(v), times(hermitian(da), v))
    return times(v, _over_off_diagonal(within, _gaps(values, v), _least_gap(values, v)))


def _conditions(v: Node) -> Node:
    """Return about how much each eigenvalue magnifies an error in the matrix."""
    return largest_magnitude(inverse(v))


def _least_gap_of_general(a: Node, v: Node) -> Node:
    least = _least_gap(largest_magnitude(a), v)
    conditions = in_each_row(_conditions(v), least)
    return mul(least, minimum(conditions, transposed(conditions)))


def _eigvals_rule(a: Node, values: Node, da: Node) -> Node:
    v = eigvecs(a)
    change = diagonal_of_product(inverse(v), times(to_complex(da), v))
    # A repeated eigenvalue that lacks eigenvectors moves as a root of the change, with no slope.
    close = off_diagonal(less_equal(magnitude(_gaps(values, v)), _least_gap_of_general(a, v)))
    conditions = _conditions(v)
    parallel = less(full(conditions.type, np.finfo(a.dtype).eps ** -0.25), conditions)
    return undefined_where(logical_and(reduce_sum(close, axes=(a.ndim - 1,)), parallel), change)


def _eigvecs_rule(a: Node, v: Node, da: Node) -> Node:
    within = times(inverse(v), times(to_complex(da), v))
    turn = _over_off_diagonal(within, _gaps(eigvals(a), v), _least_gap_of_general(a, v))
    dv = times(v, turn)
    # Each vector keeps its length.
    return sub(dv, mul(v, in_each_row(real(diagonal_of_product(adjoint(v), dv)), v)))


def _svdvals_rule(a: Node, values: Node, da: Node) -> Node:
    u, v = results(svdvecs(a))
    return real(diagonal_of_product(adjoint(u), times(da, v)))


def _svdvecs_rule(a: Node, u: Node, v: Node, da: Node) -> tuple[Node, Node]:
    values, moved = svdvals(a), times(da, v)
    within, least, row = times(adjoint(u), moved), _least_gap(values, v), in_each_row(values, v)
    symmetric, sums = hermitian(within), add(row, transposed(row))
    together, skew = _over_off_diagonal(symmetric, _gaps(values, v), least), sub(within, symmetric)
    is_complex = a.dtype.kind == "c"
    apart = mul(_over(sums, least), skew) if is_complex else _over_off_diagonal(skew, sums, least)
    du = times(u, add(together, apart))
    if a.shape[-2] != a.shape[-1]:
        over_values = _over(in_each_row(values, u), _least_gap(values, u))
        du = add(du, mul(sub(moved, times(u, within)), over_values))
    return du, times(v, sub(together, apart))


def _spelled_svdvecs(xp: Any, a: Any) -> Any:
    u, _, vh = xp.linalg.svd(a, full_matrices=False)
    return u, spelled_adjoint(xp, vh)


eigvalsh: MatrixFunction = MatrixFunction(
    "eigvalsh",
    lambda xp, a: xp.linalg.eigvalsh(spelled_hermitian(xp, a)),
    lambda m, n: (n,),
    _eigvalsh_rule,
    dtype=real_dtype,
)
eigvecsh: MatrixFunction = MatrixFunction(
    "eigvecsh",
    lambda xp, a: xp.linalg.eigh(spelled_hermitian(xp, a))[1],
    lambda m, n: (n, n),
    _eigvecsh_rule,
)
# Both come from the same routine, since the one for values alone may order them otherwise.
eigvals: MatrixFunction = MatrixFunction(
    "eigvals",
    lambda xp, a: xp.linalg.eig(a)[0],
    lambda m, n: (n,),
    _eigvals_rule,
    dtype=complex_dtype,
)
eigvecs: MatrixFunction = MatrixFunction(
    "eigvecs",
    lambda xp, a: xp.linalg.eig(a)[1],
    lambda m, n: (n, n),
    _eigvecs_rule,
    dtype=complex_dtype,
)
svdvals: MatrixFunction = MatrixFunction(
    "svdvals",
    lambda xp, a: xp.linalg.svdvals(a),
    lambda m, n: (n,),
    _svdvals_rule,
    form="tall",
    dtype=real_dtype,
)
#: The reduced U, and V.
svdvecs: Factorisation = Factorisation(
    "svdvecs",
    _spelled_svdvecs,
    lambda m, n, dtype: [((m, n), dtype), ((n, n), dtype)],
    _svdvecs_rule,
    form="tall",
)
