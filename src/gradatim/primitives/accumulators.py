"""The precision in which NumPy adds up many terms.

One float32 accumulator loses 1% of a million equal terms, and NumPy sums pairwise only along a
contiguous last axis.
"""

import numpy as np

from gradatim.ir import DType

# NumPy's own pairwise sum adds blocks of this many terms in turn.
_MOST_IN_SINGLE_PRECISION = 128
_WIDER: dict[DType, DType] = {
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}


def accumulator(dtype: DType, terms: int) -> DType:
    """Return the dtype in which to combine this many `terms`."""
    return _WIDER.get(dtype, dtype) if terms > _MOST_IN_SINGLE_PRECISION else dtype
