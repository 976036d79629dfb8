"""Linear algebra on stacks of matrices, which lie along the last two axes.

A matrix that has no inverse or no factor gives NaN or infinities, in every mode, and spoils no
other matrix of its stack.
"""

import typing as _typing

from gradatim.core import exports as _exports
from gradatim.linalg._banded import *
from gradatim.linalg._factors import *
from gradatim.linalg._functions import *
from gradatim.linalg._least_squares import *
from gradatim.linalg._norms import *
from gradatim.linalg._products import *
from gradatim.linalg._systems import *
from gradatim.ops.manipulation import matrix_transpose as matrix_transpose
from gradatim.ops.products import (
    cross as cross,
    matmul as matmul,
    tensordot as tensordot,
    vecdot as vecdot,
)

if not _typing.TYPE_CHECKING:
    __all__ = sorted(_exports.exported(globals()))
