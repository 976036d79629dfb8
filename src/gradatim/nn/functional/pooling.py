"""Means and maxima over windows, taken one axis at a time."""

import functools
import math
from typing import Any

from gradatim import primitives as p
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.nn.functional.windows import Sizes, Sliding, check_images, per_axis
from gradatim.ops.arguments import real_floats
from gradatim.ops.arithmetic import add
from gradatim.ops.comparison import where
from gradatim.ops.creation import arange, ones
from gradatim.ops.operands import repeated

__all__ = ["avg_pool2d", "max_pool2d"]


def _slidings(
    name: str, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1
) -> list[Sliding]:
    sizes, pads = per_axis(name, "kernel_size", size, 2), per_axis(name, "padding", padding, 2, 0)
    if any(2 * pad > length for pad, length in zip(pads, sizes, strict=True)):
        raise ValueError(f"{name}: the padding {padding} is more than half the kernel, {size}.")
    strides = sizes if stride is None else per_axis(name, "stride", stride, 2)
    return list(map(Sliding, sizes, strides, per_axis(name, "dilation", dilation, 2), pads, pads))


def _fitted(name: str, x: Tensor, moves: list[Sliding], ceil_mode: bool) -> list[Sliding]:
    if ceil_mode and x.ndim >= 2:
        moves = list(map(Sliding.overhanging, moves, x.shape[-2:]))
    check_images(name, x, moves)
    return moves


def _sums(x: Tensor, moves: list[Sliding]) -> Tensor:
    for axis, move in enumerate(moves, -2):
        x = functools.reduce(add, move.taps(x, axis))
    return x


@operator
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window of the last two axes. `stride` defaults to `kernel_size`."""
    name, x = "avg_pool2d", real_floats("avg_pool2d", input)
    moves = _fitted(name, x, _slidings(name, kernel_size, stride, padding), ceil_mode)
    if divisor_override == 0:
        raise ValueError(f"{name}: divisor_override must not be zero.")
    if divisor_override or (count_include_pad and not ceil_mode):
        return _sums(x, moves) / (divisor_override or math.prod(move.size for move in moves))
    shape, counted = x.shape[-2:], moves
    if count_include_pad:
        # What overhangs the padding never counts.
        shape = tuple(n + 2 * move.before for n, move in zip(shape, moves, strict=True))
        counted = [move._replace(before=0, after=move.after - move.before) for move in moves]
    return _sums(x, moves) / _sums(ones(shape, x.dtype), counted)


@operator
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest entry of each window of the last two axes. Of equal ones, the first.

    With `return_indices`, return also where each lies in those two axes, flattened.
    """
    name, x = "max_pool2d", real_floats("max_pool2d", input)
    moves = _fitted(name, x, _slidings(name, kernel_size, stride, padding, dilation), ceil_mode)
    index = arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:]) if return_indices else None
    # Along the rows first, so that a tie goes to the first in reading order.
    for axis in (-1, -2):
        x, *others = moves[axis].taps(x, axis, -math.inf)
        if index is not None:
            index, *places = moves[axis].taps(index, axis, -1)
        for k, other in enumerate(others):
            if index is not None:
                index = where((other > x) | (other != other) | (index < 0), places[k], index)
            x = emit(p.at_least, x, other)
    return x if index is None else (x, repeated(index, x.shape))
