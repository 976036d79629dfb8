"""The kernels of matrix products, with the rows in the lanes.

Sizes and strides are arguments, so a few kernels serve every layer. A *column* is one vector of
rows of one operand: a value and all its derivatives are just more columns of one product.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Builder, element_type
from gradatim.compiler.codegen.kernels.shuffles import transposed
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

    Arguments: for each of `heights`, the weights, packed as [block][k][height], and the number of
    blocks; the number of k; the strides of in and of out; the number of columns; an (in, out) pair
    for each column.
    """

    dtype: DType
    lanes: int
    heights: tuple[int, ...]
    width: int

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        panels = [(height, f.pointer(in_scratch=False), f.word()) for height in self.heights]
        depth, in_stride, out_stride, columns = (f.word() for _ in range(4))
        table, zero = f.remaining_words(), f.constant(0, element, self.lanes)
        with f.loop(columns, self.width) as column:
            entry = table.at(column.index * 16)
            ins = [f.scratch.at(f.load(entry.at(16 * j))) for j in range(self.width)]
            done = f.constant(0)
            for height, weights, blocks in panels:
                with f.loop(blocks, carried=[weights, done]) as block:
                    starts = [block.values[0], f.constant(0), *[zero] * (height * self.width)]
                    with f.loop(depth, carried=starts) as k:
                        panel, offset, *sums = k.values
                        xs = [f.load(start.at(offset), element, self.lanes) for start in ins]
                        for i in range(height):
                            weight = f.load(panel.at(i * itemsize), element).splat(self.lanes)
                            for j, x in enumerate(xs):
                                sums[i * self.width + j] += weight * x
                        k.values = [panel.at(height * itemsize), offset + in_stride, *sums]
                    for j in range(self.width):
                        out = f.scratch.at(f.load(entry.at(16 * j + 8))).at(block.values[1])
                        for i in range(height):
                            f.store(k.values[2 + i * self.width + j], out)
                            out = out.at(out_stride)
                    block.values = [k.values[0], block.values[1] + out_stride * height]
                done = block.values[1]


@dataclass(frozen=True)
class Pack:
    """Copy the blocks from `first` on, of a matrix of weights, as [block][k][height].

    Arguments: the matrix, its strides along k and n, the number of k, the target.
    """

    dtype: DType
    height: int
    #: Whether the stride along n is one entry.
    adjacent: bool

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        matrix, down, across, depth, target = (
            f.pointer(False),
            *(f.word() for _ in range(3)),
            f.pointer(False),
        )
        lanes, line = self.height if self.adjacent else 1, self.height * itemsize
        with f.loop(f.count) as block, f.loop(depth) as k:
            number = f.first + block.index
            source = matrix.at(number * self.height * across).at(k.index * down)
            home = target.at((number * depth + k.index) * line)
            for i in range(0, self.height, lanes):
                f.store(f.load(source.at(across * i), element, lanes), home.at(i * itemsize))


@dataclass(frozen=True)
class RowProduct:
    """sums[m, n] += Σ over columns of a[m] · b[n], in blocks of `height` by `width`.

    Each sum is a vector, whose lanes are added up at the end of the chunk.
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
        element, vector = element_type(self.dtype), self.lanes * self.dtype.itemsize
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
                corner = sums.at(first_row * sum_stride).at(first * vector)
                lines = [corner.at(sum_stride * i) for i in range(self.height)]
                homes = [lines[i].at(j * vector) for i, j in cells]
                starts = [f.load(home, element, self.lanes) for home in homes]
                with f.loop(runs, carried=starts) as run:
                    a_at, b_at = (f.load(table.at(run.index * 16).at(side)) for side in (0, 8))
                    for step in range(0, self.run * vector, vector):
                        xs = [f.load(row.at(a_at).at(step), element, self.lanes) for row in a_rows]
                        for j, row in enumerate(b_rows):
                            y = f.load(row.at(b_at).at(step), element, self.lanes)
                            for i, x in enumerate(xs):
                                run.values[i * self.width + j] += x * y
                for total, home in zip(run.values, homes, strict=True):
                    f.store(total, home)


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
    """As `RowProduct`, with features in the lanes: each sum is a scalar, and takes less cache.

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
            for cell, total in enumerate(operand.values[1:]):
                i, j = divmod(cell, self.width)
                if j == self.width - 1 and self.last < self.lanes:
                    total = total.shuffle(range(self.last))
                line = sums.at((first_row + i) * sum_stride).at(first * vector).at(j * vector)
                f.store(f.load(line, element, total.lanes) + total, line)
