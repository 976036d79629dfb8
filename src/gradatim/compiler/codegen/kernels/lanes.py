"""The kernel that prepares the lanes of a last tile for a sum over rows."""

from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, element_type
from gradatim.ir import DType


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
