"""Dtypes, and how they combine. All promotion is decided here."""

import builtins
from typing import Any

import numpy as np

from gradatim.ir import BOOL, DType

__all__ = ["bool", "float32", "float64", "get_default_dtype", "int32", "int64", "set_default_dtype"]

bool: DType = BOOL
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SUPPORTED = {dtype: dtype for dtype in (BOOL, float32, float64, *map(np.dtype, _INTEGERS))}

_default_float = float64


def as_dtype(dtype: Any) -> DType:
    """Return the supported dtype that `dtype` names, in this machine's byte order."""
    found = SUPPORTED.get(np.dtype(dtype).newbyteorder("="))
    if found is None:
        raise TypeError(
            f"The dtype {np.dtype(dtype)} is not supported. "
            "Convert the data to float32, float64, an integer type or bool."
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


def with_scalar(dtype: DType, kind: type) -> DType:
    """Return the dtype of an array combined with a Python scalar of type `kind`."""
    if issubclass(kind, float):
        return inexact(dtype)
    return int64 if dtype == BOOL and kind is not builtins.bool else dtype


def promote(*dtypes: DType) -> DType:
    """Return the dtype in which arrays of these dtypes combine."""
    return as_dtype(np.result_type(*dtypes))
