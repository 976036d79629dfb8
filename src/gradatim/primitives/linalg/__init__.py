"""Functions of stacks of matrices, which lie along the last two axes.

Each factor is a primitive of the matrix itself, so none is a constant at the next order.
"""

from gradatim.primitives.linalg.factors import cholesky, qr, reflection_signs
from gradatim.primitives.linalg.series import adjugate, det, expm
from gradatim.primitives.linalg.spectra import (
    eigvals,
    eigvalsh,
    eigvecs,
    eigvecsh,
    svdvals,
    svdvecs,
)
from gradatim.primitives.linalg.systems import pinv, slogdet, solve

__all__ = [
    "adjugate",
    "cholesky",
    "det",
    "eigvals",
    "eigvalsh",
    "eigvecs",
    "eigvecsh",
    "expm",
    "pinv",
    "qr",
    "reflection_signs",
    "slogdet",
    "solve",
    "svdvals",
    "svdvecs",
]
