"""The kernels that prepare the lanes of a sum over rows, and combine them at its end."""

from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, element_type
from gradatim.compiler.codegen.instructions import INSTRUCTIONS
from gradatim.compiler.codegen.kernels.shuffles import folded, narrowed
from gradatim.ir import DType, Op


@dataclass(frozen=True)
class Fold:
    """Combine the lanes of each accumulator, into this chunk's row of the partial results.

    Arguments: the accumulators, the partial results, the number of accumulators.
    """

    dtype: DType
    lanes: int
    combine: Op
    #: How many accumulators it takes at a time. The last group overlaps, to stay inside.
    group: int

    def emit(self, f: Builder) -> None:
        accumulators, partials, count = f.pointer(True), f.pointer(False), f.word()
        itemsize = self.dtype.itemsize
        row = partials.at(f.first * count * itemsize)
        element, combine = element_type(self.dtype), INSTRUCTIONS[self.combine].emit
        with f.loop(count, self.group) as loop:
            first = loop.index.intrinsic("smin", count - self.group)
            start = accumulators.at(first * (self.lanes * itemsize))
            if self.lanes == 1:
                value = f.load(start, element, self.group)
            else:
                homes = [start.at(i * self.lanes * itemsize) for i in range(self.group)]
                value = folded([f.load(home, element, self.lanes) for home in homes], combine)
            f.store(narrowed(value, combine, self.group), row.at(first * itemsize))


@dataclass(frozen=True)
class ClearPadding:
    """Overwrite the lanes past the last row, so that they add nothing to a sum, not even NaN.

    Arguments: the place, the value, the number of features, their stride, the rows in a tile.
    """

    dtype: DType
    lanes: int

    def emit(self, f: Builder) -> None:
        start, value = f.pointer(in_scratch=True), f.word(element_type(self.dtype))
        features, stride, rows = f.word(), f.word(), f.word()
        first = f.count & -self.lanes
        with f.loop(rows - first, self.lanes) as vector:
            row = first + vector.index
            kept = f.lane_numbers(self.lanes).compare("slt", (f.count - row).splat(self.lanes))
            with f.loop(features) as feature:
                home = start.at(feature.index * stride + row * self.dtype.itemsize)
                old = f.load(home, value.element, self.lanes)
                f.store(kept.select(old, value.splat(self.lanes)), home)
