"""Rolling, repeating and padding: each lays out copies of the parts of one tensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.foreign import refuses_dim
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.limits import check_shape
from gradatim.ir.sizes import symbolic, unguarded
from gradatim.ops.arguments import check_choice
from gradatim.ops.axes import Axes, has_negative, integer, normal_axis, normal_shape, sliced
from gradatim.ops.creation import arange
from gradatim.ops.joining import concat
from gradatim.ops.known_values import integers_of
from gradatim.ops.manipulation import axis_or_flat, flip, reshape
from gradatim.ops.operands import Operand, broadcasts, repeated
from gradatim.ops.rounding import remainder
from gradatim.ops.selection import take

__all__ = ["pad", "repeat", "roll", "tile"]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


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
        size, cut = x.shape[index], -integer("roll", "a shift", distance)
        if unguarded(size):
            x = take(x, remainder(arange(size) + cut, size), index)
        else:
            # A short shift needs no remainder, which would be a size of its own.
            cut = cut + size if -size <= cut < 0 else cut if 0 <= cut < size else cut % max(size, 1)
            x = concat([sliced(x, index, slice(cut, None)), sliced(x, index, slice(cut))], index)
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
    x, axis = axis_or_flat("repeat", x, axis)
    if symbolic(repeats):
        return _repeat(x, repeats, axis)
    counts = integers_of(repeats, "repeat", "the counts")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise ValueError(
            f"repeat: expected one count or {x.shape[axis]}, none negative, got {counts}."
        )
    if counts.size == 1:
        return _repeat(x, int(counts.item()), axis)
    check_shape([int(counts.sum(dtype=np.float64))])
    return take(x, np.arange(counts.size).repeat(counts.astype(p.INDEX)), axis)


def _beyond(x: Tensor, axis: int, width: int, mode: str) -> list[Tensor]:
    """Return the pieces that carry `x` on past its end, for `width` entries."""
    if mode == "edge" or x.shape[axis] == 1:
        return [repeated(sliced(x, axis, slice(-1, None)), p.resized(x.shape, axis, width))]
    period = [x] if mode == "wrap" else [flip(x, axis), x]
    if mode == "reflect":
        period = [sliced(piece, axis, slice(1, None)) for piece in period]
    size = period[0].shape[axis]
    whole = 0 if unguarded(size) else width // size
    periods, left = divmod(whole, len(period))
    counts = p.resized((1,) * x.ndim, axis, periods)
    copies = [tile(concat(period, axis), counts)] if periods else []
    return [*copies, *period[:left], sliced(period[left], axis, slice(width - whole * size))]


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
    check_choice("pad", "mode", mode, _PAD_MODES)
    if constant_values is not None and mode != "constant":
        raise ValueError(f"pad: the mode {mode!r} takes no constant_values.")
    widths = integers_of(pad_width, "pad", "pad_width")
    is_zero = type(constant_values) is int and constant_values == 0
    values = None if constant_values is None or is_zero else as_tensor(constant_values, x.dtype)
    for what, given in (("pad_width", widths), ("constant_values", values)):
        if given is not None and not broadcasts(given.shape, (x.ndim, 2)):
            raise ValueError(
                f"pad: {what} must be one value, a pair or {x.ndim} pairs, got {given.shape}."
            )
    if widths.dtype.kind == "b":
        raise TypeError(f"pad: pad_width must be integers, got {pad_width}.")
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width can't be negative, got {pad_width}. Slice to shorten.")
    return _pad(x, np.broadcast_to(widths, (x.ndim, 2)).tolist(), mode, values)
