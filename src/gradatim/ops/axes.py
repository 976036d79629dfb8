"""Axes and shapes as users name them, and the entries along an axis."""

import math
import operator as python_operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.sizes import symbolic, unguarded

Axes: TypeAlias = int | Sequence[int] | None


def integer(name: str, what: str, value: Any) -> int:
    """Return an argument as a Python integer. A boolean is none: it was meant for another place."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}: {what} must be an integer, got {value!r}.")
    return python_operator.index(value)


def normal_axis(name: str, axis: int, ndim: int) -> int:
    """Return `axis` counted from the front."""
    axis = integer(name, "an axis", axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, name)
    return axis % ndim


def normal_axes(name: str, axis: Axes, ndim: int) -> tuple[int, ...]:
    """Return the axes that `axis` names, in the order given. `None` names all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(
        normal_axis(name, a, ndim) for a in (axis if isinstance(axis, Sequence) else [axis])
    )
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name}: an axis is repeated in {axis}.")
    return axes


def has_negative(shape: Shape) -> bool:
    """Whether a size is a number below zero. Symbolic ones are checked when they are known."""
    return any(not unguarded(size) and size < 0 for size in shape)


def normal_shape(name: str, shape: int | Sequence[int]) -> Shape:
    """Return `shape` as a tuple of Python integers and symbolic sizes."""
    sizes = shape if isinstance(shape, Sequence) else [shape]
    try:
        return tuple([size if symbolic(size) else integer(name, "a size", size) for size in sizes])
    except TypeError:
        raise TypeError(f"{name}: a shape is made of integers, got {shape!r}.") from None


def count(name: str, x: Tensor, axis: Axes) -> int:
    """Return how many entries of `x` each result of a reduction over `axis` takes in."""
    return math.prod(x.shape[index] for index in normal_axes(name, axis, x.ndim))


def kept_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    """Return the shape that a reduction over `axes` leaves."""
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def part(x: Tensor, axis: int, start: int, count: int = 1, step: int = 1) -> Tensor:
    """Return `count` entries along `axis`, which is kept, in the body of an operator."""
    return emit(p.slice_, x, window=p.band(x.shape, axis, start, count, step))


def sliced(x: Tensor, axis: int, key: int | slice) -> Tensor:
    """Return `x` with `key` in square brackets for `axis`: a view, as in NumPy."""
    return x[(slice(None),) * axis + (key,)]
