"""New tensors."""

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any, Literal

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, from_array, scalar
from gradatim.core.devices import check_device
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Array, DType, Shape
from gradatim.ir.limits import check_shape
from gradatim.ir.sizes import Size, symbolic, unguarded
from gradatim.ops.arguments import check_choice
from gradatim.ops.arithmetic import positive
from gradatim.ops.axes import has_negative, normal_shape
from gradatim.ops.comparison import where
from gradatim.ops.joining import concat
from gradatim.ops.manipulation import along, filled_with, reshape
from gradatim.ops.operands import Operand, aligned, as_operands, as_scalar, broadcast_shapes

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "identity",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    """Return `obj` as a tensor. A tensor keeps its gradient, even with `copy=True`."""
    check_device("asarray", device)
    if type(obj) is Size:
        return as_scalar(obj, dtypes.int64 if dtype is None else dtypes.as_dtype(dtype))
    tensor = as_tensor(obj, dtype)
    if copy is False and tensor is not obj:
        raise ValueError("asarray: this conversion needs a copy. Leave out copy=False.")
    return positive(tensor) if copy and tensor is obj else tensor


def _sizes(name: str, shape: int | Sequence[int]) -> Shape:
    sizes = normal_shape(name, shape)
    if has_negative(sizes):
        raise ValueError(f"{name}: the shape {sizes} has a negative size.")
    check_shape(sizes)
    return sizes


