"""Keep the path to a view short, however many views of views it was taken through."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from gradatim.core.conversion import from_array
from gradatim.core.layouts import Layout, contiguous
from gradatim.core.links import Link, Path
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.sizes import symbolic
from gradatim.ops.indexing import Index, with_entries
from gradatim.ops.manipulation import Permute, Reshape, flatten, reshape


@dataclass(slots=True)
class _Gather(Link):
    """Any strided view, by the positions of its entries."""

    entries: Layout
    strided = False

    def read(self, x: Tensor) -> Tensor:
        return flatten(x)[from_array(self.entries.positions())]

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        places = from_array(self.entries.positions())
        return reshape(with_entries(flatten(x), places, value), x.shape)

    def layout(self, layout: Layout) -> Layout:
        whole = layout == contiguous(layout.shape)
        return self.entries if whole else self.entries._replace(offset=None)


def shortened(shape: Shape, path: Path) -> Path:
    """Return a path to the same entries of a tensor of this shape, with few links."""
    start = 0
    for at, link in enumerate(path, 1):
        # What comes after a traced index, a diagonal or the like is shortened on its own.
        moves = link.strided or type(link) is _Gather
        if not moves or link.layout(contiguous(_shape_after(shape, path[: at - 1]))).offset is None:
            start = at
    if start:
        return path[:start] + shortened(_shape_after(shape, path[:start]), path[start:])
    layouts = list(
        itertools.accumulate(path, lambda x, link: link.layout(x), initial=contiguous(shape))
    )
    last = layouts[-1]
    if last.offset is None:
        return path
    if (first := layouts.index(last)) < len(path):
        return path[:first] or (Reshape(shape),)
    if symbolic(tuple(last)) or symbolic(shape):
        return path
    if 0 in last.shape:
        return Reshape((math.prod(shape),)), Index(slice(0)), Reshape(last.shape)
    for sizes in [shape, *[link.shape for link in path if type(link) is Reshape]]:
        if math.prod(sizes) == math.prod(shape) and (window := _as_window(sizes, last)):
            return window if sizes == shape else (Reshape(sizes), *window)
    return (_Gather(last),)


def _shape_after(shape: Shape, path: Path) -> Shape:
    for link in path:
        shape = link.layout(contiguous(shape)).shape
    return shape


def _as_window(shape: Shape, view: Layout) -> Path | None:
    """Return a slice, a transposition and a reshape that give `view`, if there are such."""
    assert view.offset is not None
    corner = [int(index) for index in np.unravel_index(view.offset, shape)]
    key = [slice(index, index + 1) for index in corner]
    units, order = contiguous(shape).strides, []
    for count, stride in zip(view.shape, view.strides, strict=True):
        if count == 1:
            continue
        for axis, unit in enumerate(units):
            if unit and stride % unit == 0 and axis not in order:
                step = stride // unit
                last = corner[axis] + (count - 1) * step
                if 0 <= last < shape[axis]:
                    stop = last + (1 if step > 0 else -1)
                    key[axis] = slice(corner[axis], None if stop < 0 else stop, step)
                    order.append(axis)
                    break
        else:
            return None
    order += [axis for axis in range(len(shape)) if axis not in order]
    return Index(tuple(key)), Permute(tuple(order)), Reshape(view.shape)
