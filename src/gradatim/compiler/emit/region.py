"""Emit a loop over tiles: all its work, forward and backward, on rows that stay in the cache."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import KernelStep
from gradatim.compiler.codegen.instructions import neutral
from gradatim.compiler.codegen.kernels.batched_products import batched_product
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, PRODUCT, Expression, Source
from gradatim.compiler.codegen.kernels.routines import Routine, matrix_call, stack_of
from gradatim.compiler.codegen.layout import Place, round_up, without
from gradatim.compiler.emit import moves
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.emit.products import Factor, Products
from gradatim.compiler.emit.sums import RowSums
from gradatim.compiler.emit.tile import Tile
from gradatim.compiler.lowerings import COMBINERS, LOOKUPS
from gradatim.compiler.schedule.axes import labels_of, sizes_by_label
from gradatim.compiler.schedule.fusion import functions_first
from gradatim.compiler.schedule.tree import Fused, Level, Tiles
from gradatim.compiler.views import VIEWS, source_of, views_of
from gradatim.ir import Node, array_type


class Region:
    """The places of the values in one loop over tiles, while its calls are emitted."""

    def __init__(self, tiles: Tiles, arrays: Arrays) -> None:
        self._tiles = tiles
        self._arrays = arrays
        self._label = tiles.labels.__getitem__
        self._tile = Tile(tiles.size, tiles.filled, arrays.target.vector_bytes)
        self._sums = RowSums(tiles.accumulators, arrays)
        self._products = Products(arrays, tiles.rows, tiles.size, tiles.filled)
        self._places: dict[Node, Place] = {}
        self._imported: dict[Hashable, Place] = {}

    def emit(self) -> None:
        """Add the region's steps to the program."""
        tiles, tile = self._tiles, self._tile
        for level in tiles.levels:
            self._emit_level(level)
        self._sums.add(KernelStep(tiles.rows, tiles.filled, tiles.chunks, tile.body, tile.ragged))

    def _emit_level(self, level: Level) -> None:
        for fused in level.fused:
            self._fuse(fused)
        self._emit_others(level.others)
        for node in level.stored:
            self._tile.nodes = [node]
            self._leave(node)

    def _leave(self, node: Node) -> None:
        """Copy `node` out of the tile, if it is needed there."""
        if node in self._tiles.materialised:
            places = self._arrays.create(node), self._places[node]
            self._tile.transfer(node.shape, self._label(node), *places, outward=True)
        elif node in self._tiles.spilled:
            self._spill(node)

    def _spill(self, node: Node) -> None:
        rows = round_up(self._tiles.rows, self._tile.lanes(node.dtype))
        features = without(node.shape, self._label(node))
        spill = self._arrays.spills[node] = self._arrays.room(
            rows * math.prod(features), node.dtype
        )
        self._tile.spill(features, self._places[node], spill, outward=True)

    def _create(self, nodes: Sequence[Node]) -> list[Place]:
        places = self._tile.block([node.type for node in nodes], self._label(nodes[0]))
        self._places.update(zip(nodes, places, strict=True))
        return places

    def _row_of(self, node: Node, index: int) -> int | None:
        labels = labels_of(node)[index]
        return labels.index(self._label(node)) if self._label(node) in labels else None

    def _operand(self, node: Node, index: int, as_tile: bool = False) -> Source:
        """Return where `node` finds an argument: in the scratch, unless all rows share it."""
        arg, row = node.args[index], self._row_of(node, index)
        source = source_of(arg)
        spill = self._arrays.spills.get(source)
        if spill and source not in self._places:
            features = without(source.shape, self._label(source))
            self._tile.spill(features, self._create([source])[0], spill, outward=False)
        if spill or self._tiles.reads[node][index] in self._places:
            place, axis = self._places[source], self._label(source)
            for view in views_of(arg):
                axis = p.primitive_of(view).labels(view)[0][axis] or 0
                place = place.view(view, axis)
            return place
        whole = self._whole(node, index)
        shared = row is None or not isinstance(whole, Place) or whole.strides[row] == 0
        if row is None or (shared and not as_tile):
            return whole
        if (arg, row) not in self._imported:
            # An axis along which the array repeats takes no room.
            array = whole if isinstance(whole, Place) else self._arrays.place(arg)
            shape = tuple(n if array.strides[i] or i == row else 1 for i, n in enumerate(arg.shape))
            (place,) = self._tile.block([array_type(shape, arg.dtype)], row)
            self._imported[arg, row] = place
            self._tile.transfer(shape, row, array, place, outward=False)
        return self._imported[arg, row]

    def _whole(self, node: Node, index: int) -> Source:
        """Return where an argument lies that doesn't have its rows in the lanes."""
        return self._arrays.source(node.args[index])

    def _tile_operand(self, node: Node, index: int) -> Place:
        place = self._operand(node, index, as_tile=True)
        return place if isinstance(place, Place) else self._arrays.place(node.args[index])

    def _dense_operand(self, node: Node, index: int) -> Place:
        arg, row = node.args[index], self._row_of(node, index)
        place = self._tile_operand(node, index)
        if row is None or arg.op not in VIEWS:
            return place
        (copy,) = self._tile.block([arg.type], row)
        self._tile.loop(IDENTITY, without(arg.shape, row), [place], [copy])
        return copy

    def _fuse(self, fused: Fused) -> None:
        parts = functions_first(fused)
        # One block gives a value and its derivatives the same strides, so products can stack them.
        self._create([node for part in parts for node in part.outputs])
        for inputs, members, outputs in parts:
            self._tile.nodes = members
            readers = {arg: (node, i) for node in members for i, arg in enumerate(node.args)}
            sources = [self._operand(*readers[arg]) for arg in inputs]
            features = without(outputs[0].shape, self._label(outputs[0]))
            targets = [self._places[node] for node in outputs]
            self._tile.loop(Expression.of(members, inputs, outputs), features, sources, targets)

    def _emit_others(self, nodes: Sequence[Node]) -> None:
        blocks: dict[Hashable, list[Node]] = defaultdict(list)
        for node in nodes:
            if self._label(node) >= 0:
                weights = [
                    source_of(a) for i, a in enumerate(node.args) if self._row_of(node, i) is None
                ]
                blocks[node.type, self._label(node), *(weights or [node])].append(node)
        for group in blocks.values():
            self._create(group)
        # Products run last of all, and must still find the zeros put in their padding.
        for node in sorted(nodes, key=lambda node: node.op is p.contract):
            self._tile.nodes = [node]
            if node.op in COMBINERS:
                self._combine(node)
                continue
            if node.op in LOOKUPS:
                self._look_up(node)
                continue
            if isinstance(node.op, Routine):
                self._on_matrices(node)
                continue
            sources = [self._operand(node, index) for index in range(len(node.args))]
            for shape, source, place in moves.copies(node, self._places[node], sources):
                self._tile.loop(IDENTITY, without(shape, self._label(node)), [source], [place])
        for call in self._products.take_calls():
            self._tile.emit(call)

    def _on_matrices(self, node: Node) -> None:
        args = [self._tile_operand(node, index) for index in range(len(node.args))]
        stack, lanes = without(stack_of(node), self._label(node)), self._tile.lanes(node.dtype)
        self._tile.emit(matrix_call(node, stack, [self._places[node], *args], lanes))

    def _look_up(self, node: Node) -> None:
        row = self._label(node)
        if row < 0:
            values, indices = (self._tile_operand(node, index) for index in range(2))
            self._tile.add_rows(node, values, indices, self._sums.accumulator(node))
            return
        result = self._places[node]
        if (start := moves.filling(node)) is not None:
            self._tile.loop(IDENTITY, without(node.shape, row), [start], [result])
        *data, keys = range(len(node.args))
        # Keys that all rows share stay where they are, so that whole lines move at once.
        shared = self._operand(node, keys)
        args = [self._tile_operand(node, index) for index in data]
        args.append(shared if isinstance(shared, Place) else self._arrays.place(node.args[keys]))
        self._tile.look_up(moves.access(node, result, args, self._arrays.place), row)

    def _destination(self, node: Node) -> Place:
        """Return the place in which a reduction or a contraction gathers its terms."""
        return self._sums.accumulator(node) if self._label(node) < 0 else self._places[node]

    def _start(self, node: Node) -> None:
        start = neutral(COMBINERS[node.op].op, node.dtype)
        self._tile.loop(
            IDENTITY, without(node.shape, self._label(node)), [start], [self._destination(node)]
        )

    def _combine(self, node: Node) -> None:
        """Emit a reduction or a contraction."""
        row, sizes = self._label(node), sizes_by_label(node)
        labels = p.primitive_of(node).labels(node)
        summed = [label for label, size in sizes.items() if label < 0 and size > 1]
        # A product adds in the order of memory, so each pass must find its operands laid out alike.
        dense = node.op is p.contract and row >= 0 and len(summed) > 1
        read = self._dense_operand if dense else self._tile_operand
        operands = [Factor(read(node, i), own) for i, own in enumerate(labels)]
        combine = COMBINERS[node.op].op
        start = neutral(combine, node.dtype)
        if row < 0:
            for arg, (place, own) in zip(node.args, operands, strict=True):
                self._tile.clear_padding(without(arg.shape, own.index(row)), place, start)
        operands.append(Factor(self._destination(node), tuple(range(node.ndim))))
        del sizes[row]
        if node.op is p.contract and node.type.inexact:
            stack = self._products.stack_over_rows if row < 0 else self._products.stack
            if stack(node, sizes, *operands):
                return
        if row >= 0:
            self._start(node)
        over = sorted(sizes, key=lambda label: (label >= 0, abs(label)))
        *sources, target = (place.spread(own, over) for place, own in operands)
        shape = tuple(sizes[label] for label in over)
        matrices = node.op is p.contract and node.type.inexact and row >= 0
        if matrices and (call := batched_product(shape, [*sources, target], self._arrays.target)):
            self._tile.emit(call)
            return
        expression = (PRODUCT if node.op is p.contract else IDENTITY)._replace(combine=combine)
        self._tile.loop(expression, shape, sources, [target], row < 0)
