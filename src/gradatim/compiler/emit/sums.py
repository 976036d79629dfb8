"""Sums over rows: per lane within a chunk, and then over the chunks in a fixed order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Call, Step
from gradatim.compiler.codegen.instructions import COMBINERS, JOINT_SUM, Combiner
from gradatim.compiler.codegen.kernels.array_loops import array_loop, reduction_step
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, lanes_for
from gradatim.compiler.codegen.kernels.lanes import Fold
from gradatim.compiler.codegen.layout import Buffer, Place, collapse, dense_strides
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.emit.products import Roles
from gradatim.compiler.schedule.partition import Partition
from gradatim.ir import DType, Node, Op

# From this width a matrix of sums holds scalars, not vectors: sooner if the cache is short of room.
_LEAST_WIDE = 48
_LEAST_WIDE_IF_CROWDED = 16
_LEAST_WORK_PER_SUM = 2048
_LEAST_WORK_PER_TABLE_ENTRY = 512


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
        in_tables = sum(node.type.size for node in totals if node.op is p.scatter_add)
        count = sum(node.type.size for node in totals) - in_tables
        #: The least work, in multiply-adds, for which a chunk may clear and fold all the sums.
        self.least_work = _LEAST_WORK_PER_SUM * count + _LEAST_WORK_PER_TABLE_ENTRY * in_tables
        vector_bytes = arrays.target.vector_bytes
        crowded = count * vector_bytes > arrays.target.l2_bytes // 2
        self._kinds: dict[_Kind, list[Node]] = defaultdict(list)
        for node in totals:
            least = _LEAST_WIDE_IF_CROWDED if crowded else _LEAST_WIDE
            table = node.op is p.scatter_add
            scalars = table or all(_width(term) >= least for term in _terms(node))
            lanes = 1 if scalars else min(tile, lanes_for([node.dtype], vector_bytes))
            combiner = COMBINERS[p.reduce_sum if table else _terms(node)[0].op]
            self._kinds[_Kind(node.dtype, combiner, lanes)].append(node)
        self._places: dict[Node, Place] = {}
        for kind, members in self._kinds.items():
            pitch, buffer = kind.lanes * kind.dtype.itemsize, Buffer(0)
            for node in members:
                order = _order_of_axes(node)
                strides = dense_strides(tuple(node.shape[axis] for axis in order), pitch)
                place = Place(buffer, kind.dtype, buffer.size, strides).spread(
                    order, range(node.ndim)
                )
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
                order = _order_of_axes(node)
                total = arrays.create(node).spread(tuple(range(node.ndim)), order)
                shape, (strides,) = collapse(tuple(node.shape[i] for i in order), [total.strides])
                # The chunks stay an axis, so that one of them needs the same kernel as many.
                sizes = [region.chunks, *(shape or [1])]
                total = total.with_strides([0, *(strides or [dtype.itemsize])])
                inner = dense_strides(tuple(shape), dtype.itemsize) or [dtype.itemsize]
                skip = self._places[node].offset // lanes
                rows = partials.with_strides([count * dtype.itemsize, *inner], skip)
                arrays.steps.append(reduction_step(gather, start, sizes, [rows], total, vector))

    def _fold(self, accumulators: Place, partials: Place, count: int, lanes: int, op: Op) -> Call:
        dtype = accumulators.dtype
        most = lanes if lanes > 1 else lanes_for([dtype], self._arrays.target.vector_bytes)
        return Call(
            Fold(dtype, lanes, op, most if count >= most else 1), [accumulators, partials, count]
        )


def _terms(node: Node) -> Sequence[Node]:
    return node.args if node.op is JOINT_SUM else [node]


def _roles(node: Node) -> Roles:
    return Roles.of(dict(enumerate(node.shape)), *p.contract.labels(node))


def _order_of_axes(node: Node) -> tuple[int, ...]:
    """Return the order of the axes in the accumulator. A product's makes it a stack of matrices."""
    term = _terms(node)[0]
    if term.op is not p.contract:
        return tuple(range(node.ndim))
    left, right, batch, _ = _roles(term)
    ordered = [*batch, *itertools.chain(*sorted([left, right], key=lambda axes: axes[-1:]))]
    return (*[axis for axis in range(node.ndim) if axis not in ordered], *ordered)


def _width(node: Node) -> int:
    """Return the shorter side of the matrices that `node` makes, or zero if it makes none."""
    if node.op is not p.contract or not node.type.inexact:
        return 0
    left, right, _, _ = roles = _roles(node)
    last_two = [*left, *right] in ([node.ndim - 2, node.ndim - 1], [node.ndim - 1, node.ndim - 2])
    plain = left and right and last_two and roles.few_matrices(dict(enumerate(node.shape)))
    return min(node.shape[-2:]) if plain else 0
