"""Sums over axes."""

import math
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.operands import Axes, cast, normal_axes

__all__ = ["mean", "sum"]


@operator
def sum(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the sum over `axis`, or of all entries."""
    x = as_tensor(x)
    axes = tuple(sorted(normal_axes("sum", axis, x.ndim)))
    widened = {"b": dtypes.int64, "i": dtypes.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    total = emit(
        p.reduce_sum, cast(x, dtypes.as_dtype(widened if dtype is None else dtype)), axes=axes
    )
    if keepdims:
        return emit(
            p.reshape, total, shape=tuple(1 if i in axes else n for i, n in enumerate(x.shape))
        )
    return total


@operator
def mean(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean over `axis`, or of all entries."""
    x = as_tensor(x)
    count = math.prod(x.shape[index] for index in normal_axes("mean", axis, x.ndim))
    return sum(x, axis, dtype=dtypes.inexact(x.dtype), keepdims=keepdims) / count
