"""Linear algebra on stacks of matrices, which lie along the last two axes.

A matrix that has no inverse or no factor gives NaN or infinities, in every mode, and spoils no
other matrix of its stack.
"""

from gradatim.linalg._factors import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from gradatim.linalg._least_squares import lstsq, matrix_rank, pinv
from gradatim.linalg._norms import matrix_norm, norm, vector_norm
from gradatim.linalg._products import diagonal, expm, matrix_power, outer, trace
from gradatim.linalg._systems import det, inv, slogdet, solve, solve_triangular
from gradatim.ops.manipulation import matrix_transpose
from gradatim.ops.products import cross, matmul, tensordot, vecdot

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
