"""Sums over rows: per lane within a chunk, and then over the chunks in a fixed order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Call, Step
from gradatim.compiler.codegen.instructions import neutral
from gradatim.compiler.codegen.kernels.array_loops import array_loop
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, lanes_for
from gradatim.compiler.codegen.kernels.lanes import Fold
from gradatim.compiler.codegen.layout import Buffer, Place, collapse, dense_strides
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.emit.loops import reduction_step
from gradatim.compiler.lowerings import COMBINERS
from gradatim.compiler.schedule.axes import Roles
from gradatim.compiler.schedule.tiling import terms_of
from gradatim.ir import DType, Node, Op


class _Kind(NamedTuple):
    """Accumulators of one kind lie side by side, and are cleared and folded together."""

    dtype: DType
    combine: Op
    lanes: int


class RowSums:
    """The accumulators of a region's reductions over rows, given the lanes of each."""

    def __init__(self, accumulators: Mapping[Node, int], arrays: Arrays) -> None:
        self._arrays = arrays
        self._kinds: dict[_Kind, list[Node]] = defaultdict(list)
        for node, lanes in accumulators.items():
            combine = p.add if node.op is p.scatter_add else COMBINERS[terms_of(node)[0].op].op
            self._kinds[_Kind(node.dtype, combine, lanes)].append(node)
        self._places: dict[Node, Place] = {}
        for kind, members in self._kinds.items():
            pitch, buffer = kind.lanes * kind.dtype.itemsize, Buffer(0)
            for node in members:
                order = _order_of_axes(node)
                strides = dense_strides(tuple(node.shape[axis] for axis in order), pitch)
                place = Place(buffer, kind.dtype, buffer.size, strides).spread(
                    order, range(node.ndim)
                )
                self._places |= dict.fromkeys([node, *terms_of(node)], place)
                buffer.size += node.type.size * pitch

    def accumulator(self, node: Node) -> Place:
        return self._places[node]

    def add(self, region: Step) -> None:
        """Add `region` to the program, with the work that starts and finishes its sums."""
        arrays, vector = self._arrays, self._arrays.target.vector_bytes
        arrays.steps.append(region)
        for (dtype, combine, lanes), members in self._kinds.items():
            count, start = sum(node.type.size for node in members), neutral(combine, dtype)
            accumulators = self._places[members[0]].with_strides([dtype.itemsize])
            partials = arrays.room(region.chunks * count, dtype)
            clear = array_loop(IDENTITY, [count * lanes], [start], [accumulators], vector)
            most = lanes if lanes > 1 else lanes_for([dtype], vector)
            fold = Fold(dtype, lanes, combine, most if count >= most else 1)
            terms = [term for node in members for term in terms_of(node)]
            region.begin.append(clear._replace(nodes=terms))
            region.end.append(Call(fold, [accumulators, partials, count], terms))
            gather = IDENTITY._replace(combine=combine)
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
                step = reduction_step(gather, start, sizes, [rows], total, vector)
                arrays.add(step, terms_of(node))


def _order_of_axes(node: Node) -> tuple[int, ...]:
    """Return the order of the axes in the accumulator. A product's makes it a stack of matrices."""
    term = terms_of(node)[0]
    if term.op is not p.contract:
        return tuple(range(node.ndim))
    left, right, batch, _ = Roles.of(dict(enumerate(term.shape)), *p.contract.labels(term))
    ordered = [*batch, *itertools.chain(*sorted([left, right], key=lambda axes: axes[-1:]))]
    return (*[axis for axis in range(node.ndim) if axis not in ordered], *ordered)
