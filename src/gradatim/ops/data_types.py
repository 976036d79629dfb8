"""Questions about dtypes and about the namespace, and tensors from other libraries' arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradatim.core import dtypes
from gradatim.core.context import recorder
from gradatim.core.conversion import scalar_type, to_tensor
from gradatim.core.devices import CPU, check_device
from gradatim.core.subclasses import check_plain
from gradatim.core.tensor import Tensor
from gradatim.ir import DType
from gradatim.ops.operands import is_scalar

__all__ = ["can_cast", "finfo", "from_dlpack", "iinfo", "isdtype", "result_type"]


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating-point dtype, as Python's numbers, which widen no tensor."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's and PyTorch's name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def finfo(type: Any, /) -> FloatInfo:
    """Return the limits of a floating-point dtype or tensor, or of a complex one's parts."""
    dtype = _dtype_of(type)
    if dtype.kind not in "fc":
        raise ValueError(f"finfo: expected a floating-point dtype, got {dtype}. Use iinfo.")
    info = np.finfo(dtype)
    eps, largest, tiny = map(float, (info.eps, info.max, info.smallest_normal))
    return FloatInfo(info.bits, eps, largest, -largest, tiny, dtypes.real_of(dtype))


def iinfo(type: Any, /) -> IntegerInfo:
    """Return the limits of an integer dtype or tensor."""
    dtype = _dtype_of(type)
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo: expected an integer dtype, got {dtype}.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Return whether a dtype, or that of a tensor, promotes to the dtype `to`."""
    return bool(np.can_cast(_dtype_of(from_), dtypes.as_dtype(to)))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Return whether `dtype` is `kind`: a dtype, a name like "integral", or one of a tuple."""
    return np.isdtype(dtypes.as_dtype(dtype), kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype in which these tensors, dtypes and Python scalars combine."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: expected at least one tensor or dtype.")
    known = [_dtype_of(x) for x in arrays_and_dtypes if not is_scalar(x)]
    dtype = dtypes.promote(dtypes.bool, *known)
    for x in filter(is_scalar, arrays_and_dtypes):
        dtype = dtypes.with_scalar(dtype, scalar_type(x))
    return dtype


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Return a copy of another library's array, so that no write to it changes a saved value."""
    check_device("from_dlpack", device)
    if isinstance(x, Tensor):
        return x.copy() if copy else x
    if copy is False:
        raise BufferError(
            "from_dlpack: a tensor's value is immutable, so it can't share memory with an array "
            "that may be written to. Leave out copy=False."
        )
    check_plain(x)
    return to_tensor(np.from_dlpack(x, device=device))


class NamespaceInfo:
    """What `gd` supports, as the Array API standard asks it."""

    def capabilities(self) -> dict[str, Any]:
        """Return the optional features. In a trace, no shape can depend on values."""
        eager = recorder.get() is None
        return {"boolean indexing": eager, "data-dependent shapes": eager, "max dimensions": 64}

    def default_device(self) -> str:
        return CPU

    def devices(self) -> tuple[str, ...]:
        return (CPU,)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        check_device("default_dtypes", device)
        real = dtypes.get_default_dtype()
        return {
            "real floating": real,
            "complex floating": dtypes.complex_of(real),
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """Return the supported dtypes by name: all, or those that `isdtype` finds of `kind`."""
        check_device("dtypes", device)
        return {d.name: d for d in dtypes.SUPPORTED if kind is None or isdtype(d, kind)}
