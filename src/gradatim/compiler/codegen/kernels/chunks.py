"""The kernels that finish sums over rows, from the partial results of each chunk."""

from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, element_type
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, neutral
from gradatim.ir import DType, Op

# Chunks are added in groups, since a thousand terms added in turn would lose two digits.
_GROUP = 32


@dataclass(frozen=True)
class KeepChunk:
    """Copy the accumulators to this chunk's line of the partial results.

    Arguments: the accumulators, the partial results, the bytes in a line.
    """

    def emit(self, f: Builder) -> None:
        accumulators, partials, size = f.pointer(True), f.pointer(False), f.word()
        f.move(accumulators, partials.at(f.first * size), size)


@dataclass(frozen=True)
class CombineChunks:
    """Combine the chunks' results for one sum, in order.

    The step's rows are the entries of all its sums, one after another. A call takes the vectors
    of its sum that start among the tile's rows. The last one overlaps, to stay inside.
    Arguments: the partial results, their stride along chunks and the number of those; the total;
    its first row and its length.
    """

    dtype: DType
    lanes: int
    combine: Op

    def emit(self, f: Builder) -> None:
        element, itemsize = element_type(self.dtype), self.dtype.itemsize
        partials, stride, chunks, total = f.pointer(False), f.word(), f.word(), f.pointer(False)
        first, length = f.first - f.word(), f.word()
        low = (first.intrinsic("smax", first.like(0)) + (self.lanes - 1)) & -self.lanes
        count = (first + f.count).intrinsic("smin", length) - low
        start = f.constant(neutral(self.combine, self.dtype).item(), element, self.lanes)
        combine = INSTRUCTIONS[self.combine].emit
        with f.when(count > 0), f.loop(count, self.lanes) as vector:
            offset = (low + vector.index).intrinsic("smin", length - self.lanes) * itemsize
            with f.loop(chunks, _GROUP, [start]) as group:
                members = (chunks - group.index).intrinsic("smin", chunks.like(_GROUP))
                first_line = partials.at(offset + group.index * stride)
                with f.loop(members, carried=[first_line, start]) as chunk:
                    line, value = chunk.values
                    term = f.load(line, element, self.lanes)
                    chunk.values = [line.at(stride), combine(value, term)]
                group.values = [combine(group.values[0], chunk.values[1])]
            f.store(group.values[0], total.at(offset))
