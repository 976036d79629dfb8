"""Operators that rearrange entries."""

import math
from collections.abc import Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.devices import check_device
from gradatim.core.foreign import refuses_dim
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor, View
from gradatim.ir import Shape
from gradatim.ops import operands
from gradatim.ops.axes import Axes, has_negative, normal_axes, normal_axis, normal_shape
from gradatim.ops.operands import Operand, broadcasts, cast, repeated

__all__ = [
    "astype",
    "atleast_1d",
    "atleast_2d",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "expand_dims",
    "flatten",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "ravel",
    "reshape",
    "squeeze",
    "swapaxes",
    "transpose",
]


@operator
def _astype(x: Operand, dtype: Any) -> Tensor:
    return cast(x if isinstance(x, Tensor) else as_tensor(x), dtypes.as_dtype(dtype))


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """Return `x` converted to `dtype`. Between floating-point dtypes it keeps its gradient."""
    check_device("astype", device)
    if not copy and type(x) is Tensor and x.dtype == dtypes.as_dtype(dtype):
        return x
    return _astype(x, dtype)


@operator
def _reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    sizes = normal_shape("reshape", shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known != 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if has_negative(sizes) or math.prod(sizes) != x.size:
        raise ValueError(
            f"reshape: the {x.size} entries of {x.shape} don't make the shape {shape}."
        )
    return emit(p.reshape, x, shape=sizes)


def _reshaped_back(base: Tensor, value: Tensor) -> Tensor:
    return _reshape(value, base.shape)


def reshape(x: Operand, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """Return the entries of `x` in another shape. One size may be -1, for what remains.

    A write to the result goes through to `x`, unless `copy` is true.
    """
    base = as_tensor(x)
    result = _reshape(base, shape)
    if copy:
        return result
    sizes = result.shape
    result._view = View(base, lambda base: _reshape(base, sizes), _reshaped_back)
    return result


def along(entries: Tensor, axis: int, ndim: int) -> Tensor:
    """Return `entries` in a line along `axis`, among `ndim` axes."""
    return reshape(entries, p.resized((1,) * ndim, axis, entries.size))


def axis_or_flat(name: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and `axis`, counted from the front. `None` stands for `x` flattened."""
    x = as_tensor(x)
    return (ravel(x), 0) if axis is None else (x, normal_axis(name, axis, x.ndim))


def ravel(x: Operand, /) -> Tensor:
    """Return the entries of `x` along one axis."""
    x = as_tensor(x)
    return reshape(x, x.size)


def flatten(x: Operand, /) -> Tensor:
    """Return a copy of the entries of `x` along one axis."""
    x = as_tensor(x)
    return reshape(x, x.size, copy=True)


def _at_least(ndim: int, arrays: Sequence[Operand]) -> Any:
    results = [
        x if x.ndim >= ndim else reshape(x, p.aligned(x.shape, ndim))
        for x in map(as_tensor, arrays)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def atleast_1d(*arrays: Operand) -> Any:
    """Return each argument with at least one axis: a tensor for one, and otherwise a tuple."""
    return _at_least(1, arrays)


def atleast_2d(*arrays: Operand) -> Any:
    """Return each argument with at least two axes: a tensor for one, and otherwise a tuple."""
    return _at_least(2, arrays)


@operator
def _permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    order = normal_axes("permute_dims", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"permute_dims: {axes} doesn't name every axis of the shape {x.shape}.")
    return emit(p.permute, x, axes=order)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """Return `x` with its axes in the order `axes`."""
    base, order = as_tensor(x), tuple(axes)

    def write(base: Tensor, value: Tensor) -> Tensor:
        return _permute_dims(value, sorted(range(base.ndim), key=lambda i: order[i] % base.ndim))

    result = _permute_dims(base, order)
    result._view = View(base, lambda base: _permute_dims(base, order), write)
    return result


def matrix_transpose(x: Operand, /) -> Tensor:
    """Return `x` with its last two axes swapped."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: expected two axes or more, got the shape {x.shape}.")
    return permute_dims(x, (*range(x.ndim - 2), -1, -2))


def transpose(x: Operand, /, axes: Sequence[int] | None = None) -> Tensor:
    """Return `x` with its axes in the order `axes`, or reversed."""
    x = as_tensor(x)
    return x.T if axes is None else permute_dims(x, axes)


def swapaxes(x: Operand, /, axis1: int, axis2: int) -> Tensor:
    """Return `x` with two of its axes swapped."""
    x = as_tensor(x)
    a, b = (normal_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(
    x: Operand, /, source: int | Sequence[int], destination: int | Sequence[int]
) -> Tensor:
    """Return `x` with the axes `source` at `destination`. The others keep their order."""
    x = as_tensor(x)
    old, new = (normal_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(old) != len(new):
        raise ValueError(f"moveaxis: {source} and {destination} must name as many axes.")
    moved = dict(zip(new, old, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in old)
    return permute_dims(x, [moved[at] if at in moved else next(others) for at in range(x.ndim)])


@operator
def _flip(x: Tensor, axis: Axes) -> Tensor:
    axes = normal_axes("flip", axis, x.ndim)
    spans = [(n - 1, n, -1) if a in axes and n != 1 else (0, n, 1) for a, n in enumerate(x.shape)]
    return emit(p.slice_, x, window=tuple(spans))


@refuses_dim
def flip(x: Operand, /, axis: Axes = None) -> Tensor:
    """Return `x` with its entries reversed along `axis`, or along every axis."""
    base, axes = as_tensor(x), tuple(axis) if isinstance(axis, Sequence) else axis
    result = _flip(base, axes)
    result._view = View(base, lambda base: _flip(base, axes), lambda _, new: _flip(new, axes))
    return result


@refuses_dim
def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Return `x` with new axes of size one, at the positions `axis` of the result."""
    x = as_tensor(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, sizes = normal_axes("expand_dims", axis, ndim), iter(x.shape)
    return reshape(x, [1 if index in new else next(sizes) for index in range(ndim)])


@refuses_dim
def squeeze(x: Operand, /, axis: Axes = None) -> Tensor:
    """Return `x` without the axes `axis`, or without all its axes of size one."""
    x = as_tensor(x)
    axes = [a for a in normal_axes("squeeze", axis, x.ndim) if axis is not None or x.shape[a] == 1]
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"squeeze: axis {axis} of the shape {x.shape} doesn't have size one.")
    return reshape(x, [size for index, size in enumerate(x.shape) if index not in axes])


@operator
def broadcast_to(x: Tensor, /, shape: int | Sequence[int]) -> Tensor:
    """Return `x` repeated to fill `shape`."""
    x, sizes = as_tensor(x), normal_shape("broadcast_to", shape)
    if has_negative(sizes) or not broadcasts(x.shape, sizes):
        raise ValueError(f"broadcast_to: the shape {x.shape} doesn't broadcast to {sizes}.")
    return repeated(x, sizes)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Shape:
    """Return the shape to which all of `shapes` broadcast."""
    sizes = [normal_shape("broadcast_shapes", shape) for shape in shapes]
    if any(map(has_negative, sizes)):
        raise ValueError(f"broadcast_shapes: a size is negative in {shapes}.")
    return operands.broadcast_shapes("broadcast_shapes", (), *sizes)


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Return `arrays`, each repeated to the shape to which they all broadcast."""
    tensors = [as_tensor(x) for x in arrays]
    shape = operands.broadcast_shapes("broadcast_arrays", *[x.shape for x in tensors] or [()])
    return tuple(broadcast_to(x, shape) for x in tensors)
