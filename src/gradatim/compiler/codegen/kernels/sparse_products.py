"""The product of a list of entries with a dense vector or matrix."""

from __future__ import annotations

from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.kernels.gathering import in_range
from gradatim.ir import DType


@dataclass(frozen=True)
class SparseProductLoop:
    """For each entry, `y[row] += value * x[column]`, where `y` is float64.

    Arguments: the first column of `x` and `y`; the numbers of entries, of rows and of columns; then
    `y`, `x`, the values, the rows and the columns, each with its first stride.
    """

    dtype: DType
    index_dtypes: tuple[DType, ...]
    #: How many columns of `x`, which are adjacent, each row of the step takes.
    lanes: int

    def emit(self, f: Builder) -> None:
        first = f.word() + f.first * self.lanes
        count, *sizes = f.word(), f.word(), f.word()
        (y, y_stride), (x, x_stride), *lists = [(f.pointer(False), f.word()) for _ in range(5)]
        y, x = y.at(first * 8), x.at(first * self.dtype.itemsize)

        def wide(pointer: Value, lanes: int) -> Value:
            value = f.load(pointer, element_type(self.dtype), lanes)
            return value if value.element == "double" else value.cast("fpext", "double")

        def index(pointer: Value, axis: int) -> Value:
            value = f.load(pointer, element_type(self.index_dtypes[axis]))
            return value if value.element == "i64" else value.cast("sext", "i64")

        # While the row stays the same its sum stays in registers, and waits for no store.
        with f.loop(count, carried=[f.constant(0), y, f.load(y, "double", self.lanes)]) as loop:
            value, row, column = (start.at(loop.index * stride) for start, stride in lists)
            (previous, *open_sum), row = loop.values, index(row, 0)
            with f.when(row.compare("ne", previous), open_sum) as carried:
                f.store(carried[1], carried[0])
                line = y.at(in_range(row, sizes[0]) * y_stride)
                carried[:] = line, f.load(line, "double", self.lanes)
            read = wide(x.at(in_range(index(column, 1), sizes[1]) * x_stride), self.lanes)
            loop.values = [row, carried[0], wide(value, 1).splat(self.lanes) * read + carried[1]]
        f.store(loop.values[2], loop.values[1])
