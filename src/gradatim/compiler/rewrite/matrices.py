"""Functions of small matrices, written with routines that share one factorisation.

    solve(a, b)       →  lu_solve(lu(a), b)
    solve(a.mT, c)    →  lu_solve_transposed(lu(a), c)
    slogdet(a)        →  lu_sign(lu(a)), lu_log(lu(a))

Nodes are interned, so `lu(a)` is one node for a value and for all its derivatives.
"""

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import COPY
from gradatim.compiler.codegen.kernels import cofactors, elimination, jacobi
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.ir import Node
from gradatim.primitives.linalg.algebra import distinct, times, transposed

# The code for a matrix grows as the square of its size.
_LARGEST_ELIMINATED = 16
# The code for a derivative of a determinant grows fourfold with each order.
_HIGHEST_ORDER = 5
_LARGEST_ROTATED = 3


def _beyond(largest: int, node: Node) -> str | None:
    """Return why the matrices of `node` have no native code, if they have none."""
    rows, columns = node.args[0].shape[-2:]
    fits = rows == columns and 0 < columns <= largest
    return None if fits else f"native code takes square matrices up to {largest} × {largest}"


def beyond_elimination(node: Node) -> str | None:
    return _beyond(_LARGEST_ELIMINATED, node)


def beyond_rotations(node: Node) -> str | None:
    return _beyond(_LARGEST_ROTATED, node)


def beyond_cofactors(node: Node) -> str | None:
    if len(node.args) > _HIGHEST_ORDER:
        return f"native code takes {_HIGHEST_ORDER} derivatives of a determinant at most"
    return beyond_elimination(node)


def _factors(routine: Routine, a: Node) -> Node:
    """Apply `routine`, only once to a matrix that repeats along the stack."""
    factors = routine(distinct(a))
    return p.broadcast(factors, shape=(*a.shape[:-2], *factors.shape[-2:]))


def _own(view: Node) -> Node:
    """Copy a view of a routine's result. Were it an output, that would take a pass of its own."""
    return COPY(view)


def _is_transposed(a: Node) -> bool:
    return a.op is p.permute and a.params["axes"][-2] > a.params["axes"][-1]


def _lu(a: Node) -> Node:
    """Return the factors of `a`, or of the matrix whose transpose it is."""
    return _factors(elimination.LU, transposed(a) if _is_transposed(a) else a)


def solve(a: Node, b: Node) -> Node:
    row, lu = a.ndim - 2, _lu(a)
    # The columns of `b` are more axes of the stack.
    columns = p.permute(b, axes=(*range(row), *range(row + 1, b.ndim), row))
    lu = p.reshape(lu, shape=(*a.shape[:-2], *[1] * (b.ndim - row - 1), *lu.shape[-2:]))
    routine = elimination.LU_SOLVE_TRANSPOSED if _is_transposed(a) else elimination.LU_SOLVE
    x = routine(p.broadcast(lu, shape=(*columns.shape[:-1], *lu.shape[-2:])), columns)
    return _own(p.permute(x, axes=(*range(row), b.ndim - 1, *range(row, b.ndim - 1))))


def det(a: Node) -> Node:
    return elimination.LU_DET(_lu(a))


def _rows(x: Node, start: int, count: int) -> Node:
    return p.narrow(x, x.ndim - 2, start, count)


def adjugate(a: Node, *directions: Node) -> Node:
    n, frame = a.shape[-1], _factors(cofactors.DIAGONALISE, a)
    diagonal, x, y = (_rows(frame, block * n, n) for block in range(3))
    inner = cofactors.ADJUGATE_AT_DIAGONAL(diagonal, *[times(times(x, e), y) for e in directions])
    return times(times(y, inner), x)


def slogdet(a: Node) -> Node:
    return p.pack([elimination.LU_SIGN(_lu(a)), elimination.LU_LOG(_lu(a))])


def cholesky(a: Node) -> Node:
    return _factors(elimination.CHOLESKY, a)


def _last_row(factors: Node) -> Node:
    *stack, rows, n = factors.shape
    return _own(p.reshape(_rows(factors, rows - 1, 1), shape=(*stack, n)))


def eigvalsh(a: Node) -> Node:
    return _last_row(_factors(jacobi.EIGH, a))


def eigvecsh(a: Node) -> Node:
    return _own(_rows(_factors(jacobi.EIGH, a), 0, a.shape[-1]))


def svdvals(a: Node) -> Node:
    return _last_row(_factors(jacobi.SVD, a))


def svdvecs(a: Node) -> Node:
    n, factors = a.shape[-1], _factors(jacobi.SVD, a)
    return p.pack([_own(_rows(factors, start, n)) for start in (0, n)])
