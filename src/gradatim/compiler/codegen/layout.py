"""Where values lie in memory."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradatim import primitives as p
from gradatim.compiler.views import views_of
from gradatim.ir import DType, Node, Shape
from gradatim.ir.sizes import certainly_at_least, derived, symbolic

CACHE_LINE = 64
#: The position, among a call's arrays, of the one that holds all temporaries.
ARENA = 0


@dataclass(eq=False)
class Buffer:
    """A run of bytes: in a thread's scratch, or in the array at position `array` of a call."""

    size: int
    array: int | None = None
    #: Its offset there. `allocate` sets it for buffers that share their array.
    start: int = 0


@dataclass(frozen=True)
class Place:
    """A strided array in a buffer. All distances are in bytes.

    In the scratch, each entry is one tile of rows, side by side, and the row axis has stride 0.
    """

    buffer: Buffer
    dtype: DType
    offset: int
    strides: tuple[int, ...]

    @property
    def in_scratch(self) -> bool:
        return self.buffer.array is None

    def with_strides(self, strides: Iterable[int], skip: int = 0) -> Place:
        return Place(self.buffer, self.dtype, self.offset + skip, tuple(strides))

    def window(self, window: p.Window) -> Place:
        pairs = list(zip(window, self.strides, strict=True))
        skip = sum(start * stride for (start, _, _), stride in pairs)
        return self.with_strides([step * stride for (_, _, step), stride in pairs], skip)

    def spread(self, labels: p.Labels, over: Sequence[int]) -> Place:
        """Return this place with an axis for each label in `over`, repeated along any it lacks."""
        strides = dict(zip(labels, self.strides, strict=True))
        return self.with_strides(strides.get(label, 0) for label in over)

    def starts(self, sizes: Sequence[int], strides: Sequence[int]) -> list[Place]:
        """Return where this place starts at each position along some axes."""
        positions = itertools.product(*map(range, sizes))
        return [self.with_strides((), sum(map(operator.mul, at, strides))) for at in positions]

    def through(self, node: Node) -> Place:
        """Return the place of `node`, which may be a view, if this is the place of its data."""
        return functools.reduce(Place.view, views_of(node), self)

    def view(self, node: Node, row: int | None = None) -> Place:
        """Return the place of a view whose argument is here. `row` is its row axis in a tile."""
        if node.op is p.slice_:
            return self.window(node.params["window"])
        if node.op is not p.reshape:
            return self.spread(p.primitive_of(node).labels(node)[0], range(node.ndim))
        (source,) = node.args
        strides = [
            stride for stride, size in zip(self.strides, source.shape, strict=True) if size != 1
        ]
        if p.squeezed(source.shape) == p.squeezed(node.shape):
            rest = iter(strides)
            return self.with_strides(0 if size == 1 else next(rest) for size in node.shape)
        return self.with_strides(dense_strides(node.shape, min(filter(None, strides)), row))


def dense_strides(shape: Shape, unit: int, row: int | None = None) -> tuple[int, ...]:
    """Return the strides of entries that are `unit` apart, in C order, leaving out axis `row`."""
    sizes = without(shape, row)
    return tuple(
        0 if size == 1 else unit * math.prod(sizes[i + 1 :]) for i, size in enumerate(sizes)
    )


def without(shape: Shape, row: int | None) -> Shape:
    """Return `shape` with size one along the row axis."""
    return tuple(1 if axis == row else size for axis, size in enumerate(shape))


def collapse(shape: Shape, strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Merge the axes that every operand steps through evenly, and drop those of size one."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(m[-1] == s[axis] * size for m, s in zip(merged, strides, strict=True)):
            size *= sizes.pop()
            merged = [m[:-1] for m in merged]
        sizes.append(size)
        merged = [[*m, s[axis]] for m, s in zip(merged, strides, strict=True)]
    return sizes, merged


def round_up(size: int, multiple: int) -> int:
    rounded: int = derived(_round_up, size, multiple)
    return rounded


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(uses: Sequence[Iterable[Buffer]]) -> int:
    """Give each buffer a start, sharing bytes among those never needed at once. Return the total.

    `uses` has the buffers that each step touches, in the order of the steps. Those whose size is a
    formula come last, so that the others have fixed starts.
    """
    steps = [list(dict.fromkeys(step)) for step in uses]
    fixed = _allocate([[b for b in step if not symbolic(b.size)] for step in steps], 0)
    return _allocate([[b for b in step if symbolic(b.size)] for step in steps], fixed)


def _allocate(steps: Sequence[Sequence[Buffer]], total: int) -> int:
    last = {buffer: index for index, step in enumerate(steps) for buffer in step}
    rooms: dict[Buffer, int] = {}
    gaps: dict[int, list[int]] = defaultdict(list)  # starts by size, the most recently freed last
    for index, step in enumerate(steps):
        for buffer in step:
            if buffer in rooms:
                continue
            size = buffer.size if symbolic(buffer.size) else _round_up(buffer.size, CACHE_LINE)
            room = rooms[buffer] = _smallest_gap(gaps, size)
            if gaps[room]:
                buffer.start = gaps[room].pop()
            else:
                buffer.start, total = total, total + round_up(size, CACHE_LINE)
        for buffer in step:
            if last[buffer] == index:
                gaps[rooms[buffer]].append(buffer.start)
    return total


def _smallest_gap(gaps: dict[int, list[int]], size: int) -> int:
    """Return the size of the best gap for `size`, or that itself if none suits."""
    # The layout changes no result, so it records no guards.
    at_least = certainly_at_least if symbolic(size) else operator.ge
    best = None
    for room, starts in gaps.items():
        fits = starts and at_least(room, size) and not at_least(room, 4 * size)
        if fits and (best is None or at_least(best, room)):
            best = room
    return size if best is None else best
