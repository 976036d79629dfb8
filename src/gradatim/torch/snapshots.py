"""What a real tensor held when a call was recorded.

Writes through `.data` or NumPy leave no mark on a tensor, so only its bytes can show them.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gradatim.torch.graph import Type

DTYPES: dict[Any, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "float32", "float64", "int32", "int64")
}
CPU = torch.device("cpu")
_ANY_LENGTH: Any = ctypes.c_char * 2**46


def as_array(tensor: Any) -> Any:
    """Return a NumPy view that doesn't keep `tensor` alive. `numpy()` would forbid resizing it."""
    dtype = DTYPES[tensor.dtype]
    if not (address := tensor.data_ptr()):
        return np.empty(tensor.shape, dtype)
    strides = None if tensor.is_contiguous() else [n * dtype.itemsize for n in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, _ANY_LENGTH.from_address(address), 0, strides)


def last_step(tensor: Any) -> Any:
    """Return `grad_fn`, or the error if it is a view that a write to its base has made invalid."""
    try:
        return tensor.grad_fn
    except RuntimeError as error:
        return error


class Snapshot:
    """Holds the tensor weakly, since one that has died needs no gradient, but keeps its memory."""

    #: Set once a later snapshot has seen other values, even if they have been put back since.
    outdated = False

    def __init__(self, tensor: Any, type: Type, earlier: Snapshot | None = None) -> None:
        self.tensor: Callable[[], Any] = weakref.ref(tensor)
        self.type = type
        self.version = tensor._version
        self._address = tensor.data_ptr()
        self.alias: Any
        self._view: Any
        if earlier:
            self.alias, self._view = earlier.alias, earlier._view
        else:
            self.alias = torch.detach(tensor)
            self._view = as_array(tensor) if type.device == CPU else None
        #: Bytes, or a tensor for a device other than the CPU.
        self._data = self.alias.clone() if self._view is None else self._view.tobytes()

    def has_same_layout(self, tensor: Any) -> bool:
        type = self.type
        return bool(
            tensor.data_ptr() == self._address
            and tensor.requires_grad is type.requires_grad
            and tensor.dtype is type.dtype
            and tensor.stride() == type.stride
            and tensor.shape == type.shape
        )

    def changed(self) -> bool:
        tensor, alias = self.tensor(), self.alias
        if self.outdated or alias._version != self.version:
            return True
        if tensor is not None and tensor.requires_grad is not self.type.requires_grad:
            return True
        if (alias if tensor is None else tensor).data_ptr() != self._address:
            return True
        view = self._view
        if view is None:
            return not torch.equal(_bits(self.alias), _bits(self._data))
        if view.flags.c_contiguous:
            return not self._data.startswith(view)
        return bool(self._data != view.tobytes())

    def content(self) -> Any:
        """Return the values as a read-only array, or for another device as a tensor."""
        view = self._view
        return self._data if view is None else np.ndarray(view.shape, view.dtype, self._data)

    def copy(self) -> Any:
        """Return a new leaf with the values."""
        tensor = self.type.empty()
        self._write(tensor)
        return tensor.requires_grad_(self.type.requires_grad)

    def _write(self, tensor: Any) -> None:
        content = self.content()
        source = content if self._view is None else torch.from_numpy(content.copy())
        _compact(tensor, tensor).copy_(_compact(source, tensor))

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Make the tensor what it was for the block, so that autograd sees the later writes."""
        alias, tensor = self.alias, self.tensor()
        tensor = alias if tensor is None else tensor
        memory = _compact(alias.data, alias)
        data, values, version = tensor.data, memory.clone(), alias._version
        requires_grad, leaf = tensor.requires_grad, tensor is not alias and not last_step(tensor)
        try:
            if leaf:
                _set_data(tensor, alias, self.type.requires_grad)
            self._write(alias.data)
            torch._C._autograd._unsafe_set_version_counter((alias,), (self.version,))
            yield
        finally:
            torch._C._autograd._unsafe_set_version_counter((alias,), (version,))
            memory.copy_(values)
            if leaf:
                _set_data(tensor, data, requires_grad)


def _set_data(leaf: Any, data: Any, requires_grad: bool) -> None:
    leaf.requires_grad = False
    leaf.data = data
    leaf.requires_grad = requires_grad


def _compact(tensor: Any, like: Any) -> Any:
    """Drop the repeats along the axes on which `like` is expanded, which can't be written to."""
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


def _bits(tensor: Any) -> Any:
    """Return a view in which NaN equals itself."""
    return tensor.view({4: torch.int32, 8: torch.int64}.get(tensor.itemsize, tensor.dtype))
