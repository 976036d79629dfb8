"""Broadcasting and promotion: how operands come to one shape and one dtype."""

from __future__ import annotations

import functools
import operator as python_operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, scalar, scalar_type
from gradatim.core.dispatch import Specialization, apply_to_one, apply_to_two, remember
from gradatim.core.operator import MOST_SIGNATURES, emit, operator, specialize
from gradatim.core.tensor import Tensor, TracedFloat
from gradatim.ir import Array, DType, Shape
from gradatim.ir.sizes import Size, may_equal, symbolic

Operand: TypeAlias = Tensor | Array | complex
Axes: TypeAlias = int | Sequence[int] | None

_SCALARS = (bool, int, float, complex, Size)


def is_scalar(x: Any) -> bool:
    """Whether `x` takes its dtype from what it is combined with."""
    return type(x) is TracedFloat or (isinstance(x, _SCALARS) and not isinstance(x, np.generic))


def as_operands(*operands: Any) -> list[Tensor]:
    """Return tensors for `operands`. A Python scalar never widens a tensor of its own kind."""
    tensors = [None if is_scalar(x) else as_tensor(x) for x in operands]
    known = [tensor.dtype for tensor in tensors if tensor is not None]
    if len(known) == len(tensors):
        return [tensor for tensor in tensors if tensor is not None]
    if known:
        dtype = known[0] if len(known) == 1 else dtypes.promote(*known)
    else:
        # Arithmetic on traced floats is Python's, in double precision.
        dtype = dtypes.float64 if TracedFloat in map(type, operands) else np.dtype(bool)
    for x, tensor in zip(operands, tensors, strict=True):
        if tensor is None:
            dtype = dtypes.with_scalar(dtype, scalar_type(x))
    return [as_scalar(x, dtype) if t is None else t for x, t in zip(operands, tensors, strict=True)]


def as_scalar(x: Any, dtype: DType) -> Tensor:
    """Return a tensor of `dtype` for a Python scalar, a traced float or a symbolic size."""
    if type(x) is Size:
        return _asarray(x, dtype)
    return as_tensor(x, dtype) if type(x) is TracedFloat else scalar(x, dtype)


@operator
def _asarray(size: Size, dtype: DType) -> Tensor:
    return emit(p.size, size=size, dtype=dtype)


def _elementwise(body: Callable[..., Tensor]) -> Callable[..., Specialization]:
    """Return a function that records `body` for the types of some tensors."""

    def record(cache: dict[Hashable, Specialization], key: Hashable, *args: Tensor) -> Any:
        name = body.__name__.lstrip("_")
        function = specialize(name, lambda *xs: [body(*xs)], [arg._type for arg in args])
        # A result that took the default dtype is right only until that changes.
        if any(arg._type.inexact for arg in args) or not function.types[0].inexact:
            remember(cache, key, function, MOST_SIGNATURES)
        return function

    return record


def unary(body: Callable[[Tensor], Tensor]) -> Callable[[Operand], Tensor]:
    """Declare an operator of one operand, which may be a scalar. Its calls cost the least."""
    cache: dict[Hashable, Specialization] = {}
    record = _elementwise(body)

    @functools.wraps(body)
    def call(x: Any, /) -> Tensor:
        if type(x) is not Tensor:
            x = as_scalar(x, dtypes.int64) if type(x) is Size else as_tensor(x)
        return apply_to_one(cache.get(x._type) or record(cache, x._type, x), x)

    return call


def binary(body: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Operand, Operand], Tensor]:
    """Declare an operator of two operands, either of which may be a scalar."""
    cache: dict[Hashable, Specialization] = {}
    record = _elementwise(body)

    @functools.wraps(body)
    def call(x1: Any, x2: Any, /) -> Tensor:
        if type(x1) is not Tensor or type(x2) is not Tensor:
            if type(x1) is Tensor and type(x2) in (float, int) and x1._type.inexact:
                x2 = scalar(x2, x1._type.dtype)
            elif type(x2) is Tensor and type(x1) in (float, int) and x2._type.inexact:
                x1 = scalar(x1, x2._type.dtype)
            else:
                x1, x2 = as_operands(x1, x2)
        key = (x1._type, x2._type)
        return apply_to_two(cache.get(key) or record(cache, key, x1, x2), x1, x2)

    return call


def common_size(sizes: Sequence[int]) -> int | None:
    """Return the size that stands for all of `sizes`, or `None` if they can't be equal."""
    chosen = min(sizes, key=symbolic)
    return chosen if all(may_equal(size, chosen) for size in sizes) else None


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """Require that `x` has `shape` once its symbols are known, in the body of an operator."""
    return x if x.shape == shape else emit(p.fit, x, shape=shape)


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`, or may once its symbols are known."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(a == 1 or may_equal(a, b) for a, b in pairs)


def repeated(x: Tensor, shape: Shape) -> Tensor:
    """Broadcast `x`, in the body of an operator. A symbolic size is never taken for a 1."""
    pairs = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    return emit(p.broadcast, fitted(x, tuple(1 if a == 1 else b for a, b in pairs)), shape=shape)


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    """Return the shape to which all of `shapes` broadcast."""
    ndim = max(map(len, shapes))
    result = []
    for sizes in zip(*[p.aligned(shape, ndim) for shape in shapes], strict=True):
        size = common_size([size for size in sizes if size != 1] or [1])
        if size is None:
            raise ValueError(
                f"{name}: the shapes {' and '.join(map(str, shapes))} don't broadcast. Counted "
                "from the last axis, sizes must be equal or 1."
            )
        result.append(size)
    return tuple(result)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Convert `x`, in the body of an operator."""
    dtypes.check_keeps_imaginary(x.dtype, dtype)
    if dtype.kind == "c" and x.dtype.kind != "c":
        # The transpose of a conversion is one too, which here would have to drop a part.
        x = cast(x, dtypes.real_of(dtype))
        return emit(p.complex_, x, repeated(scalar(0, x.dtype), x.shape))
    return emit(p.convert, x, dtype=dtype)


def aligned(name: str, *operands: Tensor, inexact: bool = False) -> list[Tensor]:
    """Bring `operands` to one dtype and one shape, in the body of an operator."""
    dtype = dtypes.promote(*[x.dtype for x in operands])
    shape = broadcast_shapes(name, *[x.shape for x in operands])
    dtype = dtypes.inexact(dtype) if inexact else dtype
    return [repeated(cast(x, dtype), shape) for x in operands]


def normal_axis(name: str, axis: int, ndim: int) -> int:
    """Return `axis` counted from the front."""
    axis = python_operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, name)
    return axis % ndim


def normal_axes(name: str, axis: Axes, ndim: int) -> tuple[int, ...]:
    """Return the axes that `axis` names, in the order given. `None` names all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(
        normal_axis(name, a, ndim) for a in (axis if isinstance(axis, Sequence) else [axis])
    )
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name}: an axis is repeated in {axis}.")
    return axes


def has_negative(shape: Shape) -> bool:
    """Whether a size is a number below zero. Symbolic ones are checked when they are known."""
    return any(not symbolic(size) and size < 0 for size in shape)


def normal_shape(name: str, shape: int | Sequence[int]) -> Shape:
    """Return `shape` as a tuple of Python integers and symbolic sizes."""
    sizes = shape if isinstance(shape, Sequence) else [shape]
    try:
        return tuple([size if symbolic(size) else python_operator.index(size) for size in sizes])
    except TypeError:
        raise TypeError(f"{name}: a shape is made of integers, got {shape!r}.") from None
