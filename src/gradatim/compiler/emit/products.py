"""Stack the matrix products of one level that share their weights, or their accumulator."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Call, KernelStep
from gradatim.compiler.codegen.kernels.matmul import (
    Blocks,
    FeaturesToLanes,
    Pack,
    Product,
    RowProduct,
    WideRowProduct,
    even_blocks,
)
from gradatim.compiler.codegen.kernels.tile_loops import RUN
from gradatim.compiler.codegen.layout import CACHE_LINE, Buffer, Place, collapse
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.schedule.axes import Roles
from gradatim.compiler.schedule.cost import loop_chunks, packs_weights, transposes_for_sums
from gradatim.ir import Node

_TALLEST_BLOCK = 6


class Factor(NamedTuple):
    place: Place
    labels: p.Labels


class _Axis(NamedTuple):
    """Axes that two operands can each walk as one."""

    size: int
    first_stride: int
    second_stride: int


def _as_one(labels: Sequence[int], sizes: dict[int, int], *operands: Factor) -> _Axis | None:
    known = [dict(zip(own, place.strides, strict=True)) for place, own in operands]
    strides = [[each.get(label, 0) for label in labels] for each in known]
    merged, (first, second) = collapse(tuple(sizes[label] for label in labels), strides)
    return _Axis(math.prod(merged), sum(first), sum(second)) if len(merged) <= 1 else None


def _starts(labels: Sequence[int], sizes: dict[int, int], operand: Factor) -> list[Place]:
    """Return where `operand` starts at each position along `labels`."""
    strides = operand.place.spread(operand.labels, labels).strides
    return operand.place.starts([sizes[label] for label in labels], strides)


def _each_matrix(
    batch: Sequence[int], sizes: dict[int, int], *operands: Factor
) -> Iterator[list[Factor]]:
    """Yield the operands at each position along `batch`."""
    for places in zip(*[_starts(batch, sizes, operand) for operand in operands], strict=True):
        pairs = zip(places, operands, strict=True)
        yield [Factor(at.with_strides(place.strides), labels) for at, (place, labels) in pairs]


class _Stack(NamedTuple):
    """What products must share to be one call: a matrix, and the two axes of that."""

    matrix: Place
    down: _Axis
    across: _Axis


class Products:
    """Collects products. Those whose axes don't reduce to matrices are refused, for plain loops."""

    def __init__(self, arrays: Arrays, rows: int, tile: int, filled: int) -> None:
        self._arrays = arrays
        self._target = arrays.target
        self._rows = rows
        self._tile = tile
        self._filled = filled
        self._widest = 2 if self._target.registers == 16 else 4
        self._within_rows: dict[_Stack, list[tuple[Place, Place]]] = defaultdict(list)
        self._over_rows: dict[_Stack, list[tuple[Place, Place]]] = defaultdict(list)
        self._nodes: dict[_Stack, list[Node]] = defaultdict(list)

    def stack(
        self, node: Node, sizes: dict[int, int], x: Factor, weights: Factor, out: Factor
    ) -> bool:
        """Take a product of rows with weights. `sizes` has every label but that of the rows."""
        if weights.place.in_scratch:
            x, weights = weights, x
        roles = Roles.of(sizes, x.labels, weights.labels)
        others, columns, batch, summed = roles
        if weights.place.in_scratch or not roles.few_matrices(sizes):
            return False
        columns.sort()
        summed.sort(key=lambda label: -x.place.strides[x.labels.index(label)])
        if not _as_one(summed, sizes, x, x) or not _as_one(columns, sizes, out, out):
            return False
        if not all(_as_one(axes, sizes, weights, weights) for axes in (summed, columns)):
            weights = self._reordered(node, weights, [*batch, *summed, *columns], sizes)
        down, across = _as_one(summed, sizes, weights, x), _as_one(columns, sizes, weights, out)
        assert down and across
        for matrix, *ends in _each_matrix(batch, sizes, weights, x, out):
            pairs = zip(*[_starts(others, sizes, end) for end in ends], strict=True)
            stack = _Stack(matrix.place.with_strides(()), down, across)
            self._within_rows[stack] += pairs
            self._nodes[stack].append(node)
        return True

    def _reordered(
        self, node: Node, weights: Factor, labels: list[int], sizes: dict[int, int]
    ) -> Factor:
        """Return a copy of `weights`, made before the region runs, with its axes in this order."""
        source = weights.place.spread(weights.labels, labels)
        shape = tuple(sizes[label] for label in labels)
        return Factor(self._arrays.dense_copy(source, shape, [node]), tuple(labels))

    def stack_over_rows(
        self, node: Node, sizes: dict[int, int], a: Factor, b: Factor, sums: Factor
    ) -> bool:
        """Take a product that sums over the rows, as a weight's gradient does."""
        left, right, batch, summed = roles = Roles.of(sizes, a.labels, b.labels)
        # The kernels want the sums adjacent along `across`.
        innermost = min([*left, *right, *batch], key=sums.place.strides.__getitem__, default=None)
        if innermost in left:
            a, b, left, right = b, a, right, left
        down, across = _as_one(left, sizes, sums, a), _as_one(right, sizes, sums, b)
        if not roles.few_matrices(sizes) or not down or not across or innermost not in right:
            return False
        for matrix, *ends in _each_matrix(batch, sizes, sums, a, b):
            pairs = zip(*[_starts(summed, sizes, end) for end in ends], strict=True)
            stack = _Stack(matrix.place.with_strides(()), down, across)
            self._over_rows[stack] += pairs
            self._nodes[stack].append(node)
        return True

    def take_calls(self) -> list[Call]:
        """Return the calls for the products taken so far, and forget them."""
        calls: list[Call] = []
        for stack, pairs in self._over_rows.items():
            # A call reads its operands once for each block of sums, so they must stay in the cache.
            each = (
                (stack.down.size + stack.across.size) * self._filled * stack.matrix.dtype.itemsize
            )
            most = int(min(len(pairs), max(1, self._target.l2_bytes // 2 // each)))
            for start in range(0, len(pairs), most):
                some = self._calls_over_rows(stack, pairs[start : start + most])
                calls += [call._replace(nodes=self._nodes[stack]) for call in some]
        calls += [self._product_call(*item) for item in self._within_rows.items()]
        self._nodes.clear()
        self._over_rows.clear()
        self._within_rows.clear()
        return calls

    def _columns(
        self, pairs: Sequence[tuple[Place, Place]], run: int = 1
    ) -> list[tuple[Place, Place]]:
        offsets = range(
            0, self._filled * pairs[0][0].dtype.itemsize, run * self._target.vector_bytes
        )
        return [(a.with_strides((), o), b.with_strides((), o)) for a, b in pairs for o in offsets]

    def _product_call(self, stack: _Stack, pairs: Sequence[tuple[Place, Place]]) -> Call:
        weights, down, across = stack
        columns, lanes = self._columns(pairs), self._target.vector_bytes // weights.dtype.itemsize
        width = min(len(pairs) * self._tile // lanes, self._widest)
        columns += columns[-1:] * (-len(columns) % width)
        blocks = even_blocks(across.size, _TALLEST_BLOCK)
        itemsize, step = weights.dtype.itemsize, across.first_stride
        size, uses = down.size * across.size * itemsize, len(pairs) * self._rows
        packed = step == itemsize and packs_weights(size, uses)
        panels: list[int | Place] = []
        for some in blocks:
            source, line = weights.with_strides((), some.start * step), some.size * step
            if packed:
                panels += [self._pack(stack, source, some), line, down.size * line, some.repeats]
            else:
                panels += [source, down.first_stride, line, some.repeats]
        # Weights that lie in place are fetched a line ahead, for the blocks that follow.
        ahead = CACHE_LINE * (8 if packed else 1)
        sizes = [step, ahead, down.size, down.second_stride, across.second_stride, len(columns)]
        kernel = Product(weights.dtype, lanes, tuple(some.size for some in blocks), width)
        return Call(kernel, [*panels, *sizes, *itertools.chain(*columns)], self._nodes[stack])

    def _pack(self, stack: _Stack, source: Place, blocks: Blocks) -> Place:
        """Copy weights, before the region runs, into the order in which the kernel reads them."""
        down, entries = stack.down, blocks.repeats * stack.down.size * blocks.size
        packed = self._arrays.room(entries, source.dtype)
        call = Call(Pack(source.dtype, blocks.size), [source, down.first_stride, down.size, packed])
        # Weights are in the cache, and move at twice the speed of other arrays.
        part, chunks = loop_chunks(entries // 2, blocks.repeats)
        self._arrays.prepare(
            KernelStep(blocks.repeats, part, chunks, [call]), source, packed, self._nodes[stack]
        )
        return packed

    def _calls_over_rows(
        self, stack: _Stack, pairs: Sequence[tuple[Place, Place]]
    ) -> Iterator[Call]:
        lanes = self._target.vector_bytes // stack.matrix.dtype.itemsize
        columns = len(pairs) * self._tile // lanes
        if transposes_for_sums(stack.down.size, stack.across.size, columns, lanes):
            return self._wide_calls(stack, pairs)
        return self._row_product_calls(stack, pairs)

    def _row_product_calls(
        self, stack: _Stack, pairs: Sequence[tuple[Place, Place]]
    ) -> Iterator[Call]:
        sums, down, across = stack
        lanes = self._target.vector_bytes // sums.dtype.itemsize
        run = min(self._tile // lanes, RUN)
        runs = self._columns(pairs, run)
        # A height that divides the matrix needs only one kernel.
        heights = (3,) if self._target.registers == 16 else (6, 5, 4)
        tallest = next((height for height in heights if down.size % height == 0), heights[0])
        spans = even_blocks(across.size, min(4, lanes))
        for m, n in itertools.product(even_blocks(down.size, tallest), spans):
            corner = sums.with_strides(
                (), m.start * down.first_stride + n.start * across.first_stride
            )
            skips = m.start * down.second_stride, n.start * across.second_stride
            table = [
                x.with_strides((), skip)
                for pair in runs
                for x, skip in zip(pair, skips, strict=True)
            ]
            sizes = [m.repeats, n.repeats, down.second_stride, across.second_stride, len(runs)]
            kernel = RowProduct(sums.dtype, lanes, m.size, n.size, run)
            yield Call(kernel, [corner, down.first_stride, *sizes, *table])

    def _wide_calls(self, stack: _Stack, pairs: Sequence[tuple[Place, Place]]) -> Iterator[Call]:
        sums, down, across = stack
        vector = self._target.vector_bytes
        lanes = vector // sums.dtype.itemsize
        groups, columns = (across.size + lanes - 1) // lanes, [b for _, b in self._columns(pairs)]
        # The extra line keeps the groups out of each other's cache sets.
        pitch = len(columns) * lanes * vector + CACHE_LINE
        transposed = Place(Buffer(groups * pitch), sums.dtype, 0, ())
        sizes = [pitch, across.size, across.second_stride, len(columns)]
        yield Call(FeaturesToLanes(sums.dtype, lanes), [transposed, *sizes, *columns])
        spans = [(blocks, lanes) for blocks in even_blocks(groups, self._widest)]
        if ragged := int(across.size % lanes):
            (start, size, repeats), _ = spans.pop()
            spans += [(Blocks(start, size, repeats - 1), lanes)] * (repeats > 1)
            spans.append((Blocks(groups - size, size, 1), ragged))
        for (n, last), m in itertools.product(spans, even_blocks(down.size, _TALLEST_BLOCK)):
            corner = sums.with_strides((), m.start * down.first_stride + n.start * vector)
            panel = transposed.with_strides((), n.start * pitch)
            sizes = [m.repeats, n.repeats, down.second_stride, self._filled, len(pairs)]
            table = [a.with_strides((), m.start * down.second_stride) for a, _ in pairs]
            kernel = WideRowProduct(sums.dtype, lanes, m.size, n.size, last)
            yield Call(kernel, [corner, down.first_stride, panel, pitch, *sizes, *table])
