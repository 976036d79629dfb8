"""New tensors."""

from collections.abc import Sequence
from typing import Any, cast as python_cast

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, from_array
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import Size, symbolic
from gradatim.ops.arithmetic import positive
from gradatim.ops.manipulation import broadcast_to, reshape
from gradatim.ops.operands import Operand, as_scalar, normal_shape

__all__ = [
    "arange",
    "asarray",
    "eye",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def asarray(obj: Any, /, *, dtype: Any = None, copy: bool | None = None) -> Tensor:
    """Return `obj` as a tensor. A tensor keeps its gradient, even with `copy=True`."""
    if type(obj) is Size:
        return as_scalar(obj, dtypes.int64 if dtype is None else dtypes.as_dtype(dtype))
    tensor = as_tensor(obj, dtype)
    if copy is False and tensor is not obj:
        raise ValueError("asarray: this conversion needs a copy. Leave out copy=False.")
    return positive(tensor) if copy and tensor is obj else tensor


def full(shape: int | Sequence[int], fill_value: Operand, *, dtype: Any = None) -> Tensor:
    """Return a tensor that holds `fill_value` everywhere."""
    return broadcast_to(asarray(fill_value, dtype=dtype), normal_shape("full", shape))


def zeros(shape: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype=dtypes.float_or_default(dtype))


def ones(shape: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype=dtypes.float_or_default(dtype))


def full_like(x: Operand, /, fill_value: Operand, *, dtype: Any = None) -> Tensor:
    """Return a tensor like `x` that holds `fill_value` everywhere."""
    x = as_tensor(x)
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def zeros_like(x: Operand, /, *, dtype: Any = None) -> Tensor:
    """Return zeros with the shape and dtype of `x`."""
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Operand, /, *, dtype: Any = None) -> Tensor:
    """Return ones with the shape and dtype of `x`."""
    return full_like(x, 1, dtype=dtype)


@operator
def _arange(count: int) -> Tensor:
    return emit(p.iota, zeros((count,), p.INDEX))


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None
) -> Tensor:
    """Return the values from `start` up to `stop`, which is left out, `step` apart."""
    if symbolic((start, stop)):
        first, last = (0, start) if stop is None else (start, stop)
        return asarray(
            first + step * _arange(python_cast(int, (last - first) // step)), dtype=dtype
        )
    values = np.arange(start, stop, step)
    if dtype is None and values.dtype.kind != "f":
        dtype = values.dtype
    return from_array(values.astype(dtypes.float_or_default(dtype)))


def linspace(
    start: float, stop: float, /, num: int, *, dtype: Any = None, endpoint: bool = True
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`."""
    return from_array(np.linspace(start, stop, num, endpoint, dtype=dtypes.float_or_default(dtype)))


def eye(n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None) -> Tensor:
    """Return a matrix with ones on its `k`-th diagonal and zeros elsewhere."""
    if symbolic((n_rows, n_cols)):
        columns = arange(n_rows if n_cols is None else n_cols)
        ones = columns == reshape(arange(n_rows), (n_rows, 1)) + k
        return asarray(ones, dtype=dtypes.float_or_default(dtype))
    return from_array(np.eye(n_rows, n_cols, k, dtypes.float_or_default(dtype)))
