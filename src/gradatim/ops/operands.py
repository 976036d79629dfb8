"""Broadcasting and promotion: how operands come to one shape and one dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, scalar, scalar_type
from gradatim.core.floats import TracedFloat
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Array, DType, Shape
from gradatim.ir.sizes import Size, may_equal, symbolic

Operand: TypeAlias = Tensor | Array | complex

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


def floats(x: Operand) -> Tensor:
    """Return `x` as real or complex floats, in the body of an operator. Integers are converted."""
    x = as_tensor(x)
    return cast(x, dtypes.inexact(x.dtype))


def promoted(*operands: Tensor) -> list[Tensor]:
    """Bring `operands` to one dtype, in the body of an operator."""
    dtype = dtypes.promote(*[x.dtype for x in operands])
    return [cast(x, dtype) for x in operands]


def aligned(name: str, *operands: Tensor, inexact: bool = False) -> list[Tensor]:
    """Bring `operands` to one dtype and one shape, in the body of an operator."""
    dtype = dtypes.promote(*[x.dtype for x in operands])
    shape = broadcast_shapes(name, *[x.shape for x in operands])
    dtype = dtypes.inexact(dtype) if inexact else dtype
    return [repeated(cast(x, dtype), shape) for x in operands]
