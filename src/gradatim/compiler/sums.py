"""Sums over rows: per lane within a chunk, and then over the chunks in a fixed order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.arrays import Arrays
from gradatim.compiler.calls import Call, Step
from gradatim.compiler.instructions import COMBINERS, JOINT_SUM, Combiner
from gradatim.compiler.kernels.array_loops import array_loop, reduction_step
from gradatim.compiler.kernels.expressions import IDENTITY, lanes_for
from gradatim.compiler.kernels.lanes import Fold
from gradatim.compiler.layout import Buffer, Place, dense_strides
from gradatim.compiler.partition import Partition
from gradatim.ir import DType, Node, Op

# From this width a matrix of sums holds scalars, not vectors: sooner if the cache is short of room.
_LEAST_WIDE = 48
_LEAST_WIDE_IF_CROWDED = 16


class _Kind(NamedTuple):
    """Accumulators of one kind lie side by side, and are cleared and folded together."""

    dtype: DType
    combiner: Combiner
    lanes: int


class RowSums:
    """The accumulators of a region's reductions over rows."""

    def __init__(
        self, partition: Partition, arrays: Arrays, nodes: Sequence[Node], tile: int
    ) -> None:
        self._arrays = arrays
        terms = {arg for node in nodes if node.op is JOINT_SUM for arg in node.args}
        totals = [node for node in nodes if partition.rows[node].label < 0 and node not in terms]
        self.count = sum(node.type.size for node in totals)
        vector_bytes = arrays.target.vector_bytes
        crowded = self.count * vector_bytes > arrays.target.l2_bytes // 2
        self._kinds: dict[_Kind, list[Node]] = defaultdict(list)
        for node in totals:
            wide = min(node.shape, default=0) >= (
                _LEAST_WIDE_IF_CROWDED if crowded else _LEAST_WIDE
            )
            scalars = wide and all(map(_is_matrix_product, _terms(node)))
            lanes = 1 if scalars else min(tile, lanes_for([node.dtype], vector_bytes))
            self._kinds[_Kind(node.dtype, COMBINERS[_terms(node)[0].op], lanes)].append(node)
        self._places: dict[Node, Place] = {}
        for kind, members in self._kinds.items():
            pitch, buffer = kind.lanes * kind.dtype.itemsize, Buffer(0)
            for node in members:
                place = Place(buffer, kind.dtype, buffer.size, dense_strides(node.shape, pitch))
                self._places |= dict.fromkeys([node, *_terms(node)], place)
                buffer.size += node.type.size * pitch

    def accumulator(self, node: Node) -> Place:
        return self._places[node]

    def add(self, region: Step) -> None:
        """Add `region` to the program, with the work that starts and finishes its sums."""
        arrays, vector = self._arrays, self._arrays.target.vector_bytes
        arrays.steps.append(region)
        for (dtype, combiner, lanes), members in self._kinds.items():
            count, start = sum(node.type.size for node in members), combiner.start(dtype)
            accumulators = self._places[members[0]].with_strides([dtype.itemsize])
            partials = arrays.temporary((region.chunks, count), dtype)
            clear = array_loop(IDENTITY, [count * lanes], [start], [accumulators], vector)
            region.begin.append(clear)
            region.end.append(self._fold(accumulators, partials, count, lanes, combiner.op))
            gather = IDENTITY._replace(combine=combiner.op)
            for node in members:
                # The axes are given as they are, so that one chunk needs the same kernel as many.
                skip, sizes = self._places[node].offset // lanes, [region.chunks, node.type.size]
                rows = partials.with_strides((count * dtype.itemsize, dtype.itemsize), skip)
                total = arrays.create(node).with_strides((0, dtype.itemsize))
                arrays.steps.append(reduction_step(gather, start, sizes, [rows], total, vector))

    def _fold(self, accumulators: Place, partials: Place, count: int, lanes: int, op: Op) -> Call:
        dtype = accumulators.dtype
        most = lanes if lanes > 1 else lanes_for([dtype], self._arrays.target.vector_bytes)
        return Call(
            Fold(dtype, lanes, op, most if count >= most else 1), [accumulators, partials, count]
        )


def _terms(node: Node) -> Sequence[Node]:
    return node.args if node.op is JOINT_SUM else [node]


def _is_matrix_product(node: Node) -> bool:
    matrices = all(value.ndim == 2 for value in (node, *node.args))
    return node.op is p.contract and node.type.inexact and matrices
