"""Memory for the results of native code, which is used again once they are freed.

The C library gives large blocks back to the system, and the page faults on fresh ones take longer
than most kernels do. So results come from a NumPy allocator (NEP 49) that keeps freed blocks. They
start on a cache line, and are otherwise ordinary arrays that own their data.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import math
import operator
import struct
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradatim.compiler.run.machine import (
    Source,
    function_address,
    immortal,
    modules_for,
    python_function,
)
from gradatim.compiler.target import host
from gradatim.ir import Array, DType, Shape

# The C library keeps smaller blocks itself, and larger ones lie mostly on huge pages.
_SMALLEST, _LARGEST = 32 * 2**10, 32 * 2**20
#: The most bytes that are kept idle.
MOST_IDLE = 256 * 2**20
#: Beyond this many idle bytes, a new block takes the place of idle ones.
SLACK = 32 * 2**20
# Positions in the table of NumPy's C API.
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306
# `PyDataMem_Handler`: a name and a version, then a context and four functions.
_NAME, _FUNCTIONS = struct.Struct("127sB"), struct.Struct("5P")
_CAPSULE = b"mem_handler"
# It is the allocator's only lock.
_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


def maker_for(shapes: Iterable[Shape], dtypes: Iterable[DType]) -> Callable[[], list[Array]]:
    """Return what makes an empty array of each of these types."""
    makers = [
        functools.partial(_reusing, np.empty, shape, dtype)
        if _is_kept(math.prod(shape) * dtype.itemsize)
        else functools.partial(np.empty, shape, dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    return lambda: [*map(operator.call, makers)]


def in_c_order(array: Array) -> Array:
    """Return `array`, or if need be a copy in C order."""
    return (
        _reusing(np.asarray, array, None, "C")
        if _is_kept(array.nbytes)
        else np.asarray(array, order="C")
    )


def _is_kept(size: int) -> bool:
    return _SMALLEST <= size <= _LARGEST and _HAS_GIL


def _reusing(make: Callable[..., Array], *args: object) -> Array:
    return _allocator().context.copy().run(make, *args)


class _Allocator(NamedTuple):
    #: NumPy uses the allocator only in this context, so no other array is affected.
    context: contextvars.Context
    #: Laid out as `%Cache` in allocator.ll.
    cache: Array


@functools.cache
def _allocator() -> _Allocator:
    source = Source(Path(__file__).with_name("allocator.ll").read_text(encoding="utf-8"))
    name = source.name(host())
    module = modules_for({name: source}, host())[name]
    functions = [module.address(name + end) for end in ("", "_calloc", "_realloc", "_free")]

    pointer, python, text = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    unwrap = python_function("PyCapsule_GetPointer", pointer, python, text)
    table = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    api = ctypes.cast(unwrap(table, None), ctypes.POINTER(pointer))
    system = unwrap(python.from_address(api[_DEFAULT_HANDLER]).value, _CAPSULE) + _NAME.size

    cache = np.zeros(9, np.uint64)
    ring = cache.ctypes.data
    copiers = map(function_address, (ctypes.memmove, ctypes.memset))
    cache[:] = ring, ring, 0, 0, SLACK, MOST_IDLE, system, *copiers
    handler = _NAME.pack(b"gradatim", 1) + _FUNCTIONS.pack(ring, *functions)
    capsule = python_function("PyCapsule_New", python, text, text, pointer)(handler, _CAPSULE, None)
    immortal((module, cache, handler, _CAPSULE))
    context = contextvars.Context()
    context.run(ctypes.PYFUNCTYPE(python, python)(api[_SET_HANDLER]), capsule)
    return _Allocator(context, cache)
