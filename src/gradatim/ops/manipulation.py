"""Operators that rearrange entries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes, views
from gradatim.core.conversion import as_copy, as_tensor
from gradatim.core.devices import check_device
from gradatim.core.foreign import refuses_dim
from gradatim.core.layouts import Layout, contiguous
from gradatim.core.links import Link, ReadOnly
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.core.views import as_view
from gradatim.ir import Array, Shape
from gradatim.ir.sizes import unguarded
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
    if not copy and isinstance(x, Tensor) and x.dtype == dtypes.as_dtype(dtype):
        return as_tensor(x, dtype)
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


@dataclass(slots=True)
class Reshape(Link):
    shape: Shape

    def read(self, x: Tensor) -> Tensor:
        return _reshape(x, self.shape)

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        return _reshape(value, x.shape)

    def layout(self, layout: Layout) -> Layout:
        return layout.reshaped(self.shape) or contiguous(self.shape)._replace(offset=None)

    def of_array(self, array: Array, copy: bool | None) -> Array:
        return array.reshape(self.shape, copy=copy)


def _reshapes_in_place(x: Tensor, shape: Shape) -> bool:
    if p.squeezed(shape) == p.squeezed(x.shape):
        return True
    layout = views.layout(x._local())
    return layout is None or layout.reshaped(shape) is not None


def reshape(x: Operand, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """Return the entries of `x` in another shape. One size may be -1, for what remains.

    As in NumPy it is a view, unless `copy` is true or the order of a view's entries forbids it.
    """
    x = as_tensor(x)
    result = _reshape(x, shape)
    sizes = result._type.shape
    if not copy and (not (x._view or x._home) or _reshapes_in_place(x, sizes)):
        return as_view(result, x, Reshape(sizes))
    if copy is False:
        raise ValueError(f"reshape: this view needs a copy to get the shape {sizes}.")
    return as_copy(result)


def along(entries: Tensor, axis: int, ndim: int) -> Tensor:
    """Return `entries` in a line along `axis`, among `ndim` axes."""
    return reshape(entries, p.resized((1,) * ndim, axis, entries.size))


def axis_or_flat(name: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and `axis`, counted from the front. `None` stands for `x` flattened."""
    x = as_tensor(x)
    return (ravel(x), 0) if axis is None else (x, normal_axis(name, axis, x.ndim))


def ravel(x: Operand, /) -> Tensor:
    """Return the entries of `x` along one axis: a view, if they are adjacent and in order."""
    x = as_tensor(x)
    layout = views.layout(x._local())
    return reshape(x, x.size, copy=True if layout and not layout.is_contiguous() else None)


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


@dataclass(slots=True)
class Permute(Link):
    axes: tuple[int, ...]

    def read(self, x: Tensor) -> Tensor:
        return _permute_dims(x, self.axes)

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        return _permute_dims(value, sorted(range(x.ndim), key=lambda i: self.axes[i] % x.ndim))

    def layout(self, layout: Layout) -> Layout:
        shape, strides = (tuple(sizes[axis] for axis in self.axes) for sizes in layout[1:])
        return Layout(layout.offset, shape, strides)

    def of_array(self, array: Array, copy: bool | None) -> Array:
        return array.transpose(self.axes)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """Return `x` with its axes in the order `axes`."""
    x, order = as_tensor(x), tuple(axes)
    return as_view(_permute_dims(x, order), x, Permute(order))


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


@dataclass(slots=True)
class _Flip(Link):
    axes: tuple[int, ...]

    def read(self, x: Tensor) -> Tensor:
        return _flip(x, self.axes)

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        return _flip(value, self.axes)

    def layout(self, layout: Layout) -> Layout:
        _, shape, strides = layout
        first = layout.moved(sum((shape[axis] - 1) * strides[axis] for axis in self.axes))
        return Layout(
            first, shape, tuple(-s if a in self.axes else s for a, s in enumerate(strides))
        )

    def of_array(self, array: Array, copy: bool | None) -> Array:
        return np.flip(array, self.axes) if self.axes else array


@refuses_dim
def flip(x: Operand, /, axis: Axes = None) -> Tensor:
    """Return `x` with its entries reversed along `axis`, or along every axis."""
    x = as_tensor(x)
    result = _flip(x, tuple(axis) if isinstance(axis, Sequence) else axis)
    return as_view(result, x, _Flip(normal_axes("flip", axis, x.ndim)))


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
    shape = tuple([size for index, size in enumerate(x.shape) if index not in axes])
    if axis is None and unguarded(shape):
        return as_view(_squeeze_all(x, shape), x, Reshape(shape))
    return reshape(x, shape)


@operator
def _squeeze_all(x: Tensor, shape: Shape) -> Tensor:
    """A static program knows this operator by name, and checks that no size turns out to be 1."""
    return emit(p.reshape, x, shape=shape)


@operator
def _broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    x, sizes = as_tensor(x), normal_shape("broadcast_to", shape)
    if has_negative(sizes) or not broadcasts(x.shape, sizes):
        raise ValueError(f"broadcast_to: the shape {x.shape} doesn't broadcast to {sizes}.")
    return repeated(x, sizes)


#: `broadcast_to` as a copy.
filled_with = _broadcast_to


@dataclass(slots=True)
class _Broadcast(ReadOnly):
    shape: Shape

    def read(self, x: Tensor) -> Tensor:
        return _broadcast_to(x, self.shape)

    def layout(self, layout: Layout) -> Layout:
        new = len(self.shape) - len(layout.shape)
        return Layout(layout.offset, self.shape, (0,) * new + layout.strides)


def broadcast_to(x: Operand, /, shape: int | Sequence[int]) -> Tensor:
    """Return `x` repeated to fill `shape`, as a read-only view."""
    x = as_tensor(x)
    result = _broadcast_to(x, shape)
    return as_view(result, x, _Broadcast(result.shape))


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
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in tensors)
