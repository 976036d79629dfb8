"""Reading and writing with square brackets."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.context import grad_enabled
from gradatim.core.conversion import as_tensor, scalar
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor, View
from gradatim.ir import BOOL, Shape
from gradatim.ops import keys
from gradatim.ops.comparison import where
from gradatim.ops.creation import asarray
from gradatim.ops.keys import Selection
from gradatim.ops.manipulation import along, astype, moveaxis, reshape
from gradatim.ops.operands import broadcast_shapes, broadcasts, cast, fitted, repeated
from gradatim.ops.selection import positions, taken


def _read_window(x: Tensor, chosen: Selection) -> Tensor:
    part = emit(p.reshape, emit(p.slice_, x, window=chosen.window), shape=chosen.shape)
    return fitted(part, chosen.required)


def _write_window(x: Tensor, chosen: Selection, value: Tensor, mask: Tensor) -> Tensor:
    """Return `x` with `value` in the window, where `mask` holds. Both broadcast to the window."""

    def placed(entries: Tensor) -> Tensor:
        part = fitted(repeated(entries, chosen.required), chosen.shape)
        return emit(
            p.pad, reshape(part, p.counts(chosen.window)), window=chosen.window, shape=x.shape
        )

    return where(placed(mask), placed(value), x)


def _flat_index(chosen: Selection) -> Tensor:
    """Return one index, into the axes that the arrays select along, merged."""
    shapes = [index.shape for index in chosen.arrays]
    try:
        shape = broadcast_shapes("", *shapes)
    except ValueError:
        raise IndexError(f"Index arrays of the shapes {shapes} don't broadcast.") from None
    flat = None
    for index, size in zip(chosen.arrays, chosen.sizes, strict=True):
        part = repeated(positions(index, size), shape)
        flat = part if flat is None else flat * size + part
    assert flat is not None
    return flat


@operator
def _checked_index(key: Any, shape: Shape) -> Tensor:
    """Check the indices of a key that selects nothing, which reading it has no need to."""
    return _flat_index(keys.selection(key, shape))


def _around(chosen: Selection) -> tuple[Shape, Shape, Shape]:
    """Return the sizes before the selected axes in the result, their own, and those after."""
    others = tuple(size for axis, size in enumerate(chosen.required) if axis not in chosen.axes)
    own = tuple(chosen.required[axis] for axis in chosen.axes)
    return others[: chosen.at], own, others[chosen.at :]


def _together(chosen: Selection) -> range:
    return range(chosen.at, chosen.at + len(chosen.axes))


@operator
def _getitem(x: Tensor, key: Any) -> Tensor:
    chosen = keys.selection(key, x.shape)
    part = _read_window(x, chosen)
    if not chosen.arrays:
        return part
    before, own, after = _around(chosen)
    merged = reshape(
        moveaxis(part, chosen.axes, _together(chosen)), (*before, math.prod(own), *after)
    )
    return taken(merged, _flat_index(chosen), chosen.at)


def _lined_up(value: Tensor, shape: Shape) -> Tensor:
    """Return `value` with as many axes as the entries of `shape` to which it is written."""
    sizes = value.shape
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    if not broadcasts(sizes, shape):
        raise ValueError(f"Can't write a value of shape {value.shape} to entries of shape {shape}.")
    return reshape(value, p.aligned(sizes, len(shape)))


def _last_written(entries: Tensor, last: Tensor, axis: int) -> Tensor:
    """Return, for each place, the one of `entries` that `last` names along `axis`, or zero."""
    # The places that nothing names read a zero in front, which is there even with no entries.
    count = entries.shape[axis]
    shape = p.resized(entries.shape, axis, count + 1)
    padded = emit(p.pad, entries, window=p.band(shape, axis, 1, count), shape=shape)
    return emit(p.gather, padded, along(last + 1, axis, len(shape)), axis=axis)


@operator
def _setitem(x: Tensor, key: Any, value: Tensor) -> Tensor:
    chosen, value = keys.selection(key, x.shape), cast(value, x.dtype)
    if not chosen.arrays:
        return _write_window(x, chosen, _lined_up(value, chosen.shape), scalar(True, BOOL))
    (before, own, after), at = _around(chosen), chosen.at
    # The value is `alike` if every selected place gets the same, and only has to broadcast.
    if chosen.arrays[0].dtype == BOOL:
        mask, value = chosen.arrays[0], _lined_up(value, (*before, 1, *after))
        alike = True
    else:
        index = _flat_index(chosen)
        value = _lined_up(value, (*before, *index.shape, *after))
        # Each place reads from the last entry that names it, so no other has a gradient.
        last = emit(p.last_write, reshape(index, index.size), size=math.prod(own))
        mask, alike = last >= 0, all(n == 1 for n in value.shape[at : at + index.ndim])
    lead, trail = value.shape[:at], value.shape[value.ndim - len(after) :]
    if not alike:
        entries = repeated(value, (*lead, *index.shape, *trail))
        value = _last_written(reshape(entries, (*lead, index.size, *trail)), last, at)
    value = reshape(value, (*lead, *((1,) * len(own) if alike else own), *trail))
    mask = reshape(mask, (*(1,) * len(before), *own, *(1,) * len(after)))
    value, mask = (moveaxis(y, _together(chosen), chosen.axes) for y in (value, mask))
    return _write_window(x, chosen, value, mask)


def _with_indices(items: list[Any]) -> tuple[Any, ...]:
    return tuple([keys.found(item) if keys.is_mask(item) else item for item in items])


def getitem(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`. A write to it goes through to `x`, unless it is a copy in NumPy too."""
    if not keys.is_plain(key):
        items = keys.items_of(key)
        if any(keys.is_array(item) and (item.ndim or keys.is_mask(item)) for item in items):
            key = _with_indices(items)
            result = _getitem(x, key)
            if result.size == 0:
                _checked_index(key, x.shape)
            return result
        # A tensor with no axes is an integer. The view keeps the value that it has now.
        key = tuple(as_tensor(i)._local()._alias() if keys.is_array(i) else i for i in items)
    result = _getitem(x, key)
    result._view = View(x, lambda x: _getitem(x, key), lambda x, new: _setitem(x, key, new))
    return result


def _key_to_write(x: Tensor, key: Any, value: Tensor) -> tuple[Any, ...]:
    """Keep a lone mask that gives every entry the same value: it needs no count of them."""
    items = keys.items_of(key)
    arrays = [item for item in items if keys.is_array(item)]
    if len(arrays) == 1 and keys.is_mask(arrays[0]) and arrays[0].size != 0:
        if value.ndim == 0:
            return tuple(items)
        if isinstance(arrays[0], Tensor):
            after = len(_around(keys.selection(tuple(items), x.shape))[2])
            if value.ndim <= after or value.shape[-1 - after] == 1:
                return tuple(items)
    return _with_indices(items)


def assign(x: Tensor, key: Any, value: Any) -> None:
    """Do `x[key] = value`. Where an index is repeated, the last write wins."""
    value = value if isinstance(value, Tensor) else asarray(value, dtype=x.dtype)
    if key is ... and value._type is x._type and not grad_enabled.get():
        # Values are immutable, and no history is kept, so the two can share one.
        _write(x, lambda old: value._local()._alias())
    else:
        key = key if keys.is_plain(key) else _key_to_write(x, key, value)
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
