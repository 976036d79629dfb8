"""Emit a loop over tiles in which some nodes run row-major, as `schedule/layouts.py` chose."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import PRODUCT_PLUS
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, Expression, SizedScalar, Source
from gradatim.compiler.codegen.kernels.row_major import (
    Keys,
    Lines,
    panel_product,
    panels,
    row_loop,
)
from gradatim.compiler.codegen.layout import CACHE_LINE, Buffer, Place, dense_strides
from gradatim.compiler.emit import moves
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.emit.region import Region
from gradatim.compiler.lowerings import COMBINERS, JOINS
from gradatim.compiler.schedule.axes import labels_of, sizes_by_label
from gradatim.compiler.schedule.layouts import is_matrix_product, scalar_label, vector_label
from gradatim.compiler.schedule.tree import Fused, Tiles
from gradatim.compiler.views import regroups, source_of, views_of
from gradatim.ir import Array, DType, Node, Op, Shape, constant


class RowMajorRegion(Region):
    """A value that one layout has and the other needs is transposed when it is first read."""

    def __init__(self, tiles: Tiles, arrays: Arrays) -> None:
        super().__init__(tiles, arrays)
        #: The row-major values. A gather is only its table and its keys, until a copy is needed.
        self._lines: dict[Node, Lines] = {}
        self._copies: dict[tuple[Lines, Shape], Place] = {}
        #: For each stored value, the first node of each kernel that reads it.
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for level in tiles.levels:
            kernels = [(fused.members[0], fused.inputs) for fused in level.fused]
            for reader, args in [*kernels, *[(node, node.args) for node in level.others]]:
                for arg in args:
                    self._readers[source_of(arg)].append(reader)
        #: The values whose axes a reshape merges or splits, which only a dense place allows.
        self._regrouped = {
            source_of(arg)
            for node in tiles.reads
            for arg in node.args
            if any(map(regroups, views_of(arg)))
        }
        self._leaving = tiles.materialised | tiles.spilled
        #: The sums that were taken inside the kernel that computes their terms.
        self._absorbed: set[Node] = set()

    # Places

    def _block(self, shape: Shape, dtype: DType) -> Place:
        """Return room in the scratch for a value whose first axis is the rows."""
        # The extra line keeps values of one shape out of each other's cache sets.
        size = self._tile.size * math.prod(shape[1:]) * dtype.itemsize + CACHE_LINE
        return Place(Buffer(size), dtype, 0, dense_strides((2, *shape[1:]), dtype.itemsize))

    def _result(self, node: Node) -> Place:
        """Return the place in which to compute `node`. What leaves the tile goes there at once."""
        if vector_label(node) < 0:
            return _with_row_stride(self._create([node])[0], 0)
        leaves = node in self._leaving
        place = self._arrays.create(node) if leaves else self._block(node.shape, node.dtype)
        self._lines[node] = Lines(place)
        return place

    def _leave(self, node: Node) -> None:
        if node not in self._lines:
            super()._leave(node)

    def _lines_of(self, node: Node, index: int) -> Lines:
        """Return an argument as it lies, with a true stride along the rows."""
        arg, row = node.args[index], self._row_of(node, index)
        source, here = source_of(arg), self._tiles.reads[node][index]
        if here and source in self._lines:
            lines = self._lines[source]
            return lines._replace(place=lines.place.through(arg))
        spill = None if here else self._arrays.spills.get(source)
        if spill and source.type.size == self._tiles.rows:
            # With one feature, the order of the tiles is that of an array.
            array = spill.with_strides(dense_strides(source.shape, spill.dtype.itemsize))
            return Lines(array.through(arg))
        if row is not None and (here or spill):
            return Lines(_with_row_stride(super()._tile_operand(node, index), row))
        return Lines(self._arrays.place(arg))

    def _read(self, node: Node, index: int, order: Sequence[int]) -> Lines:
        """Return an argument with an axis for each label in `order`, which starts with the rows."""
        lines = self._lines_of(node, index)
        return lines._replace(place=lines.place.spread(labels_of(node)[index], order))

    def _vectors(self, node: Node, index: int, order: Sequence[int]) -> Lines:
        """Do as `_read` does, but so that entries along the last axis are adjacent or the same."""
        lines = self._read(node, index, order)
        if lines.place.strides[-1] in (0, lines.place.dtype.itemsize):
            return lines
        return Lines(self._copy(node, index, lines, order))

    def _matrices(self, node: Node, index: int, order: Sequence[int], vectors: bool) -> Place:
        """Do as `_read` does, for a product. It takes no keys, and its `vectors` are adjacent."""
        lines = self._read(node, index, order)
        apart = vectors and lines.place.strides[-1] != lines.place.dtype.itemsize
        return self._copy(node, index, lines, order) if apart or lines.keys else lines.place

    def _copy(self, node: Node, index: int, lines: Lines, order: Sequence[int]) -> Place:
        sizes = dict(zip(labels_of(node)[index], node.args[index].shape, strict=True))
        return self._dense(lines, tuple(sizes.get(label, 1) for label in order))

    def _dense(self, lines: Lines, shape: Shape) -> Place:
        """Return a row-major copy, in the scratch, which all its readers share."""
        source = lines.place
        if (lines, shape) not in self._copies:
            # An axis along which the value repeats takes no room, unless it is to fill the lanes.
            pairs = zip(shape[:-1], source.strides, strict=False)
            kept = (*[size if stride else 1 for size, stride in pairs], shape[-1])
            copy = self._copies[lines, shape] = self._block(kept, source.dtype)
            if source.in_scratch and source.strides[0] == source.dtype.itemsize:
                self._tile.transfer(kept, 0, copy, source, outward=True)
            else:
                self._loop(IDENTITY, kept[1:], [lines], [Lines(copy)])
        return self._copies[lines, shape]

    def _keys(self, node: Node, size: int) -> Keys:
        place = self._lines_of(node, 1).place
        return Keys(place.with_strides(place.strides[:1]), size)

    def _whole(self, node: Node, index: int) -> Source:
        if self._tiles.reads[node][index] not in self._lines:
            return super()._whole(node, index)
        arg, row = node.args[index], self._row_of(node, index) or 0
        place, keys, _ = self._lines_of(node, index)
        if not keys:
            return place
        axes = tuple(range(arg.ndim))
        order = (row, *axes[:row], *axes[row + 1 :])
        shape = tuple(arg.shape[axis] for axis in order)
        return self._dense(Lines(place.spread(axes, order), keys), shape).spread(order, axes)

    # Work

    def _loop(
        self,
        expression: Expression,
        features: Shape,
        inputs: Sequence[Lines | Array | SizedScalar],
        outputs: Sequence[Lines],
    ) -> None:
        vector = self._arrays.target.vector_bytes
        self._tile.emit(row_loop(expression, features, inputs, outputs, vector))

    def _input(self, node: Node, index: int) -> Lines | Array | SizedScalar:
        arg = node.args[index]
        if source_of(arg).type.size == 1 and not isinstance(x := self._arrays.source(arg), Place):
            return x
        return self._vectors(node, index, range(node.ndim))

    def _fuse(self, fused: Fused) -> None:
        inputs, members, outputs = fused
        if outputs[0] not in self._tiles.row_major:
            super()._fuse(fused)
            return
        self._tile.nodes = list(members)
        readers = {arg: (node, i) for node in members for i, arg in enumerate(node.args)}
        sources = [self._input(*readers[arg]) for arg in inputs]
        values, targets = [], []
        for node in outputs:
            sums = [reader for reader in self._readers[node] if self._absorbs(node, reader)]
            if len(sums) < len(self._readers[node]) or node in self._leaving:
                values.append(node)
                targets.append(Lines(self._result(node)))
            values += [node] * len(sums)
            targets += map(self._total, sums)
            self._absorbed.update(sums)
            self._tile.nodes += sums
        self._loop(Expression.of(members, inputs, values), outputs[0].shape[1:], sources, targets)

    def _absorbs(self, node: Node, reader: Node) -> bool:
        """Whether the kernel that computes `node` can also take the sum that `reader` is."""
        if reader not in self._tiles.row_major or reader.args[0] is not node:
            return False
        if reader.op is p.scatter_add:
            keys = self._tiles.reads[reader][1]
            return keys is None or keys in self._places
        return reader.op is p.reduce_sum and reader.params["axes"] == (node.ndim - 1,)

    def _total(self, node: Node) -> Lines:
        """Return where the terms go, of a sum into a table or along the last axis."""
        if node.op is p.scatter_add:
            return Lines(self._sums.accumulator(node), self._keys(node, node.shape[0]), p.add)
        place = self._result(node)
        return Lines(place.with_strides([*place.strides, 0]), None, p.add)

    def _emit_others(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node not in self._tiles.row_major or node in self._absorbed:
                continue
            self._tile.nodes = [node]
            if node.op is p.gather:
                self._gather(node)
            elif node.op is p.scatter_add:
                terms = self._vectors(node, 0, [self._label(node), *range(1, node.ndim)])
                self._loop(IDENTITY, node.shape[1:], [terms], [self._total(node)])
            elif node.op in JOINS:
                self._join(node)
            elif is_matrix_product(node, self._label(node)):
                self._multiply(node)
            else:
                self._reduce(node)
        super()._emit_others([node for node in nodes if node not in self._tiles.row_major])

    def _gather(self, node: Node) -> None:
        table = node.args[0]
        lines = Lines(self._arrays.place(table), self._keys(node, table.shape[0]))
        dense = lines.place.strides == dense_strides(table.shape, table.dtype.itemsize)
        if node in self._leaving or (node in self._regrouped and not dense):
            self._loop(IDENTITY, node.shape[1:], [lines], [Lines(self._result(node))])
        else:
            self._lines[node] = lines

    def _join(self, node: Node) -> None:
        sources = [self._lines_of(node, index) for index in range(len(node.args))]
        for shape, source, place in moves.copies(node, self._result(node), sources):
            self._loop(IDENTITY, shape[1:], [source], [Lines(place)])

    def _reduce(self, node: Node) -> None:
        """Emit a reduction or a product within each row. Only the lanes' axis stays a loop."""
        vector, sizes = vector_label(node), sizes_by_label(node)
        unrolled = [label for label in sizes if label < 0 and label != vector]
        order = [*[label for label in range(node.ndim) if label != vector], vector]
        operands = [
            self._vectors(node, index, [order[0], *unrolled, *order[1:]])
            for index in range(len(node.args))
        ]
        inputs = [
            x._replace(place=place)
            for places in _at_each(unrolled, sizes, [x.place for x in operands])
            for x, place in zip(operands, places, strict=True)
        ]
        combine = COMBINERS[node.op].op
        target = self._result(node).spread(tuple(range(node.ndim)), order)
        self._loop(
            _chain(combine, len(inputs), products=node.op is p.contract),
            tuple(sizes[label] for label in order[1:]),
            inputs,
            [Lines(target, None, combine if vector < 0 else None)],
        )

    def _multiply(self, node: Node) -> None:
        """Emit a product with weights, or a sum over the rows."""
        row, vector, sizes = self._label(node), vector_label(node), sizes_by_label(node)
        third, labels, target = scalar_label(node, row), labels_of(node), self._arrays.target
        others = [
            label for label, n in sizes.items() if label not in (row, third, vector) and n > 1
        ]
        side = next(index for index, own in enumerate(labels) if vector in own)
        # The axes down and along the left factor.
        m, k = (third, row) if row < 0 else (row, third)
        if node.op is p.contract:
            a = self._matrices(node, 1 - side, [row, *others, third], vectors=False)
        else:
            one = self._arrays.place(constant(np.ones((), node.dtype)))
            a = one.spread((), [row, *others, third])
        a = a.spread((row, *others, third), [m, *others, k])
        if row < 0:
            b = self._matrices(node, side, [k, *others, vector], vectors=True)
        else:
            b = self._read(node, side, [k, *others, vector]).place
        c = self._sums.accumulator(node) if row < 0 else self._result(node)
        c, size = c.spread(tuple(range(node.ndim)), [m, *others, vector]), sizes.get(third, 1)
        for start, features in panels(sizes[vector], node.dtype, target):
            for x, y, z in _at_each(others, sizes, [a, b, c]):
                y, z = (w.with_strides(w.strides, start * w.strides[1]) for w in (y, z))
                y = y if row < 0 else self._arrays.dense_copy(y, (size, features), [node])
                self._tile.emit(panel_product(x, y, z, size, features, row < 0, target))


