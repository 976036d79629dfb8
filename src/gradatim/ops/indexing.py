"""Reading and writing with integers, slices, `None` and the ellipsis."""

import operator as python_operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.context import grad_enabled
from gradatim.core.conversion import scalar
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor, View
from gradatim.ir import BOOL, Shape
from gradatim.ir.sizes import symbolic
from gradatim.ops.comparison import where
from gradatim.ops.creation import asarray
from gradatim.ops.manipulation import astype
from gradatim.ops.operands import broadcasts, cast, repeated

__all__: list[str] = []


def _position(index: Any, size: int) -> Any:
    if symbolic(index):
        return index
    return python_operator.index(index) + (size if index < 0 else 0)


def _span(item: slice, size: int) -> tuple[int, int, int]:
    if not symbolic((item.start, item.stop, size)):
        taken = range(*item.indices(size))
        return taken.start if taken else 0, len(taken), taken.step if len(taken) > 1 else 1
    # The ends can't be clipped to a size that isn't known, so the feed has to reach them.
    step = 1 if item.step is None else python_operator.index(item.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    first, last = (0, size) if step > 0 else (size - 1, -1)
    start = first if item.start is None else _position(item.start, size)
    stop = last if item.stop is None else _position(item.stop, size)
    length = (stop - start) * (1 if step > 0 else -1)
    count = length // abs(step) if symbolic(length) else len(range(0, length, abs(step)))
    return start, count, step


def _window(key: Any, shape: Shape) -> tuple[p.Window, Shape]:
    """Return the entries that `key` selects, and the shape that they have."""
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in items)
    gaps = [position for position, item in enumerate(items) if item is ...]
    if used > len(shape) or len(gaps) > 1:
        raise IndexError(f"Too many indices or ellipses in {key} for the shape {shape}.")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - used)
    window: list[tuple[int, int, int]] = []
    result = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        size = shape[len(window)]
        if isinstance(item, slice):
            window.append(_span(item, size))
            result.append(window[-1][1])
        elif symbolic(item):
            window.append((item, 1, 1))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not symbolic(size) and not -size <= item < size:
                raise IndexError(f"Index {item} is out of range for axis {len(window)} of {shape}.")
            window.append((_position(item, size), 1, 1))
        else:
            raise IndexError(
                f"An index must be an integer, a slice, None or ..., got {type(item).__name__}. "
                "To select by a condition, use gd.where."
            )
    return tuple(window), tuple(result)


@operator
def _getitem(x: Tensor, key: Any) -> Tensor:
    window, shape = _window(key, x.shape)
    return emit(p.reshape, emit(p.slice_, x, window=window), shape=shape)


@operator
def _setitem(x: Tensor, key: Any, value: Tensor) -> Tensor:
    window, shape = _window(key, x.shape)
    sizes = value.shape
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    if not broadcasts(sizes, shape):
        raise ValueError(f"Can't write a value of shape {value.shape} to entries of shape {shape}.")

    def placed(entries: Tensor) -> Tensor:
        part = emit(p.reshape, repeated(entries, shape), shape=p.counts(window))
        return emit(p.pad, part, window=window, shape=x.shape)

    return where(placed(scalar(True, BOOL)), placed(cast(value, x.dtype).reshape(sizes)), x)


def getitem(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`. A write to it goes through to `x`."""
    result = _getitem(x, key)
    result._view = View(x, lambda x: _getitem(x, key), lambda x, new: _setitem(x, key, new))
    return result


def assign(x: Tensor, key: Any, value: Any) -> None:
    """Do `x[key] = value`."""
    value = value if isinstance(value, Tensor) else asarray(value, dtype=x.dtype)
    if key is ... and value._type is x._type and not grad_enabled.get():
        # Values are immutable, and no history is kept, so the two can share one.
        _write(x, lambda old: value._local()._alias())
    else:
        _write(x, lambda old: _setitem(old, key, value))


def update(x: Tensor, function: Callable[[Tensor, Any], Tensor], other: Any) -> Tensor:
    """Do `x += other`, or its like."""

    def updated(old: Tensor) -> Tensor:
        new = function(old, other)
        if new.shape != old.shape:
            raise ValueError(f"The result ({new._type}) doesn't fit in place in {old._type}.")
        if not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise TypeError(f"The result ({new._type}) can't be stored in place in {old._type}.")
        return new if new.dtype == old.dtype else astype(new, old.dtype)

    _write(x, updated)
    return x


def _write(x: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Give `x` a new value, and so each tensor that it is a view of."""
    tensors, views = [x], []
    while view := tensors[-1]._view:
        tensors.append(view.base)
        views.append(view)
    tensors = [tensor._local() for tensor in tensors]
    root = tensors[-1]._step
    if root is not None and root.rule is None and grad_enabled.get():
        raise RuntimeError(
            f"Can't write to a leaf ({tensors[-1]._type}) that needs a gradient, as that would "
            "lose the leaf. Write inside gd.no_grad(), or compute a new tensor."
        )
    # The base may have changed since a view was taken, so each is read again.
    olds = [tensors[-1]]
    for view in reversed(views):
        olds.append(view.read(olds[-1]))
    news = [change(olds.pop())]
    for view in views:
        news.append(view.write(olds.pop(), news[-1]))
    for tensor, new in zip(tensors, news, strict=True):
        tensor._take(new)
