"""Reading and writing with square brackets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import windows
from gradatim.core.context import recorder
from gradatim.core.conversion import as_copy, as_tensor, scalar
from gradatim.core.dispatch import watching
from gradatim.core.layouts import Layout
from gradatim.core.links import Link, Path
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.core.views import as_view
from gradatim.ir import BOOL, Array, Shape
from gradatim.ops import keys
from gradatim.ops.comparison import where
from gradatim.ops.keys import Selection
from gradatim.ops.manipulation import along, moveaxis, reshape
from gradatim.ops.operands import broadcast_shapes, broadcasts, cast, fitted, repeated
from gradatim.ops.selection import positions, taken

# An operator's work grows with the whole tensor, so a window this many times smaller bypasses it.
_SMALL_SHARE = 16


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


def lined_up(value: Tensor, shape: Shape) -> Tensor:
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
        return _write_window(x, chosen, lined_up(value, chosen.shape), scalar(True, BOOL))
    (before, own, after), at = _around(chosen), chosen.at
    # The value is `alike` if every selected place gets the same, and only has to broadcast.
    if chosen.arrays[0].dtype == BOOL:
        mask, value = chosen.arrays[0], lined_up(value, (*before, 1, *after))
        alike = True
    else:
        index = _flat_index(chosen)
        value = lined_up(value, (*before, *index.shape, *after))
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


@dataclass(slots=True)
class Index(Link):
    """A key without arrays. In a trace, it may have integer tensors with no axes."""

    key: Any

    @property
    def items(self) -> tuple[Any, ...]:
        return self.key if type(self.key) is tuple else (self.key,)

    def read(self, x: Tensor) -> Tensor:
        return _getitem(x, self.key)

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        return _setitem(x, self.key, value)

    def layout(self, layout: Layout) -> Layout:
        known = tuple(0 if isinstance(item, Tensor) else item for item in self.items)
        chosen = keys.selection(known, layout.shape)
        spans = list(zip(chosen.window, layout.strides, strict=True))
        first = layout.moved(sum(start * stride for (start, _, _), stride in spans))
        steps = (step * stride for (_, count, step), stride in spans if count != 1)
        strides = tuple(0 if size == 1 else next(steps) for size in chosen.shape)
        return Layout(first if keys.is_plain(self.key) else None, chosen.shape, strides)

    def of_array(self, array: Array, copy: bool | None) -> Array:
        part = array[self.key]
        # An ellipsis makes a view of what would be a scalar.
        return part if type(part) is np.ndarray else array[(*self.items, ...)]

    def indices(self) -> list[Tensor]:
        return [item for item in self.items if isinstance(item, Tensor)]

    def with_indices(self, values: Iterator[int]) -> Link:
        return Index(tuple(next(values) if isinstance(i, Tensor) else i for i in self.items))


def basic_key(items: list[Any]) -> tuple[Any, ...] | None:
    """Return `items` as the key of a view, or `None` if an array among them makes a copy."""
    if any(keys.is_array(item) and (item.ndim or keys.is_mask(item)) for item in items):
        return None
    # A tensor with no axes is an integer. The view keeps the value that it has now.
    fixed = (lambda i: as_tensor(i)._local()._alias()) if recorder.get() else int
    return tuple([fixed(item) if keys.is_array(item) else item for item in items])


def small_window(x: Tensor, path: Path) -> Array | None:
    """Return the entries at the end of `path`, if they are too few to pay for work on all of `x`.

    It is also `None` in a trace, and for a bad key, whose error the operator then gives.
    """
    if x._home or x._type.size < _SMALL_SHARE or recorder.get() or watching.get() is not None:
        return None
    try:
        window = windows.entries(x._value, path)
    except (IndexError, ValueError, TypeError):
        return None
    return window if 0 < window.size * _SMALL_SHARE <= x._type.size else None


def small_row(x: Tensor, path: Path, items: list[Any]) -> tuple[Path, list[Any]] | None:
    """Split a key such as `[i, indices]` into the path to a small window, and the rest."""
    count = next(at for at, item in enumerate(items) if type(item) is not int)
    # With a slice between them, the integers would move the axes of the arrays to the front.
    if count == 0 or not keys.is_array(items[count]) or not items[count].ndim:
        return None
    path = (*path, Index(tuple(items[:count])))
    return None if small_window(x, path) is None else (path, items[count:])


def getitem(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`: a view, unless it is a copy in NumPy too."""
    copies = False
    if not keys.is_plain(key):
        items = keys.items_of(key)
        key, copies = basic_key(items), np.ndarray in map(type, items)
        if key is None:
            if row := small_row(x, (), items):
                x, items = windows.read(x, row[0]), row[1]
            key = _with_indices(items)
            result = _getitem(x, key)
            if result.size == 0:
                _checked_index(key, x.shape)
            return as_copy(result)
    link = Index(key)
    window = small_window(x, (link,))
    result = _getitem(x, key) if window is None else windows.as_read(window, x, (link,))
    # One entry is a scalar in NumPy, so that `x[0], x[1] = x[1], x[0]` swaps the two.
    if copies or not (result._type.shape or any(item is ... for item in link.items)):
        return as_copy(result)
    return as_view(result, x, link)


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


def with_entries(x: Tensor, key: Any, value: Tensor) -> Tensor:
    """Return `x` with `value` at `key`. Where an index is repeated, the last write wins."""
    return _setitem(x, key if keys.is_plain(key) else _key_to_write(x, key, value), value)