def _with_row_stride(place: Place, row: int) -> Place:
    """Return a place that has its rows in the lanes, with the stride between those."""
    return place.with_strides(p.resized(place.strides, row, place.dtype.itemsize))


def _at_each(
    labels: Sequence[int], sizes: dict[int, int], places: Sequence[Place]
) -> Iterator[list[Place]]:
    """Yield `places` at each position along `labels`, which are their axes after the first."""
    end = 1 + len(labels)
    starts = [x.starts([sizes[label] for label in labels], x.strides[1:end]) for x in places]
    for together in zip(*starts, strict=True):
        pairs = zip(together, places, strict=True)
        yield [at.with_strides([x.strides[0], *x.strides[end:]]) for at, x in pairs]


def _chain(combine: Op, count: int, products: bool) -> Expression:
    """Return the expression that combines `count` inputs in turn, or adds their pairs' products."""
    if products:
        steps = [(PRODUCT_PLUS, (i, i + 1, count + i // 2 - 1), ()) for i in range(2, count, 2)]
        return Expression(((p.mul, (0, 1), ()), *steps), (count + len(steps),))
    links = [(combine, (count + i - 2 if i > 1 else 0, i), ()) for i in range(1, count)]
    return Expression(tuple(links), (count + len(links) - 1,))
