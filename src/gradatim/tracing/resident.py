"""Tensors whose values lie on another engine's device, until Python reads them.

Such a tensor takes a subclass of its own class, in which `_value` fetches. So the rest of the
library sees NumPy arrays only, and ordinary tensors pay nothing. A write makes it ordinary again.
"""

import functools
from collections.abc import Callable
from typing import Any

from gradatim.backends.engine import DeviceArray
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.tracing.trees import PLAIN_LEAVES

_SLOT = vars(Tensor)["_value"]
_read, _write = _SLOT.__get__, _SLOT.__set__


def _fetch(tensor: Tensor) -> Any:
    value = _read(tensor)
    return value.fetch() if type(value) is DeviceArray else value


def _replace(tensor: Tensor, value: Array) -> None:
    _write(tensor, value)
    tensor.__class__ = type(tensor).__bases__[0]


def _reduce(tensor: Tensor) -> Any:
    tensor._value = _fetch(tensor)
    return tensor.__reduce__()


@functools.cache
def _resident(kind: type) -> type[Tensor]:
    if vars(kind).get("__reduce__") is _reduce:
        return kind
    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__reduce__": _reduce,
        "_value": property(_fetch, _replace),
    }
    subclass = type(kind.__name__, (kind,), members)
    if kind in PLAIN_LEAVES:
        # Or a tensor that has moved would make a new kind of call.
        PLAIN_LEAVES.add(subclass)
    return subclass


def settle(tensor: Tensor, value: DeviceArray) -> None:
    """Give `tensor` a value that lies on a device."""
    kind: type = type(tensor)
    tensor.__class__ = _resident(kind)
    _write(tensor, value)


def on_device(tensor: Tensor, hold: Callable[[Any], DeviceArray]) -> DeviceArray:
    """Return the value of `tensor` on the device of `hold`, where it then stays."""
    value = _read(tensor)
    held = hold(value)
    if held is not value:
        settle(tensor, held)
    return held
