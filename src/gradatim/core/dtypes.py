"""Dtypes, and how they combine. All promotion is decided here."""

import builtins
from typing import Any

import numpy as np

from gradatim.ir import BOOL, DType

__all__ = [
    "bool",
    "complex64",
    "complex128",
    "float32",
    "float64",
    "get_default_dtype",
    "int8",
    "int16",
    "int32",
    "int64",
    "set_default_dtype",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

bool: DType = BOOL
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

_INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
SUPPORTED = {dtype: dtype for dtype in (BOOL, *_INTEGERS, float32, float64, complex64, complex128)}

_default_float = float64


def as_dtype(dtype: Any) -> DType:
    """Return the supported dtype that `dtype` names, in this machine's byte order."""
    if isinstance(dtype, int):
        raise TypeError(f"Expected a dtype, got {dtype}. Give the sizes of a shape as one tuple.")
    found = SUPPORTED.get(np.dtype(dtype).newbyteorder("="))
    if found is None:
        raise TypeError(
            f"The dtype {np.dtype(dtype)} is not supported. "
            "Convert the data to float32, float64, complex64, complex128, an integer type or bool."
        )
    return found


def get_default_dtype() -> DType:
    """Return the dtype of Python floats, layers and random numbers."""
    return _default_float


def set_default_dtype(dtype: Any) -> None:
    """Set the dtype of Python floats, layers and random numbers: float32 or float64."""
    global _default_float
    if as_dtype(dtype).kind != "f":
        raise TypeError(f"set_default_dtype: expected float32 or float64, got {np.dtype(dtype)}.")
    _default_float = as_dtype(dtype)


def float_or_default(dtype: Any) -> DType:
    """Return the dtype that `dtype` names, or the default one for `None`."""
    return _default_float if dtype is None else as_dtype(dtype)


def inexact(dtype: DType) -> DType:
    """Return the dtype in which division or a transcendental function of `dtype` is computed."""
    return dtype if dtype.kind in "fc" else _default_float


def complex_of(dtype: DType) -> DType:
    """Return the complex dtype that has the precision of `inexact(dtype)`."""
    return promote(inexact(dtype), complex64)


def real_of(dtype: DType) -> DType:
    """Return the dtype of the parts of a complex dtype, and any other dtype as it is."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def check_keeps_imaginary(source: DType, target: DType) -> None:
    """Raise if a conversion between these dtypes would drop an imaginary part."""
    if source.kind == "c" and target.kind not in "cb":
        raise TypeError(
            f"Converting {source} to {target} would drop the imaginary part. "
            "Take gd.real or gd.abs first, if that is meant."
        )


def with_scalar(dtype: DType, kind: type) -> DType:
    """Return the dtype of an array combined with a Python scalar of type `kind`."""
    if issubclass(kind, float):
        return inexact(dtype)
    if issubclass(kind, complex):
        return complex_of(dtype)
    return int64 if dtype == BOOL and kind is not builtins.bool else dtype


def promote(*dtypes: DType) -> DType:
    """Return the dtype in which arrays of these dtypes combine."""
    return as_dtype(np.result_type(*dtypes))
