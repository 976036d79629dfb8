"""The kernels of matrix products, with the rows in the lanes.

Sizes and strides are arguments, so a few kernels serve every layer. A *column* is one vector of
rows of one operand: a value and all its derivatives are just more columns of one product.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.kernels.shuffles import folded, transposed
from gradatim.ir import DType


class Blocks(NamedTuple):
    """`repeats` blocks of `size` features, from feature `start`."""

    start: int
    size: int
    repeats: int


def even_blocks(features: int, largest: int) -> list[Blocks]:
    """Cover `features` with the fewest blocks, whose sizes differ by one at most."""
    count = (features + largest - 1) // largest
    # The size is part of a kernel, so it must be a number.
    size = int(features // count)
    longer = features - size * count
    blocks = [Blocks(0, size + 1, longer), Blocks(longer * (size + 1), size, count - longer)]
    return [block for block in blocks if block.repeats]


@dataclass(frozen=True)
class Product:
    """out[n] = Σ over k of weights[k, n] · in[k], in blocks of features by `width` columns.

    Arguments: for each of `heights`, the weights, their strides along k and from block to block,
    and the number of blocks; their stride along n; how far ahead to prefetch them; the number of
    k; the strides of in and of out; the number of columns; an (in, out) pair for each column.
    """

    dtype: DType
    lanes: int
    heights: tuple[int, ...]
    width: int

    def emit(self, f: Builder) -> None:
        element = element_type(self.dtype)
        panels = [(h, f.pointer(False), f.word(), f.word(), f.word()) for h in self.heights]
        across, ahead, depth, in_stride, out_stride, columns = (f.word() for _ in range(6))
        table, zero = f.remaining_words(), f.constant(0, element, self.lanes)
        with f.loop(columns, self.width) as column:
            entry = table.at(column.index * 16)
            ins = [f.scratch.at(f.load(entry.at(16 * j))) for j in range(self.width)]
            done = f.constant(0)
            for height, weights, down, pitch, blocks in panels:
                with f.loop(blocks, carried=[weights, done]) as block:
                    starts = [block.values[0], f.constant(0), *[zero] * (height * self.width)]
                    with f.loop(depth, carried=starts) as k:
                        panel, offset, *sums = k.values
                        f.prefetch(panel.at(ahead))
                        xs = [f.load(start.at(offset), element, self.lanes) for start in ins]
                        for i in range(height):
                            weight = f.load(panel.at(across * i), element).splat(self.lanes)
                            for j, x in enumerate(xs):
                                sums[i * self.width + j] += weight * x
                        k.values = [panel.at(down), offset + in_stride, *sums]
                    for j in range(self.width):
                        out = f.scratch.at(f.load(entry.at(16 * j + 8))).at(block.values[1])
                        for i in range(height):
                            f.store(k.values[2 + i * self.width + j], out)
                            out = out.at(out_stride)
                    block.values = [
                        block.values[0].at(pitch),
                        block.values[1] + out_stride * height,
                    ]
                done = block.values[1]


@dataclass(frozen=True)
class Pack:
    """Copy the blocks from `first` on, of weights that are adjacent along n, as [block][k][height].

    Arguments: the matrix, its stride along k, the number of k, the target.
    """

    dtype: DType
    height: int

    def emit(self, f: Builder) -> None:
        matrix, down, depth, target = f.pointer(False), f.word(), f.word(), f.pointer(False)
        line = self.height * self.dtype.itemsize
        with f.loop(f.count) as block, f.loop(depth) as k:
            number = f.first + block.index
            source = matrix.at(number * line).at(k.index * down)
            entries = f.load(source, element_type(self.dtype), self.height)
            f.store(entries, target.at((number * depth + k.index) * line))


@dataclass(frozen=True)
class RowProduct:
    """sums[m, n] += Σ over rows of a[m] · b[n], in blocks of `height` by `width`.

    Arguments: the sums and their stride along m (along n they are adjacent); the number of blocks
    along m and n; the strides of a and b; the number of runs; an (a, b) pair for each run of
    `run` adjacent columns.
    """

    dtype: DType
    lanes: int
    height: int
    width: int
    run: int

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        sums, vector = f.pointer(in_scratch=True), self.lanes * itemsize
        sum_stride, tall, wide, a_stride, b_stride, runs = (f.word() for _ in range(6))
        table = f.remaining_words()
        zeros = [f.constant(0, element, self.lanes)] * (self.height * self.width)
        with f.loop(tall) as m:
            first_row = m.index * self.height
            a_rows = [f.scratch.at((first_row + i) * a_stride) for i in range(self.height)]
            with f.loop(wide) as n:
                first = n.index * self.width
                b_rows = [f.scratch.at((first + j) * b_stride) for j in range(self.width)]
                with f.loop(runs, carried=zeros) as run:
                    a_at, b_at = (f.load(table.at(run.index * 16).at(side)) for side in (0, 8))
                    for step in range(0, self.run * vector, vector):
                        xs = [f.load(row.at(a_at).at(step), element, self.lanes) for row in a_rows]
                        for j, row in enumerate(b_rows):
                            y = f.load(row.at(b_at).at(step), element, self.lanes)
                            for i, x in enumerate(xs):
                                run.values[i * self.width + j] += x * y
                line = sums.at(first_row * sum_stride).at(first * itemsize)
                for totals in self._lines(run.values):
                    f.store(f.load(line, element, self.width) + totals, line)
                    line = line.at(sum_stride)

    def _lines(self, block: Sequence[Value]) -> Iterator[Value]:
        """Add up the lanes of each vector of a block. Yield the totals, a line at a time."""
        group = self.lanes // self.width * self.width
        for start in range(0, len(block), group):
            vectors = block[start : start + group]
            totals = folded(vectors, Value.__add__)
            for lane in range(0, len(vectors), self.width):
                yield totals.shuffle(range(lane, lane + self.width))


@dataclass(frozen=True)
class FeaturesToLanes:
    """Transpose columns into [group of features][row][feature]. The last feature fills its group.

    Arguments: the target and its stride along groups; the number of features and their stride;
    the number of columns; each column.
    """

    dtype: DType
    lanes: int

    def emit(self, f: Builder) -> None:
        element, vector = element_type(self.dtype), self.lanes * self.dtype.itemsize
        target = f.pointer(in_scratch=True)
        group_stride, features, stride, columns = (f.word() for _ in range(4))
        table = f.remaining_words()
        with f.loop(features, self.lanes, [target]) as group:
            numbers = [(group.index + i).intrinsic("smin", features - 1) for i in range(self.lanes)]
            lines = [f.scratch.at(number * stride) for number in numbers]
            with f.loop(columns) as column:
                start = f.load(table.at(column.index * 8))
                square = [f.load(line.at(start), element, self.lanes) for line in lines]
                corner = group.values[0].at(column.index * (self.lanes * vector))
                for row, value in enumerate(transposed(square)):
                    f.store(value, corner.at(row * vector))
            group.values = [group.values[0].at(group_stride)]


@dataclass(frozen=True)
class WideRowProduct:
    """As `RowProduct`, with features in the lanes, so that no lanes need adding up.

    A block is `height` by `width` vectors, the last of which has `last` features.
    Arguments: the sums and their stride along m; b, from `FeaturesToLanes`, and its stride along
    groups; the number of blocks along m and n; the stride of a; the rows in a tile; the number
    of operands; each a.
    """

    dtype: DType
    lanes: int
    height: int
    width: int
    last: int

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        vector = self.lanes * itemsize
        sums, sum_stride, b, group_stride = f.pointer(True), f.word(), f.pointer(True), f.word()
        tall, wide, a_stride, rows, operands = (f.word() for _ in range(5))
        table = f.remaining_words()
        zeros = [f.constant(0, element, self.lanes)] * (self.height * self.width)
        with f.loop(wide) as n, f.loop(tall) as m:
            first_row, first = m.index * self.height, n.index * self.width
            corner = sums.at(first_row * sum_stride).at(first * vector)
            homes = [
                corner.at(sum_stride * i).at(j * vector)
                for i in range(self.height)
                for j in range(self.width)
            ]
            # A large matrix of sums is far from the cache, and its lines are far apart.
            for home in homes:
                f.prefetch(home)
            with f.loop(operands, carried=[b.at(first * group_stride), *zeros]) as operand:
                a = f.scratch.at(f.load(table.at(operand.index * 8))).at(first_row * a_stride)
                with f.loop(rows, carried=[a, *operand.values]) as row:
                    a, panel, *totals = row.values
                    ys = [
                        f.load(panel.at(group_stride * j), element, self.lanes)
                        for j in range(self.width)
                    ]
                    for i in range(self.height):
                        x = f.load(a.at(a_stride * i), element).splat(self.lanes)
                        for j, y in enumerate(ys):
                            totals[i * self.width + j] += x * y
                    row.values = [a.at(itemsize), panel.at(vector), *totals]
                operand.values = row.values[1:]
            for cell, (total, home) in enumerate(zip(operand.values[1:], homes, strict=True)):
                if cell % self.width == self.width - 1 and self.last < self.lanes:
                    total = total.shuffle(range(self.last))
                f.store(f.load(home, element, total.lanes) + total, home)
