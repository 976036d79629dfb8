"""Copy a tile's rows between a whole array and the scratch, where the rows lie side by side."""

from dataclasses import dataclass

from gradatim.compiler.builder import Builder, element_type
from gradatim.compiler.calls import Call
from gradatim.compiler.kernels.array_loops import array_loop
from gradatim.compiler.kernels.expressions import IDENTITY
from gradatim.compiler.kernels.shuffles import transposed
from gradatim.compiler.layout import Place, collapse, without
from gradatim.ir import DType, Shape

_SMALL_SIDE = 4


def transfer(shape: Shape, row: int, source: Place, target: Place, vector_bytes: int) -> Call:
    """Return the call that copies between two places, one of which is in the scratch."""
    sizes, strides = collapse(without(shape, row), [source.strides, target.strides])
    source, target = (
        x.with_strides([*s, x.dtype.itemsize if x.in_scratch else x.strides[row]])
        for x, s in zip((source, target), strides, strict=True)
    )
    array, tile = (target, source) if source.in_scratch else (source, target)
    adjacent = len(sizes) == 1 and array.strides[0] == array.dtype.itemsize
    if adjacent and sizes[0] >= _SMALL_SIDE and array.dtype.kind == "f":
        args: list[int | Place] = [array, array.strides[1], tile, tile.strides[0], sizes[0]]
        lanes = vector_bytes // array.dtype.itemsize
        side = lanes if sizes[0] >= lanes else _SMALL_SIDE
        return Call(Transpose(array.dtype, side, source.in_scratch), args)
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

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        side = self.side
        array, row_stride = f.pointer(in_scratch=False), f.word()
        tile, feature_stride, features = f.pointer(in_scratch=True), f.word(), f.word()
        with f.loop(f.count, side) as rows:
            indices = [(rows.index + i).intrinsic("smin", f.count - 1) for i in range(side)]
            starts = [array.at((f.first + index) * row_stride) for index in indices]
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
