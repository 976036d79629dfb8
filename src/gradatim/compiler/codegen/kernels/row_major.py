"""The kernels for values that lie row by row in a tile, with their features in the lanes.

Here every place has a true stride along the rows. One in the scratch starts at the tile's first
row, and one in a whole array at the array's.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, neutral
from gradatim.compiler.codegen.kernels.expressions import (
    Expression,
    SizedScalar,
    bits_of,
    lanes_for,
    offset_of,
)
from gradatim.compiler.codegen.kernels.gathering import in_range
from gradatim.compiler.codegen.kernels.shuffles import narrowed
from gradatim.compiler.codegen.layout import ARENA, CACHE_LINE, Place, collapse
from gradatim.compiler.target import Target
from gradatim.ir import Array, DType, Op, Shape
from gradatim.ir.sizes import symbolic

_TALLEST_BLOCK = 8


class Keys(NamedTuple):
    """For each row, which of the `size` lines of a table it stands for."""

    #: It has one stride, along the rows.
    place: Place
    size: int


class Lines(NamedTuple):
    """An operand of a loop. With `keys`, the place is a table, of which each row names a line."""

    place: Place
    keys: Keys | None = None
    #: For a result: how it takes in more terms. With keys, it combines them with what the table
    #: holds. Without, it combines those along the innermost axis.
    combine: Op | None = None


class _Operand(NamedTuple):
    dtype: DType
    #: `None` for a constant.
    in_scratch: bool | None
    strides: tuple[int | None, ...] = ()
    #: Which of the kernel's keys takes the place of the row.
    key: int | None = None
    combine: Op | None = None


@dataclass(frozen=True)
class RowLoop:
    """For each row, for each vector of features. The last vector overlaps, to stay inside.

    A size or a stride is part of the code, unless it is `None`: then it is an argument.
    Arguments: sizes; each of the keys, with its table's size; each operand.
    """

    expression: Expression
    sizes: tuple[int | None, ...]
    keys: tuple[_Operand, ...]
    inputs: tuple[_Operand, ...]
    outputs: tuple[_Operand, ...]
    lanes: int

    def emit(self, f: Builder) -> None:
        *outer, length = [f.word() if size is None else f.constant(size) for size in self.sizes]
        keys = [(*_start(f, x), f.word()) for x in self.keys]
        operands, count, lanes = (*self.inputs, *self.outputs), len(self.inputs), self.lanes
        starts, strides = zip(*[_start(f, x) for x in operands], strict=True)
        ragged = lanes > 1 and (self.sizes[-1] is None or self.sizes[-1] % lanes)
        combiners = {n: INSTRUCTIONS[x.combine].emit for n, x in enumerate(operands) if x.combine}
        sums = [n for n in combiners if operands[n].key is None]

        def fetch_ahead(n: int, at: Value, lanes: int) -> None:
            """Start reading the next tile's entries, which arrive while the products run."""
            x = operands[n]
            if x.in_scratch is False and x.key is None and x.strides[0] != 0:
                for offset in range(0, lanes * x.dtype.itemsize, CACHE_LINE):
                    f.prefetch(at.at(f.count * strides[n][0]).at(offset))

        with ExitStack() as loops:
            row = _opaque(loops.enter_context(f.loop(f.count)).index)
            picked = [in_range(f.load(at.at(row * step)), size) for at, (step,), size in keys]
            indices = [_opaque(loops.enter_context(f.loop(size)).index) for size in outer]
            lines = [
                start.at(offset_of([row if x.key is None else picked[x.key], *indices], own))
                for x, start, own in zip(operands, starts, strides, strict=True)
            ]
            uniforms = {
                n: (lines[n] if x.in_scratch is None else f.load(lines[n], element_type(x.dtype)))
                for n, x in enumerate(self.inputs)
                if x.in_scratch is None or x.strides[-1] == 0
            }
            uniforms = {n: value.splat(lanes) for n, value in uniforms.items()}
            with f.loop(length, lanes, [_neutral(f, operands[n], lanes) for n in sums]) as loop:
                first = (
                    loop.index.intrinsic("smin", length - lanes) if ragged else _opaque(loop.index)
                )

                def read(n: int) -> Value:
                    if n in uniforms:
                        return uniforms[n]
                    at = lines[n].at(first * strides[n][-1])
                    fetch_ahead(n, at, lanes)
                    return f.load(at, element_type(operands[n].dtype), lanes)

                def write(index: int, value: Value) -> None:
                    n = count + index
                    if n in combiners:
                        old = loop.values[sums.index(n)] if n in sums else read(n)
                        value = combiners[n](old, value.rounded())
                        if ragged:
                            done = f.lane_numbers(lanes) < (loop.index - first).splat(lanes)
                            value = done.select(old, value)
                    if n in sums:
                        loop.values[sums.index(n)] = value
                    else:
                        f.store(value, lines[n].at(first * strides[n][-1]))

                self.expression.evaluate(count, read, write)
            for n, total in zip(sums, loop.values, strict=True):
                f.store(narrowed(total, combiners[n]), lines[n])


