"""Factorisations.

Where values are repeated, their first derivatives are right for any function that treats them
alike. The higher ones, and those of the vectors, are NaN.
"""

from typing import Literal, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import from_array
from gradatim.core.operator import emit, emit_all, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import unguarded
from gradatim.linalg._matrices import adjoint, is_wide, matrices
from gradatim.ops.arguments import check_choice
from gradatim.ops.comparison import where
from gradatim.ops.creation import eye, zeros
from gradatim.ops.joining import concat
from gradatim.ops.norms import squared_magnitude

__all__ = ["cholesky", "eig", "eigh", "eigvals", "eigvalsh", "qr", "svd", "svdvals"]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _needs_fixed_phases(x: Tensor) -> bool:
    """LAPACK's complex phases can't be differentiated, and its signs differ from native code's."""
    rows, columns = x.shape[-2:]
    small = not unguarded((rows, columns)) and rows == columns and rows <= 3
    return x.dtype.kind == "c" or small


def _with_fixed_phases(vectors: Tensor) -> Tensor:
    """Make the largest entry of each column real and positive."""
    if 0 in vectors.shape[-2:]:
        return vectors
    sizes = squared_magnitude(vectors.detach())
    # Symmetry makes ties common. The first wins, whatever the rounding.
    sizes = sizes * from_array(np.linspace([1], [0.999], sizes.shape[-2], dtype=sizes.dtype))
    largest = where(sizes < sizes.max(-2, keepdims=True), 0, vectors).sum(-2, keepdims=True)
    if vectors.dtype.kind == "f":
        return vectors * emit(p.sign, largest.detach())
    return vectors * (emit(p.conj, largest) / emit(p.sqrt, squared_magnitude(largest)))


def _completed(q: Tensor) -> Tensor:
    """Add columns to the orthonormal `q` until it is square.

    They come from the block reflection that takes the first axes to `q`. So they are a smooth
    function of it, and for a QR factorisation they are LAPACK's.
    """
    rows, columns = q.shape[-2:]
    if rows == columns:
        return q
    signs = emit(p.reflection_signs, q[..., :columns, :])
    normals = q + eye(rows, columns, dtype=q.dtype) * signs
    top, bottom = adjoint(normals[..., :columns, :]), adjoint(q[..., columns:, :])
    axes = eye(rows, rows - columns, k=-columns, dtype=q.dtype)
    return concat([q, axes - normals @ emit(p.solve, top * signs, bottom)], axis=-1)


@operator
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangle `L` for which `L @ L.mT.conj()` is the Hermitian part of `x`."""
    lower = emit(p.cholesky, matrices("cholesky", x, square=True))
    return adjoint(lower) if upper else lower


@operator
def qr(x: Tensor, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Return orthonormal columns `Q` and an upper triangle `R` whose product is `x`."""
    check_choice("qr", "mode", mode, ("reduced", "complete"))
    x = matrices("qr", x)
    *stack, rows, columns = x.shape
    q, r = emit_all(p.qr, x[..., :rows] if is_wide(x) else x)
    if is_wide(x):
        return QRResult(q, concat([r, adjoint(q) @ x[..., rows:]], axis=-1))
    if mode == "reduced":
        return QRResult(q, r)
    below = zeros((*stack, rows - columns, columns), x.dtype)
    return QRResult(_completed(q), concat([r, below], axis=-2))


@operator
def eigvalsh(x: Tensor, /) -> Tensor:
    """Return the eigenvalues of the Hermitian part of `x`, in increasing order."""
    return emit(p.eigvalsh, matrices("eigvalsh", x, square=True))


@operator
def eigh(x: Tensor, /) -> EigResult:
    """Return what `eigvalsh` does, and orthonormal eigenvectors as columns."""
    x = matrices("eigh", x, square=True)
    v = emit(p.eigvecsh, x)
    return EigResult(emit(p.eigvalsh, x), _with_fixed_phases(v) if _needs_fixed_phases(x) else v)


@operator
def eigvals(x: Tensor, /) -> Tensor:
    """Return the eigenvalues, as complex numbers in no particular order."""
    return emit(p.eigvals, matrices("eigvals", x, square=True))


@operator
def eig(x: Tensor, /) -> EigResult:
    """Return what `eigvals` does, and right eigenvectors as columns of length one."""
    x = matrices("eig", x, square=True)
    return EigResult(emit(p.eigvals, x), _with_fixed_phases(emit(p.eigvecs, x)))


@operator
def svdvals(x: Tensor, /) -> Tensor:
    """Return the singular values, in decreasing order."""
    x = matrices("svdvals", x)
    return emit(p.svdvals, adjoint(x) if is_wide(x) else x)


@operator
def svd(x: Tensor, /, full_matrices: bool = True) -> SVDResult:
    """Return `U`, `S` and `Vh`: the singular vectors as columns, the values, and rows."""
    x = matrices("svd", x)
    tall = adjoint(x) if is_wide(x) else x
    long, short = emit_all(p.svdvecs, tall)
    if _needs_fixed_phases(x):
        # A column of each factor turns by the same phase.
        both, rows = _with_fixed_phases(concat([long, short], axis=-2)), tall.shape[-2]
        long, short = both[..., :rows, :], both[..., rows:, :]
    long = _completed(long) if full_matrices else long
    u, v = (short, long) if is_wide(x) else (long, short)
    return SVDResult(u, emit(p.svdvals, tall), adjoint(v))
