"""Copy a tile's rows between a whole array and the scratch, where the rows lie side by side."""

from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.kernels.array_loops import array_loop
from gradatim.compiler.codegen.kernels.expressions import IDENTITY
from gradatim.compiler.codegen.kernels.gathering import in_range
from gradatim.compiler.codegen.kernels.shuffles import transposed
from gradatim.compiler.codegen.layout import Place, collapse, without
from gradatim.ir import DType, Shape

_SMALL_SIDE = 4


def square_side(features: int, dtype: DType, vector_bytes: int) -> int:
    """Return how many rows and features to transpose at a time."""
    lanes = vector_bytes // dtype.itemsize
    return next(side for side in (lanes, _SMALL_SIDE, 1) if side <= features)


def transfer(
    shape: Shape, row: int, array: Place, tile: Place, outward: bool, vector_bytes: int
) -> Call:
    """Return the call that copies to or from `tile`, which has its rows in the lanes."""
    sizes, strides = collapse(without(shape, row), [array.strides, tile.strides])
    array = array.with_strides([*strides[0], array.strides[row]])
    tile = tile.with_strides([*strides[1], tile.dtype.itemsize])
    adjacent = len(sizes) == 1 and array.strides[0] == array.dtype.itemsize
    if adjacent and sizes[0] >= _SMALL_SIDE and array.dtype.kind == "f":
        args: list[int | Place] = [array, array.strides[1], tile, tile.strides[0], sizes[0]]
        side = square_side(sizes[0], array.dtype, vector_bytes)
        return Call(Transpose(array.dtype, side, outward, array.in_scratch), args)
    source, target = (tile, array) if outward else (array, tile)
    return array_loop(IDENTITY, [*sizes, 0], [source], [target], vector_bytes, len(sizes))


@dataclass(frozen=True)
class Transpose:
    """Copy squares of `side` rows by adjacent features. The last ones overlap, to stay inside.

    Arguments: the array and its stride along rows; the tile and its stride along features; the
    number of features.
    """

    dtype: DType
    side: int
    outward: bool
    #: Whether the array is a row-major value in the scratch, and so holds this tile alone.
    in_scratch: bool

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        side = self.side
        array, row_stride = f.pointer(self.in_scratch), f.word()
        array = array if self.in_scratch else array.at(f.first * row_stride)
        tile, feature_stride, features = f.pointer(in_scratch=True), f.word(), f.word()
        with f.loop(f.count, side) as rows:
            indices = [(rows.index + i).intrinsic("smin", f.count - 1) for i in range(side)]
            starts = [array.at(index * row_stride) for index in indices]
            lanes = tile.at(rows.index * itemsize)
            with f.loop(features, side) as block:
                feature = block.index.intrinsic("smin", features - side)
                in_array = [start.at(feature * itemsize) for start in starts]
                in_tile = [lanes.at((feature + i) * feature_stride) for i in range(side)]
                sources, targets = (in_tile, in_array) if self.outward else (in_array, in_tile)
                square = transposed([f.load(source, element, side) for source in sources])
                # Backward, so that where the last row repeats, its own values are written last.
                for vector, target in reversed(list(zip(square, targets, strict=True))):
                    f.store(vector, target)


@dataclass(frozen=True)
class Spill:
    """Copy a tile to or from an array of [vector of rows][feature][lane], for a later pass.

    Arguments: the array; the tile; the number of features and their stride there.
    """

    dtype: DType
    lanes: int
    outward: bool

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        array, tile = f.pointer(in_scratch=False), f.pointer(in_scratch=True)
        features, stride = f.word(), f.word()
        with f.loop(f.count, self.lanes) as rows, f.loop(features) as feature:
            entry = (f.first + rows.index) * features + feature.index * self.lanes
            in_array = array.at(entry * itemsize)
            in_tile = tile.at(feature.index * stride + rows.index * itemsize)
            source, target = (in_tile, in_array) if self.outward else (in_array, in_tile)
            f.store(f.load(source, element, self.lanes), target)


@dataclass(frozen=True)
class KeyedRows:
    """For each row, read the line of a table that its key names, or add to that line.

    It transposes squares of `side` rows by features. The last square overlaps, to stay inside.
    Arguments: the table, its number of lines and their pitch; the keys; the tile; the number of
    features and their stride there.
    """

    dtype: DType
    side: int
    #: If so, the table is in the scratch, and the lanes past the last row must hold zeros.
    adds: bool

    def emit(self, f: Builder) -> None:
        element, itemsize, side = element_type(self.dtype), self.dtype.itemsize, self.side
        table, size, pitch = f.pointer(in_scratch=self.adds), f.word(), f.word()
        keys, tile = f.pointer(in_scratch=True), f.pointer(in_scratch=True)
        features, stride = f.word(), f.word()
        with f.loop(f.count, side) as rows:
            picks = [f.load(keys.at(rows.index * 8).at(8 * i)) for i in range(side)]
            lines = [table.at(in_range(key, size) * pitch) for key in picks]
            with f.loop(features, side) as block:
                first = block.index.intrinsic("smin", features - side)
                in_table = [line.at(first * itemsize) for line in lines]
                corner = tile.at(rows.index * itemsize + first * stride)
                in_tile = [corner.at(stride * i) for i in range(side)]
                sources, targets = (in_tile, in_table) if self.adds else (in_table, in_tile)
                square = transposed([f.load(source, element, side) for source in sources])
                for vector, target in zip(square, targets, strict=True):
                    if self.adds:
                        old = f.load(target, element, side)
                        vector = old + vector
                        if side > 1:
                            done = f.lane_numbers(side) < (block.index - first).splat(side)
                            vector = done.select(old, vector)
                    f.store(vector, target)