def _start(f: Builder, x: _Operand) -> tuple[Value, list[Value | int]]:
    """Read an operand's address for this tile, or a constant's value, and its strides."""
    if x.in_scratch is None:
        return f.word(element_type(x.dtype)), []
    start = f.pointer(x.in_scratch)
    strides = [f.word() if stride is None else stride for stride in x.strides]
    moves = not x.in_scratch and x.key is None
    return start.at(offset_of([f.first], strides)) if moves else start, strides


def _opaque(index: Value) -> Value:
    """Hide a loop's index from LLVM, whose strength reduction takes a third of its time."""
    return index.builder.pure(f"freeze {index}", index.element)


def _neutral(f: Builder, x: _Operand, lanes: int) -> Value:
    assert x.combine
    return f.constant(neutral(x.combine, x.dtype).item(), element_type(x.dtype), lanes)


def row_loop(
    expression: Expression,
    features: Shape,
    inputs: Sequence[Lines | Array | SizedScalar],
    outputs: Sequence[Lines],
    vector_bytes: int,
) -> Call:
    """Return the call that evaluates `expression` for one tile. Each place has its rows first."""
    placed = [x for x in (*inputs, *outputs) if isinstance(x, Lines)]
    summed = [x.place.dtype for x in outputs if x.combine and not x.keys]
    # The innermost axis is the same in every kernel that takes a sum, so the sum has the same bits.
    inner = len(features) - bool(summed)
    sizes, merged = collapse(features[:inner], [x.place.strides[1:] for x in placed])
    sizes = [*sizes, *features[inner:]] or [1]
    strides = {
        x: [x.place.strides[0], *([*own, *x.place.strides[1 + inner :]] or [0])]
        for x, own in zip(placed, merged, strict=True)
    }
    lanes = lanes_for(summed or [x.place.dtype for x in placed], vector_bytes)
    adjacent = all(
        own[-1] == x.place.dtype.itemsize or (own[-1] == 0 and (x not in outputs or x.combine))
        for x, own in strides.items()
    )
    if not adjacent or sizes[-1] < lanes:
        lanes = 1
    elif expression.interleaves() and not summed and sizes[-1] % (2 * lanes) == 0:
        lanes *= 2
    keys = list(dict.fromkeys(x.keys for x in placed if x.keys))
    args: list[int | Place] = []

    def in_code(numbers: Sequence[int]) -> tuple[int | None, ...]:
        args.extend(filter(symbolic, numbers))
        return tuple([None if symbolic(n) else n for n in numbers])

    def describe(x: Lines | Array | SizedScalar) -> _Operand:
        if not isinstance(x, Lines):
            args.append(bits_of(x))
            return _Operand(x.dtype, None)
        args.append(x.place)
        key = keys.index(x.keys) if x.keys else None
        own = in_code(strides.get(x, x.place.strides))
        return _Operand(x.place.dtype, x.place.in_scratch, own, key, x.combine)

    lengths, described = in_code(sizes), []
    for place, size in keys:
        described.append(describe(Lines(place)))
        args.append(size)
    sources, targets = tuple(map(describe, inputs)), tuple(map(describe, outputs))
    return Call(RowLoop(expression, lengths, tuple(described), sources, targets, lanes), args)