def full(
    shape: int | Sequence[int], fill_value: Operand, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """Return a tensor that holds `fill_value` everywhere."""
    check_device("full", device)
    return filled_with(asarray(fill_value, dtype=dtype), _sizes("full", shape))


def _filled(name: str, shape: int | Sequence[int], value: int, dtype: Any, device: Any) -> Tensor:
    check_device(name, device)
    return filled_with(scalar(value, dtypes.float_or_default(dtype)), _sizes(name, shape))


def zeros(shape: int | Sequence[int], dtype: Any = None, *, device: Any = None) -> Tensor:
    """Return a tensor of zeros."""
    return _filled("zeros", shape, 0, dtype, device)


def ones(shape: int | Sequence[int], dtype: Any = None, *, device: Any = None) -> Tensor:
    """Return a tensor of ones."""
    return _filled("ones", shape, 1, dtype, device)


def empty(shape: int | Sequence[int], dtype: Any = None, *, device: Any = None) -> Tensor:
    """Return a tensor to write to. It holds zeros, which cost nothing."""
    return _filled("empty", shape, 0, dtype, device)


def _like(name: str, x: Operand, value: Operand, dtype: Any, device: Any) -> Tensor:
    check_device(name, device)
    x = as_tensor(x)
    return full(x.shape, value, x.dtype if dtype is None else dtype)


def full_like(
    x: Operand, /, fill_value: Operand, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """Return a tensor like `x` that holds `fill_value` everywhere."""
    return _like("full_like", x, fill_value, dtype, device)


def zeros_like(x: Operand, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Return zeros with the shape and dtype of `x`."""
    return _like("zeros_like", x, 0, dtype, device)


def ones_like(x: Operand, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Return ones with the shape and dtype of `x`."""
    return _like("ones_like", x, 1, dtype, device)


def empty_like(x: Operand, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Return a tensor to write to, with the shape and dtype of `x`. It holds zeros."""
    return _like("empty_like", x, 0, dtype, device)


@operator
def computed(function: Any, sizes: Any, shape: Shape, dtype: DType) -> Tensor:
    """Return the constant `function(*sizes)`, which the host works out for each set of sizes."""
    from gradatim.compiler.rewrite.constants import COMPUTED  # It is slow to import.

    return emit(COMPUTED, function=function, sizes=sizes, shape=shape, dtype=dtype)


def _guarded(*numbers: Any) -> bool:
    """Whether these are plain numbers, and some of them symbols that guards can answer for."""
    plain = {int, float, Size}.issuperset(map(type, numbers))
    return plain and symbolic(numbers) and not unguarded(numbers)


@operator
def _arange(count: Any) -> Tensor:
    return emit(p.iota, zeros((count,), p.INDEX))


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """Return the values from `start` up to `stop`, which is left out, `step` apart."""
    check_device("arange", device)
    first, last = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ZeroDivisionError("arange: the step can't be zero.")
    if _guarded(first, last, step) and float not in map(type, (first, last, step)):
        length = (last - first) * (1 if step > 0 else -1)
        count: Any = (length + abs(step) - 1) // abs(step) if length > 0 else 0
        dtype = dtypes.as_dtype(p.INDEX if dtype is None else dtype)
        return computed(_counted, (first, last, step, dtype), (count,), dtype)
    first, last, step = map(_pinned, (first, last, step))
    if symbolic((first, last)):
        return asarray(first + step * _arange((last - first) // step), dtype=dtype)
    ends = [np.asarray(x)[()] if isinstance(x, Tensor) else x for x in (first, last, step)]
    return from_array(_counted(ends[0], ends[1], ends[2], dtype))


def _pinned(number: Any) -> Any:
    return int(number) if type(number) is Size and not unguarded(number) else number


def _counted(first: Any, last: Any, step: Any, dtype: Any) -> Array:
    ends = [first, last, step]
    length = (float(last) - float(first)) / float(step)
    check_shape([int(length)] if math.isfinite(length) else [])
    if all(isinstance(x, int | np.integer) for x in ends):
        # NumPy counts in floating point, and would be one out among large integers.
        count = len(range(*map(int, ends)))
        dtype = dtypes.as_dtype(p.INDEX if dtype is None else dtype)
        if dtype.kind in "iu":
            wrapped = [np.uint64(int(x) % 2**64) for x in ends]
            values = wrapped[0] + wrapped[2] * np.arange(count, dtype=np.uint64)
            return values.astype(dtype)
    return np.arange(*ends, dtype=np.float64).astype(dtypes.float_or_default(dtype))


@operator
def _linspace(start: Operand, stop: Operand, num: int, endpoint: bool) -> Tensor:
    first, last = aligned("linspace", *as_operands(start, stop), inexact=True)
    steps = num - 1 if endpoint else num
    if steps == 0 or num == 0:
        return filled_with(first, (num, *first.shape))
    counts = reshape(arange(steps, dtype=first.dtype), (steps, *(1,) * first.ndim))
    values = counts * ((last - first) / steps) + first
    if unguarded(num):
        # A single value is the start.
        last = where(asarray(num) == 1, first, last)
    return concat([values, reshape(last, (1, *last.shape))]) if endpoint else values


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`, which keep their gradients.

    If those have axes, the values lie along a new first one.
    """
    check_device("linspace", device)
    (num,) = _sizes("linspace", [num])
    if _guarded(start, stop, num):
        dtype = dtypes.float_or_default(dtype)
        return computed(_spaced, (start, stop, num, bool(endpoint), dtype), (num,), dtype)
    start, stop, num = map(_pinned, (start, stop, num))
    ends: Any = start, stop
    if symbolic(num) or not (isinstance(start, Number) and isinstance(stop, Number)):
        return asarray(_linspace(start, stop, num, bool(endpoint)), dtype=dtype)
    if dtype is None and any(map(np.iscomplexobj, ends)):
        dtype = as_tensor(1j).dtype
    return from_array(_spaced(start, stop, num, endpoint, dtypes.float_or_default(dtype)))


def _spaced(start: Any, stop: Any, num: int, endpoint: bool, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        values: Array = np.linspace(start, stop, num, endpoint, dtype=dtype)
    return values


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """Return a matrix with ones on its `k`-th diagonal and zeros elsewhere."""
    check_device("eye", device)
    rows, columns = _sizes("eye", (n_rows, n_rows if n_cols is None else n_cols))
    if _guarded(rows, columns, k):
        dtype = dtypes.float_or_default(dtype)
        return computed(np.eye, (rows, columns, k, dtype), (rows, columns), dtype)
    if symbolic((rows, columns)):
        ones = along(arange(columns), 1, 2) == along(arange(rows), 0, 2) + k
        return asarray(ones, dtype=dtypes.float_or_default(dtype))
    return from_array(np.eye(rows, columns, k, dtypes.float_or_default(dtype)))


def identity(n: int, dtype: Any = None) -> Tensor:
    """Return the identity matrix of side `n`."""
    return eye(n, dtype=dtype)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Return each of `arrays` repeated over the grid of them all.

    Array i runs along axis i, except that "xy" swaps the first two.
    """
    check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [along(as_tensor(x), axis, len(axes)) for x, axis in zip(arrays, axes, strict=True)]
    shape = broadcast_shapes("meshgrid", (), *[line.shape for line in lines])
    return tuple(filled_with(line, shape) for line in lines)
