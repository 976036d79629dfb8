"""Sums over rows: tile by tile within a chunk, and then over the chunks in a fixed order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Call, KernelStep
from gradatim.compiler.codegen.instructions import neutral
from gradatim.compiler.codegen.kernels.array_loops import array_loop
from gradatim.compiler.codegen.kernels.chunks import CombineChunks, KeepChunk
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, lanes_for
from gradatim.compiler.codegen.layout import Buffer, Place, dense_strides
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.lowerings import COMBINERS
from gradatim.compiler.schedule.axes import Roles
from gradatim.compiler.schedule.cost import loop_chunks
from gradatim.compiler.schedule.tiling import terms_of
from gradatim.ir import DType, Node, Op


class _Kind(NamedTuple):
    """Accumulators of one kind lie side by side, and are cleared and copied together."""

    dtype: DType
    combine: Op


class RowSums:
    """The accumulators of a region's reductions over rows."""

    def __init__(self, totals: Iterable[Node], arrays: Arrays) -> None:
        self._arrays = arrays
        self._kinds: dict[_Kind, list[Node]] = defaultdict(list)
        for node in totals:
            combine = p.add if node.op is p.scatter_add else COMBINERS[terms_of(node)[0].op].op
            self._kinds[_Kind(node.dtype, combine)].append(node)
        self._places: dict[Node, Place] = {}
        for (dtype, _), members in self._kinds.items():
            buffer = Buffer(0)
            for node in members:
                order = _order_of_axes(node)
                strides = dense_strides(tuple(node.shape[axis] for axis in order), dtype.itemsize)
                place = Place(buffer, dtype, buffer.size, strides).spread(order, range(node.ndim))
                self._places |= dict.fromkeys([node, *terms_of(node)], place)
                buffer.size += node.type.nbytes

    def accumulator(self, node: Node) -> Place:
        return self._places[node]

    def add(self, region: KernelStep) -> None:
        """Add `region` to the program, with the work that starts and finishes its sums."""
        arrays, vector = self._arrays, self._arrays.target.vector_bytes
        calls: list[Call] = []
        reordered: dict[Node, Place] = {}
        entries = 0
        for (dtype, combine), members in self._kinds.items():
            count, start = sum(node.type.size for node in members), neutral(combine, dtype)
            accumulators = self._places[members[0]].with_strides([dtype.itemsize])
            partials, line = arrays.room(region.chunks * count, dtype), count * dtype.itemsize
            terms = [term for node in members for term in terms_of(node)]
            clear = array_loop(IDENTITY, [count], [start], [accumulators], vector)
            region.begin.append(clear._replace(nodes=terms))
            region.end.append(Call(KeepChunk(), [accumulators, partials, line], terms))
            for node in members:
                own, size = self._places[node], node.type.size
                if own.strides == dense_strides(node.shape, dtype.itemsize):
                    total = arrays.create(node)
                else:
                    total = reordered[node] = arrays.room(size, dtype).with_strides(own.strides)
                lanes = lanes_for([dtype], vector)
                kernel = CombineChunks(dtype, lanes if size >= lanes else 1, combine)
                source = partials.with_strides((), own.offset)
                args: list[int | Place] = [source, line, region.chunks, total, entries, size]
                calls.append(Call(kernel, args, terms_of(node)))
                entries += size
        arrays.steps.append(region)
        if calls:
            # One step for all the sums has enough work to share, where each alone would not.
            arrays.steps.append(
                KernelStep(entries, *loop_chunks(entries * region.chunks, entries), calls)
            )
        for node, total in reordered.items():
            arrays.loop(IDENTITY, node.shape, [total], [arrays.create(node)], terms_of(node))


def _order_of_axes(node: Node) -> tuple[int, ...]:
    """Return the order of the axes in the accumulator. A product's makes it a stack of matrices."""
    term = terms_of(node)[0]
    if term.op is not p.contract:
        return tuple(range(node.ndim))
    left, right, batch, _ = Roles.of(dict(enumerate(term.shape)), *p.contract.labels(term))
    ordered = [*batch, *itertools.chain(*sorted([left, right], key=lambda axes: axes[-1:]))]
    return (*[axis for axis in range(node.ndim) if axis not in ordered], *ordered)
