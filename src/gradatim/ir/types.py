"""The type of a value: its shape and dtype."""

import math
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from gradatim.ir.limits import check_shape
from gradatim.ir.locks import Lock

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(bool)


class Type:
    """A shape and a dtype. `array_type` interns them, so that they are cheap dictionary keys."""

    __slots__ = ("__weakref__", "dtype", "inexact", "shape", "size")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)
        self.inexact = dtype.kind in "fc"

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return array_type, (self.shape, self.dtype)


_types: WeakValueDictionary[tuple[Shape, DType], Type] = WeakValueDictionary()
# A weak dictionary's `setdefault` isn't atomic, and types are compared by identity.
_interning = Lock()


def array_type(shape: Shape, dtype: DType) -> Type:
    """Return the one `Type` with this shape and dtype."""
    key = (shape, dtype)
    if known := _types.get(key):
        return known
    check_shape(shape)
    with _interning.held:
        return _types.setdefault(key, Type(shape, dtype))
