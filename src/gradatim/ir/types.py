"""The type of a value: its shape and dtype."""

import math
from collections.abc import Iterable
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

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return array_type, (self.shape, self.dtype)


class TupleType(Type):
    """The type of a primitive's several results. It has no axes and no entries of its own."""

    __slots__ = ("parts",)

    def __init__(self, parts: tuple[Type, ...]) -> None:
        super().__init__((), np.dtype(object))
        self.parts = parts
        self.size = sum(part.size for part in parts)
        self.inexact = any(part.inexact for part in parts)

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.parts))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple_type, (self.parts,)


_tuples: WeakValueDictionary[tuple[Type, ...], TupleType] = WeakValueDictionary()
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


def tuple_type(parts: Iterable[Type]) -> TupleType:
    """Return the one `TupleType` with these parts."""
    key = tuple(parts)
    with _interning.held:
        return _tuples.setdefault(key, TupleType(key))
