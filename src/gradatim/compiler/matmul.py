"""The kernels of matrix products, with the rows in the lanes.

Sizes and strides are arguments, so a few kernels serve every layer. A *column* is one vector of
rows of one operand: a value and all its derivatives are just more columns of one product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradatim.compiler.builder import Builder, Value, element_type
from gradatim.ir import DType


class Blocks(NamedTuple):
    """`repeats` blocks of `size` features, from feature `start`."""

    start: int
    size: int
    repeats: int


def even_blocks(features: int, largest: int) -> list[Blocks]:
    """Cover `features` with the fewest blocks, whose sizes differ by one at most."""
    count = -(-features // largest)
    size, longer = divmod(features, count)
    blocks = [Blocks(0, size + 1, longer), Blocks(longer * (size + 1), size, count - longer)]
    return [block for block in blocks if block.repeats]


@dataclass(frozen=True)
class Product:
    """out[n] = Σ over k of weights[k, n] · in[k], `height` features by `width` columns at a time.

    Arguments: the weights, packed as [block][k][height]; the number of blocks; the number of k;
    the strides of in and of out; the number of columns; an (in, out) pair for each column.
    """

    dtype: DType
    lanes: int
    height: int
    width: int

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        weights = f.pointer(in_scratch=False)
        blocks, depth, in_stride, out_stride, columns = (f.word() for _ in range(5))
        table = f.remaining_words()
        zeros = [f.constant(0, element, self.lanes)] * (self.height * self.width)
        with f.loop(columns, self.width) as column:
            entry = table.at(column.index * 16)
            ins = [f.scratch.at(f.load(entry.at(16 * j))) for j in range(self.width)]
            with f.loop(blocks, carried=[weights]) as block:
                with f.loop(depth, carried=[block.values[0], f.constant(0), *zeros]) as k:
                    panel, offset, *sums = k.values
                    xs = [f.load(start.at(offset), element, self.lanes) for start in ins]
                    for i in range(self.height):
                        weight = f.load(panel.at(i * itemsize), element).splat(self.lanes)
                        for j, x in enumerate(xs):
                            sums[i * self.width + j] += weight * x
                    k.values = [panel.at(self.height * itemsize), offset + in_stride, *sums]
                block.values = k.values[:1]
                for j in range(self.width):
                    out = f.scratch.at(f.load(entry.at(16 * j + 8)))
                    out = out.at(block.index * self.height * out_stride)
                    for i in range(self.height):
                        f.store(k.values[2 + i * self.width + j], out)
                        out = out.at(out_stride)


@dataclass(frozen=True)
class RowProduct:
    """sums[m, n] += Σ over columns of a[m] · b[n], in blocks of `height` by `width`.

    Each sum is a vector, or if `folds` a scalar, which takes less cache and more work.
    Arguments: the sums and their stride along m (along n they are adjacent); the number of blocks
    along m and n; the strides of a and b; the number of runs; an (a, b) pair for each run of
    `run` adjacent columns.
    """

    dtype: DType
    lanes: int
    height: int
    width: int
    run: int
    folds: bool

    def emit(self, f: Builder) -> None:
        element, vector = element_type(self.dtype), self.lanes * self.dtype.itemsize
        pitch = self.dtype.itemsize if self.folds else vector
        sums = f.pointer(in_scratch=True)
        sum_stride, tall, wide, a_stride, b_stride, runs = (f.word() for _ in range(6))
        table = f.remaining_words()
        cells = [(i, j) for i in range(self.height) for j in range(self.width)]
        with f.loop(tall) as m:
            first_row = m.index * self.height
            a_rows = [f.scratch.at((first_row + i) * a_stride) for i in range(self.height)]
            with f.loop(wide) as n:
                first = n.index * self.width
                b_rows = [f.scratch.at((first + j) * b_stride) for j in range(self.width)]
                corner = sums.at(first_row * sum_stride).at(first * pitch)
                lines = [corner.at(sum_stride * i) for i in range(self.height)]
                starts = [
                    f.constant(0, element, self.lanes)
                    if self.folds
                    else f.load(lines[i].at(j * pitch), element, self.lanes)
                    for i, j in cells
                ]
                with f.loop(runs, carried=starts) as run:
                    a_at, b_at = (f.load(table.at(run.index * 16).at(side)) for side in (0, 8))
                    for step in range(0, self.run * vector, vector):
                        xs = [f.load(row.at(a_at).at(step), element, self.lanes) for row in a_rows]
                        for j, row in enumerate(b_rows):
                            y = f.load(row.at(b_at).at(step), element, self.lanes)
                            for i, x in enumerate(xs):
                                run.values[i * self.width + j] += x * y
                for i, line in enumerate(lines):
                    totals = run.values[i * self.width : (i + 1) * self.width]
                    if self.folds:
                        f.store(f.load(line, element, self.width) + _lane_sums(totals), line)
                    else:
                        for j, total in enumerate(totals):
                            f.store(total, line.at(j * pitch))


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """Return a vector with the sum of the lanes of each of `vectors`."""
    parts = list(vectors)
    # Shuffles within 128 bits are the cheap ones.
    while parts[0].lanes * parts[0].bits > 128:
        parts = [low + high for low, high in map(Value.halves, parts)]
    lanes = parts[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        parts = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return parts[0].shuffle(range(len(vectors)))
