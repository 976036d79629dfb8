"""Images and fields, read at other places than their own grid's."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.ir.sizes import may_equal
from gradatim.nn.functional.windows import Sizes, per_axis
from gradatim.ops.arguments import check_choice, real_floats
from gradatim.ops.arithmetic import multiply
from gradatim.ops.comparison import isnan, logical_and, where
from gradatim.ops.operands import cast, fitted, floats, promoted
from gradatim.ops.rounding import floor, remainder, round
from gradatim.ops.selection import take, take_along_axis

__all__ = ["grid_sample", "interpolate"]

#: The modes that weight their neighbours by distance, each with the number of axes that it takes.
_SMOOTH_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH_MODES)


def _cubic_near(distance: Any, a: float = -0.75) -> Any:
    """Keys's cubic kernel, up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Any, a: float = -0.75) -> Any:
    return a * (((distance - 5) * distance + 8) * distance - 4)


def _weights(share: Any, cubic: bool) -> dict[int, Any]:
    """Return the weight of each neighbour of a place that lies `share` past neighbour 0."""
    if not cubic:
        return {0: 1 - share, 1: share}
    return {
        -1: _cubic_far(share + 1),
        0: _cubic_near(share),
        1: _cubic_near(1 - share),
        2: _cubic_far(2 - share),
    }


def _nearest(length: int, size: int, step: float, exact: bool) -> Array:
    # PyTorch finds these in single precision, which decides the places that fall on a boundary.
    places = (np.arange(size, dtype=np.float32) + exact / 2) * np.float32(step)
    index: Array = np.minimum(places.astype(p.INDEX), length - 1)
    return index


def _neighbours(length: int, places: Array, cubic: bool) -> tuple[Array, Array]:
    """Return the entries that each place reads, and their weights, along a last axis."""
    places = places if cubic else np.maximum(places, 0)
    start = np.floor(places)
    weights = _weights(places - start, cubic)
    index = np.clip(start[:, None].astype(p.INDEX) + list(weights), 0, length - 1)
    return index, np.stack(list(weights.values()), axis=1)


def _windows(length: int, size: int, step: float, mode: str) -> tuple[Array, Array]:
    """Do `_neighbours` for a mean over each cell, or for a filter that is as wide as the step."""
    cells, width = np.arange(size)[:, None], max(step, 1)
    if mode == "area":
        first, end = cells * length // size, -(-(cells + 1) * length // size)
    else:
        reach = width * (2 if mode == "bicubic" else 1)
        ends = [(cells + 0.5) * step + 0.5 + side * reach for side in (-1, 1)]
        first, end = np.clip(ends, 0, length).astype(p.INDEX)
    index = first + np.arange((end - first).max())
    distance = np.abs(index + 0.5 - (cells + 0.5) * step) / width
    if mode == "bicubic":
        outer = _cubic_far(np.minimum(distance, 2), -0.5)
        weights = np.where(distance < 1, _cubic_near(distance, -0.5), outer)
    else:
        weights = 1.0 if mode == "area" else np.maximum(1 - distance, 0)
    weights = weights * (index < end)
    return np.minimum(index, end - 1), weights / weights.sum(axis=1, keepdims=True)


def _sizes_and_factors(
    lengths: Sequence[int], size: Sizes | None, scale_factor: Any
) -> tuple[Sequence[int], Sequence[float] | None]:
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give one of size and scale_factor.")
    if size is not None:
        return per_axis("interpolate", "size", size, len(lengths)), None
    factors = list(scale_factor) if np.ndim(scale_factor) else [scale_factor] * len(lengths)
    sizes = [math.floor(n * factor) for n, factor in zip(lengths, factors, strict=False)]
    if len(factors) != len(lengths) or min(sizes) < 1:
        raise ValueError(
            f"interpolate: scale_factor must be 1 or {len(lengths)} numbers that leave an entry "
            f"of the sizes {tuple(lengths)}, got {scale_factor}."
        )
    return sizes, factors


