"""What a key in square brackets selects, by NumPy's rules."""

import math
import operator as python_operator
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor, from_array
from gradatim.core.tensor import Tensor
from gradatim.ir import BOOL, Shape
from gradatim.ir.sizes import Size, may_equal, symbolic, unguarded
from gradatim.ops.known_values import values_of

_BASIC = frozenset((int, Size, type(None), type(...)))


class Found(NamedTuple):
    """A boolean mask whose values are known: its shape, and where it is true once flattened."""

    shape: Shape
    places: Tensor


def is_plain(key: Any) -> bool:
    """Whether `key` holds only Python's integers, slices of them, `None` and the ellipsis."""
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            if not _BASIC.issuperset((type(item.start), type(item.stop), type(item.step))):
                return False
        elif type(item) not in _BASIC:
            return False
    return True


def _end(end: Any) -> Any:
    return end if end is None or symbolic(end) else python_operator.index(end)


def _item(item: Any) -> Any:
    if type(item) in _BASIC:
        return item
    if type(item) is slice:
        return slice(_end(item.start), _end(item.stop), _end(item.step))
    if isinstance(item, list | tuple | range | bool | np.bool_):
        try:
            item = as_tensor(item)
        except TypeError:
            raise IndexError(
                f"A list in an index holds integers or booleans, got {item}."
            ) from None
        # An empty list has no dtype of its own.
        item = item if item.size != 0 or item.dtype == BOOL else as_tensor(item, p.INDEX)
    if isinstance(item, Tensor | np.ndarray):
        if item.dtype.kind not in "biu":
            raise IndexError(f"An index array holds integers or booleans, got {item.dtype}.")
        return item
    if hasattr(item, "__index__"):
        return python_operator.index(item)
    raise IndexError(
        "An index must be an integer, a slice, None, ... or an array of integers or booleans, "
        f"got {type(item).__name__}."
    )


def items_of(key: Any) -> list[Any]:
    """Return the parts of `key`, each an integer, slice, `None`, `...`, tensor or array."""
    return [_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def is_mask(item: Any) -> bool:
    return is_array(item) and bool(item.dtype == BOOL)


def found(mask: Any) -> Found:
    """Return where `mask` is true. One with no axes selects along a new axis of size one."""
    values = values_of(mask, "indexing with a boolean mask")
    return Found(values.shape, from_array(np.flatnonzero(values).astype(p.INDEX, copy=False)))


def _position(index: Any, size: int) -> Any:
    if unguarded(index):
        return index
    return index + size if index < 0 else index


def _clipped_span(item: slice, step: int, size: int) -> tuple[int, int, int]:
    """Do what `slice.indices` does, by comparisons, which guards can record."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    defaults = (low, high) if step > 0 else (high, low)
    start, stop = (
        default if end is None else min(max(_position(end, size), low), high)
        for end, default in zip((item.start, item.stop), defaults, strict=True)
    )
    length = stop - start if step > 0 else start - stop
    if length <= 0:
        return 0, 0, 1
    count = (length + abs(step) - 1) // abs(step)
    return start, count, step if step == 1 or count > 1 else 1


def _span(item: slice, size: int) -> tuple[int, int, int]:
    if not symbolic((item.start, item.stop, size)):
        taken = range(*item.indices(size))
        return taken.start if taken else 0, len(taken), taken.step if len(taken) > 1 else 1
    step = 1 if item.step is None else python_operator.index(item.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if not unguarded((item.start, item.stop, size)):
        return _clipped_span(item, step, size)
    # The ends can't be clipped to a size that isn't known, so the feed has to reach them.
    first, last = (0, size) if step > 0 else (size - 1, -1)
    start = first if item.start is None else _position(item.start, size)
    stop = last if item.stop is None else _position(item.stop, size)
    length = (stop - start) * (1 if step > 0 else -1)
    count = length // abs(step) if symbolic(length) else len(range(0, length, abs(step)))
    return start, count, step


class Selection(NamedTuple):
    """A key in two steps: a window, and then index arrays or one mask along some of its axes."""

    window: p.Window
    #: The shape of what the window takes, less the axes of integers and with those of `None`.
    shape: Shape
    #: The axes of that shape along which `arrays` select.
    axes: tuple[int, ...]
    arrays: tuple[Tensor, ...]
    #: How many entries each of them chooses among.
    sizes: Shape
    #: Where the result has the axes that the arrays give it.
    at: int
    #: `shape` as the masks have it, which a symbolic one has to place out to be.
    required: Shape


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return len(item.shape) if type(item) is Found or is_mask(item) else 1


def selection(key: Any, shape: Shape) -> Selection:
    """Return what a key that `items_of` has read selects in an array of `shape`."""
    items = list(key) if type(key) is tuple else [key]
    spare = len(shape) - sum(map(_axes_used, items))
    ellipses = sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"Too many indices or ellipses in {key} for the shape {shape}.")
    window: list[tuple[int, int, int]] = []
    kept: list[int] = []
    axes: list[int] = []
    arrays: list[Tensor] = []
    choices: list[int] = []
    masked: dict[int, int] = {}
    # Beside an index array, an integer counts as one too.
    advanced = []
    for place, item in enumerate(items if ellipses else [*items, ...]):
        axis = len(window)
        sizes = shape[axis : axis + (spare if item is ... else _axes_used(item))]
        if item is None:
            kept.append(1)
        elif item is ...:
            window += p.whole(sizes)
            kept += sizes
        elif type(item) is slice:
            window.append(_span(item, sizes[0]))
            kept.append(window[-1][1])
        elif type(item) is Found or is_array(item):
            mask_shape = item.shape if type(item) is Found or is_mask(item) else ()
            if not all(m == 0 or may_equal(m, n) for m, n in zip(mask_shape, sizes, strict=False)):
                raise IndexError(
                    f"A boolean mask of shape {item.shape} doesn't match the sizes {sizes}, from "
                    f"axis {axis} of the shape {shape}."
                )
            masked |= {at: size for at, size in enumerate(mask_shape, len(kept)) if size != 0}
            window += p.whole(sizes)
            axes += range(len(kept), len(kept) + max(len(sizes), 1))
            kept += sizes or (1,)
            arrays.append(item.places if type(item) is Found else item)
            choices.append(math.prod(mask_shape or sizes))
            advanced.append(place)
        else:
            if not unguarded((item, *sizes)) and not -sizes[0] <= item < sizes[0]:
                raise IndexError(f"Index {item} is out of range for axis {axis} of {shape}.")
            window.append((_position(item, sizes[0]), 1, 1))
            advanced.append(place)
    together = axes and advanced[-1] - advanced[0] == len(advanced) - 1
    required = tuple(masked.get(axis, size) for axis, size in enumerate(kept))
    at = axes[0] if together else 0
    return Selection(
        tuple(window), tuple(kept), tuple(axes), tuple(arrays), tuple(choices), at, required
    )
