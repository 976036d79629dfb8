"""Reading and writing with integers, slices, `None` and the ellipsis."""

import operator as python_operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.context import grad_enabled
from gradatim.core.conversion import as_tensor, scalar
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor, View
from gradatim.ir import BOOL, Shape
from gradatim.ops.comparison import where
from gradatim.ops.manipulation import astype
from gradatim.ops.operands import cast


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
            taken = range(*item.indices(size))
            result.append(len(taken))
            window.append(
                (taken.start if taken else 0, len(taken), taken.step if len(taken) > 1 else 1)
            )
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not -size <= item < size:
                raise IndexError(f"Index {item} is out of range for axis {len(window)} of {shape}.")
            window.append((python_operator.index(item) % size, 1, 1))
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
    pairs = zip(reversed(sizes), reversed(shape), strict=False)
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in pairs):
        raise ValueError(f"Can't write a value of shape {value.shape} to entries of shape {shape}.")

    def placed(entries: Tensor) -> Tensor:
        part = emit(p.reshape, emit(p.broadcast, entries, shape=shape), shape=p.counts(window))
        return emit(p.pad, part, window=window, shape=x.shape)

    return where(placed(scalar(True, BOOL)), placed(cast(value, x.dtype).reshape(sizes)), x)


def getitem(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`. A write to it goes through to `x`."""
    result = _getitem(x, key)
    result._view = View(x, lambda x: _getitem(x, key), lambda x, new: _setitem(x, key, new))
    return result


def assign(x: Tensor, key: Any, value: Any) -> None:
    """Do `x[key] = value`."""
    value = value if isinstance(value, Tensor) else as_tensor(value, x.dtype)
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