@operator
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after (batch, channels), to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".

    >>> gd.nn.functional.interpolate([[[0.0, 2.0]]], 3, mode="linear", align_corners=True).tolist()
    [[[0.0, 1.0, 2.0]]]
    """
    name, x = "interpolate", as_tensor(input)
    check_choice(name, "mode", mode, _MODES)
    lengths = [int(length) for length in x.shape[2:]]
    if not lengths or 0 in lengths or len(lengths) != _SMOOTH_MODES.get(mode, len(lengths)):
        raise ValueError(
            f"{name}: {mode!r} takes (batch, channels) and {_SMOOTH_MODES.get(mode, 'some')} more "
            f"axes that are not empty, got the shape {x.shape}."
        )
    if align_corners is not None and mode not in _SMOOTH_MODES:
        raise ValueError(f"{name}: align_corners is only for the modes {list(_SMOOTH_MODES)}.")
    if antialias and _SMOOTH_MODES.get(mode) != 2:
        raise ValueError(f"{name}: antialias is only for the modes 'bilinear' and 'bicubic'.")
    sizes, factors = _sizes_and_factors(lengths, size, scale_factor)
    for at, (length, count) in enumerate(zip(lengths, map(int, sizes), strict=True)):
        axis = at + 2
        step = 1 / factors[at] if factors and not recompute_scale_factor else length / count
        if align_corners:
            step = (length - 1) / (count - 1) if count > 1 else 0
        if count == length and (step == 1 or (mode.endswith("linear") and not antialias)):
            continue
        if mode.startswith("nearest"):
            x = take(x, _nearest(length, count, step, mode != "nearest"), axis=axis)
            continue
        if antialias or mode == "area":
            index, weights = _windows(length, count, step, mode)
        else:
            shift = 0 if align_corners else 0.5
            places = (np.arange(count) + shift) * step - shift
            index, weights = _neighbours(length, places, mode == "bicubic")
        x, weights = floats(x), weights.reshape(*index.shape, *[1] * (x.ndim - axis - 1))
        x = (take(x, index, axis=axis) * weights.astype(x.dtype)).sum(axis=axis + 1)
    return x


def _inside(place: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Bring a place onto the axis. As in PyTorch, one on its very end has no slope."""
    if padding_mode == "zeros":
        return place
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding_mode == "reflection" and span > 0:
        phase = remainder(place - low, 2 * span)
        place = where(phase < span, phase, 2 * span - phase) + low
    return where(place <= 0, 0, where(place >= length - 1, length - 1, place))


def _taps(
    coordinate: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return each neighbour along one axis: its index, whether it exists, and its weight."""
    inside = functools.partial(
        _inside, length=length, padding_mode=padding_mode, align_corners=align_corners
    )
    place = (coordinate + 1) * ((length - align_corners) / 2) - (0 if align_corners else 0.5)
    place = place if mode == "bicubic" else inside(place)
    start = (round if mode == "nearest" else floor)(place.detach())
    weights = _weights(place - start, mode == "bicubic")
    if mode == "nearest":
        weights = {0: where(isnan(start), start, 1)}
    taps = []
    for offset, weight in weights.items():
        index = inside(start + offset) if mode == "bicubic" else start + offset
        exists = (index >= 0) & (index <= length - 1)
        taps.append((cast(where(exists, index, 0), p.INDEX), exists, weight))
    return taps


@operator
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read (batch, channels, H, W) at the places (x, y) in a `grid` of (batch, h, w, 2).

    The places run from -1 to 1, and x goes along the last axis. A volume takes (x, y, z). `mode`
    is "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or "reflection".

    >>> gd.nn.functional.grid_sample([[[[1.0, 2.0], [3.0, 4.0]]]], [[[[0.0, 0.0]]]]).item()
    2.5
    """
    name = "grid_sample"
    check_choice(name, "mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice(name, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x, grid = promoted(real_floats(name, input), real_floats(name, grid))
    lengths = [int(length) for length in x.shape[2:]]
    fits = lengths and grid.ndim == x.ndim and grid.shape[-1] == len(lengths)
    if not fits or 0 in lengths or not may_equal(x.shape[0], grid.shape[0]):
        raise ValueError(
            f"{name}: expected (batch, channels, H, W) with a grid of (batch, h, w, 2), or one "
            f"more axis in both with 3 coordinates. Got {x.shape} and {grid.shape}."
        )
    (batch, channels), places = x.shape[:2], grid.shape[1:-1]
    grid = fitted(grid, (batch, *grid.shape[1:])).reshape(batch, 1, math.prod(places), len(lengths))
    table = x.reshape(batch, channels, math.prod(lengths))
    taps = [
        _taps(grid[..., -1 - at], length, mode, padding_mode, bool(align_corners))
        for at, length in enumerate(lengths)
    ]
    terms: list[Tensor] = []
    for corner in itertools.product(*taps):
        indices, exists, weights = zip(*corner, strict=True)
        flat = sum(index * math.prod(lengths[at + 1 :]) for at, index in enumerate(indices))
        values = where(functools.reduce(logical_and, exists), take_along_axis(table, flat), 0)
        terms.append(values * functools.reduce(multiply, weights))
    return sum(terms[1:], terms[0]).reshape(batch, channels, *places)
