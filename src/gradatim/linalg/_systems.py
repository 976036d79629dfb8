"""Square systems and determinants."""

from typing import NamedTuple

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, emit_all, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.linalg._matrices import adjoint, identity_like, matrices
from gradatim.ops.arguments import check_choice
from gradatim.ops.diagonals import triu
from gradatim.ops.manipulation import flip, moveaxis
from gradatim.ops.operands import broadcast_shapes, fitted, promoted, repeated

__all__ = ["det", "inv", "slogdet", "solve", "solve_triangular"]


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def as_columns(name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `a` and `b` in one dtype, with a vector `b` as a matrix of one column."""
    if not b.ndim or not may_equal(a.shape[-2], b.shape[max(b.ndim - 2, 0)]):
        raise ValueError(
            f"{name}: the shapes {a.shape} and {b.shape} don't fit. The right-hand side must be "
            "one vector, or matrices, with as many rows as the first argument."
        )
    broadcast_shapes(name, a.shape[:-2], b.shape[:-2])
    a, columns = promoted(a, b[:, None] if b.ndim == 1 else b)
    return a, fitted(columns, (*columns.shape[:-2], a.shape[-2], columns.shape[-1]))


def _solved(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 2:
        # One factorisation serves the whole stack of right-hand sides.
        return moveaxis(emit(p.solve, a, moveaxis(b, -2, 0)), 0, -2)
    stack = broadcast_shapes("solve", a.shape[:-2], b.shape[:-2])
    return emit(p.solve, *[repeated(x, (*stack, *x.shape[-2:])) for x in (a, b)])


@operator
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the `x` with `x1 @ x = x2`. `x2` is one vector, or matrices whose stack broadcasts."""
    x2 = as_tensor(x2)
    x = _solved(*as_columns("solve", matrices("solve", x1, square=True), x2))
    return x[..., 0] if x2.ndim == 1 else x


@operator
def solve_triangular(
    a: Tensor, b: Tensor, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """Return what `solve` does for one triangle of `a`. The arguments are SciPy's."""
    a, b = matrices("solve_triangular", a, square=True), as_tensor(b)
    check_choice("solve_triangular", "trans", trans, (0, 1, 2, "N", "T", "C"))
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    a, columns = as_columns("solve_triangular", a, b)
    # On an upper triangle, elimination exchanges no rows and is plain substitution.
    if lower:
        a, columns = flip(a, axis=(-2, -1)), flip(columns, axis=-2)
    x = _solved(triu(a, 1) + identity_like(a) if unit_diagonal else triu(a), columns)
    x = flip(x, axis=-2) if lower else x
    return x[..., 0] if b.ndim == 1 else x


@operator
def inv(x: Tensor, /) -> Tensor:
    """Return the inverse."""
    x = matrices("inv", x, square=True)
    return _solved(x, identity_like(x))


@operator
def det(x: Tensor, /) -> Tensor:
    """Return the determinant. Its derivatives of every order hold at singular matrices too."""
    return emit(p.det, matrices("det", x, square=True))


@operator
def slogdet(x: Tensor, /) -> SlogdetResult:
    """Return the sign of the determinant, and the logarithm of its magnitude."""
    return SlogdetResult(*emit_all(p.slogdet, matrices("slogdet", x, square=True)))