@dataclass(frozen=True)
class PanelProduct:
    """c[m, n] = Σ over k of a[m, k] · b[k, n], for `width` vectors along n, `height` m at a time.

    The rows are m. Or they are k, and then the product is added to c. The last vector overlaps,
    and the last m repeats, to stay inside.
    Arguments: a, b and c; the strides of a along m and k, of b along k and of c along m; the number
    of k, or of m if the rows are k; the offset of the last vector.
    """

    dtype: DType
    lanes: int
    height: int
    width: int
    over_rows: bool

    def emit(self, f: Builder) -> None:
        element, over_rows = element_type(self.dtype), self.over_rows
        a, b, c = (_anywhere(f) for _ in range(3))
        a_down, a_across, b_down, c_down, size, last = (f.word() for _ in range(6))
        tall, depth = (size, f.count) if over_rows else (f.count, size)
        vector = self.lanes * self.dtype.itemsize
        offsets = [*[f.constant(j * vector) for j in range(self.width - 1)], last]
        zeros = [f.constant(0, element, self.lanes)] * (self.height * self.width)
        with f.loop(tall, self.height) as block:
            ms = [
                (_opaque(block.index) + i).intrinsic("smin", tall - 1) for i in range(self.height)
            ]
            lines = [a.at(m * a_down) for m in ms]
            with f.loop(depth, carried=[f.constant(0), b, *zeros]) as k:
                along, panel, *sums = k.values
                ys = [f.load(panel.at(offset), element, self.lanes) for offset in offsets]
                for i, line in enumerate(lines):
                    x = f.load(line.at(along), element).splat(self.lanes)
                    for j, y in enumerate(ys):
                        sums[i * self.width + j] += x * y
                k.values = [along + a_across, panel.at(b_down), *sums]
            homes, totals = [c.at(m * c_down).at(at) for m in ms for at in offsets], k.values[2:]
            if over_rows:
                # All are read before any is written, so that what repeats is added once.
                olds = [f.load(home, element, self.lanes) for home in homes]
                totals = [old + total for old, total in zip(olds, totals, strict=True)]
            for total, home in zip(totals, homes, strict=True):
                f.store(total, home)


def _anywhere(f: Builder) -> Value:
    """Read an address that `_located` wrote. One kernel so serves the scratch and whole arrays."""
    in_scratch, step, offset = f.word() > 0, f.word(), f.load(f.remaining_words().at(8))
    return in_scratch.select(f.scratch.at(offset), f.pointer(in_scratch=False).at(f.first * step))


def _located(place: Place, row_stride: int) -> list[int | Place]:
    return [1, 0, ARENA, place] if place.in_scratch else [0, row_stride, place]


def panels(features: int, dtype: DType, target: Target) -> list[tuple[int, int]]:
    """Divide features, which fill a vector at least, into panels. Return each's start and size."""
    lanes, widest = target.vector_bytes // dtype.itemsize, 3 if target.registers == 16 else 4
    vectors = int((features + lanes - 1) // lanes)
    count = -(-vectors // widest)
    # They are even, so that the last vector overlaps one of its own panel.
    starts = [vectors * i // count * lanes for i in range(count)]
    return [(a, b - a) for a, b in zip(starts, [*starts[1:], features], strict=True)]


def panel_product(
    a: Place, b: Place, c: Place, size: int, features: int, over_rows: bool, target: Target
) -> Call:
    """Return the call of a `PanelProduct` for three matrices, with this many features along n."""
    lanes = target.vector_bytes // c.dtype.itemsize
    width = int((features + lanes - 1) // lanes)
    height = min(_TALLEST_BLOCK, 1 << ((target.registers - 1) // width - 1).bit_length() - 1)
    height = 1 if over_rows and size == 1 else height
    steps = (a.strides[1], b.strides[0], 0) if over_rows else (a.strides[0], 0, c.strides[0])
    starts = [word for pair in zip((a, b, c), steps, strict=True) for word in _located(*pair)]
    last = (features - lanes) * c.dtype.itemsize
    kernel = PanelProduct(c.dtype, lanes, height, width, over_rows)
    return Call(kernel, [*starts, *a.strides, b.strides[0], c.strides[0], size, last])
