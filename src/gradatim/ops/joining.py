"""Joining, splitting, repeating and padding."""

import itertools
import operator as python_operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.foreign import refuses_dim
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import symbolic
from gradatim.ops.creation import arange
from gradatim.ops.manipulation import atleast_1d, atleast_2d, concat, flip, reshape
from gradatim.ops.operands import (
    Axes,
    Operand,
    broadcasts,
    has_negative,
    normal_axis,
    normal_shape,
    repeated,
)
from gradatim.ops.rounding import remainder
from gradatim.ops.searching import values_of
from gradatim.ops.selection import take

__all__ = [
    "array_split",
    "column_stack",
    "concatenate",
    "hstack",
    "pad",
    "repeat",
    "roll",
    "split",
    "tile",
    "unstack",
    "vstack",
]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _part(x: Tensor, axis: int, key: int | slice) -> Tensor:
    return x[(slice(None),) * axis + (key,)]


def _joined(name: str, pieces: Sequence[Operand], axis: int | None) -> Tensor:
    try:
        return concat(pieces, axis)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise ValueError(name + str(error).removeprefix("concat")) from None


@refuses_dim
def concatenate(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    """Return `concat(arrays, axis)`, under NumPy's name."""
    return _joined("concatenate", arrays, axis)


def hstack(arrays: Sequence[Operand], /) -> Tensor:
    """Return `arrays` joined along their second axis, or their only one."""
    pieces = [atleast_1d(x) for x in arrays]
    return _joined("hstack", pieces, 1 if pieces and pieces[0].ndim > 1 else 0)


def vstack(arrays: Sequence[Operand], /) -> Tensor:
    """Return `arrays` joined along their first axis. A vector is one row."""
    return _joined("vstack", [atleast_2d(x) for x in arrays], 0)


def column_stack(arrays: Sequence[Operand], /) -> Tensor:
    """Return `arrays` joined along their second axis. A vector is one column."""
    pieces = [x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in map(as_tensor, arrays)]
    return _joined("column_stack", pieces, 1)


@refuses_dim
def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return the slices of `x` along `axis`, which they don't have."""
    x = as_tensor(x)
    axis = normal_axis("unstack", axis, x.ndim)
    return tuple(_part(x, axis, index) for index in range(x.shape[axis]))


def _split(name: str, x: Operand, where: Any, axis: int, evenly: bool) -> list[Tensor]:
    x = as_tensor(x)
    axis = normal_axis(name, axis, x.ndim)
    size = x.shape[axis]
    if not isinstance(where, Sequence):
        where = values_of(where, name).tolist()
    if isinstance(where, Sequence):
        cuts = list(where)
    elif (count := python_operator.index(where)) < 1:
        raise ValueError(f"{name}: the number of sections must be positive, got {count}.")
    else:
        each = size // count
        longer = size - each * count
        if evenly and longer:
            raise ValueError(
                f"{name}: {size} entries don't make {count} equal sections. Use array_split."
            )
        cuts = [index * each + min(index, longer) for index in range(1, count)]
    return [_part(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@refuses_dim
def split(x: Operand, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Return `x` cut along `axis`, into so many equal sections or before each of some indices."""
    return _split("split", x, indices_or_sections, axis, evenly=True)


@refuses_dim
def array_split(
    x: Operand, /, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Tensor]:
    """Like `split`, but the first sections may have one entry more than the others."""
    return _split("array_split", x, indices_or_sections, axis, evenly=False)


@operator
def roll(x: Tensor, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Return `x` shifted along `axis`, or flattened. What leaves one end enters at the other."""
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, x.size), shift, 0), x.shape)
    try:
        pairs = np.broadcast(shift, axis)
    except ValueError:
        raise ValueError(f"roll: give one shift for each axis, got {shift} for {axis}.") from None
    for distance, named in pairs:
        index = normal_axis("roll", named, x.ndim)
        size, cut = x.shape[index], -python_operator.index(distance)
        if symbolic(size):
            x = take(x, remainder(arange(size) + cut, size), index)
        else:
            cut %= max(size, 1)
            x = concat([_part(x, index, slice(cut, None)), _part(x, index, slice(cut))], index)
    return x


@operator
def tile(x: Tensor, repetitions: int | Sequence[int], /) -> Tensor:
    """Return copies of `x` side by side, as many along each axis as `repetitions` says."""
    x, counts = as_tensor(x), normal_shape("tile", repetitions)
    if has_negative(counts):
        raise ValueError(f"tile: the repetitions {counts} can't be negative.")
    sizes = p.aligned(x.shape, len(counts))
    pairs = list(zip(p.aligned(counts, len(sizes)), sizes, strict=True))
    apart = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = repeated(apart, tuple(itertools.chain(*pairs)))
    return reshape(copies, [count * size for count, size in pairs])


@operator
def _repeat(x: Tensor, count: int, axis: int) -> Tensor:
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = repeated(reshape(x, (*before, 1, *after)), (*before, count, *after))
    return reshape(copies, p.resized(x.shape, axis, x.shape[axis] * count))


@refuses_dim
def repeat(x: Operand, repeats: Any, /, axis: int | None = None) -> Tensor:
    """Return each entry along `axis`, or of `x` flattened, `repeats` times in a row.

    `repeats` is one count, or one for each entry. It can't be traced.
    """
    x = as_tensor(x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    axis = normal_axis("repeat", axis, x.ndim)
    if symbolic(repeats):
        return _repeat(x, repeats, axis)
    counts = values_of(repeats, "repeat")
    if counts.size and counts.dtype.kind not in "iub":
        raise TypeError(f"repeat: the counts must be integers, got {counts.dtype}.")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise ValueError(
            f"repeat: expected one count or {x.shape[axis]}, none negative, got {counts}."
        )
    if counts.size == 1:
        return _repeat(x, int(counts.item()), axis)
    return take(x, np.arange(counts.size).repeat(counts.astype(p.INDEX)), axis)


def _beyond(x: Tensor, axis: int, width: int, mode: str) -> list[Tensor]:
    """Return the pieces that carry `x` on past its end, for `width` entries."""
    if mode == "edge" or x.shape[axis] == 1:
        return [repeated(_part(x, axis, slice(-1, None)), p.resized(x.shape, axis, width))]
    period = [x] if mode == "wrap" else [flip(x, axis), x]
    if mode == "reflect":
        period = [_part(piece, axis, slice(1, None)) for piece in period]
    size = period[0].shape[axis]
    whole = 0 if symbolic(size) else width // size
    *pieces, last = itertools.islice(itertools.cycle(period), whole + 1)
    return [*pieces, _part(last, axis, slice(width - whole * size))]


@operator
def _pad(x: Tensor, widths: Sequence[Sequence[int]], mode: str, values: Tensor | None) -> Tensor:
    if mode == "constant" and values is None:
        window = tuple((a, n, 1) for (a, _), n in zip(widths, x.shape, strict=True))
        shape = tuple(a + n + b for (a, b), n in zip(widths, x.shape, strict=True))
        return emit(p.pad, x, window=window, shape=shape)
    for axis, (before, after) in enumerate(widths):
        if before == after == 0:
            continue
        if values is not None:
            first, last = (
                [repeated(repeated(values, (x.ndim, 2))[axis, side], p.resized(x.shape, axis, n))]
                for side, n in enumerate((before, after))
            )
        elif x.shape[axis] == 0:
            raise ValueError(f"pad: axis {axis} of {x.shape} has no entries to extend by {mode!r}.")
        else:
            first = [flip(piece, axis) for piece in _beyond(flip(x, axis), axis, before, mode)]
            last = _beyond(x, axis, after, mode)
        x = concat([*reversed(first), x, *last], axis)
    return x


def pad(
    x: Operand, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> Tensor:
    """Return `x` with entries added at the ends of its axes, as `np.pad` does.

    `pad_width` and `constant_values` (zero by default) are each one value, a pair (before, after)
    or a pair for each axis. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    x = as_tensor(x)
    if mode not in _PAD_MODES:
        raise ValueError(f"pad: mode must be one of {_PAD_MODES}, got {mode!r}.")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"pad: the mode {mode!r} takes no constant_values.")
    widths = values_of(pad_width, "pad")
    is_zero = type(constant_values) is int and constant_values == 0
    values = None if constant_values is None or is_zero else as_tensor(constant_values, x.dtype)
    for what, given in (("pad_width", widths), ("constant_values", values)):
        if given is not None and not broadcasts(given.shape, (x.ndim, 2)):
            raise ValueError(
                f"pad: {what} must be one value, a pair or {x.ndim} pairs, got {given.shape}."
            )
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must be integers, got {pad_width}.")
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width can't be negative, got {pad_width}. Slice to shorten.")
    return _pad(x, np.broadcast_to(widths, (x.ndim, 2)).tolist(), mode, values)
