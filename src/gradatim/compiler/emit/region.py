"""Lower a region: all its work, forward and backward, on one tile of rows inside the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Step
from gradatim.compiler.codegen.instructions import COMBINERS, JOINT_SUM, LOOKUPS
from gradatim.compiler.codegen.kernels import gathering
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, PRODUCT, Expression, Source
from gradatim.compiler.codegen.layout import Place, round_up, without
from gradatim.compiler.emit.arrays import Arrays, pieces
from gradatim.compiler.emit.products import Operand, Products
from gradatim.compiler.emit.sums import RowSums
from gradatim.compiler.emit.tile import Tile
from gradatim.compiler.schedule.fusion import Fused, schedule
from gradatim.compiler.schedule.partition import Partition, labels_of, sizes_by_label, work_of
from gradatim.compiler.views import VIEWS, source_of, views_of
from gradatim.ir import Node, array_type

_MOST_CHUNKS = 64
# Multiply-adds in a chunk: enough to be worth handing to a thread.
_LEAST_WORK = 100_000


class Region:
    """Lowers `nodes`, which share their rows, and hands out `results` as whole arrays."""

    def __init__(
        self, partition: Partition, arrays: Arrays, nodes: Sequence[Node], results: Collection[Node]
    ) -> None:
        self._partition = partition
        self._arrays = arrays
        self._nodes = [node for node in nodes if node.op is not JOINT_SUM]
        self._results = results
        self._inside = set(nodes)
        self._rows = partition.rows[nodes[0]].size
        self._tile = Tile(self._nodes, partition, arrays.target)
        self._sums = RowSums(partition, arrays, nodes, self._tile.size)
        self._places: dict[Node, Place] = {}
        self._imported: dict[Hashable, Place] = {}
        self._products = Products(arrays, self._tile.size, self._tile.filled)

    def _label(self, node: Node) -> int:
        return self._partition.rows[node].label

    def lower(self) -> str:
        """Add the region's steps to the program, and return a line about it."""
        reads = {
            node: [self._in_tile(node, i) for i in range(len(node.args))] for node in self._nodes
        }
        for level in schedule(reads, self._results):
            for fused in level.fused:
                self._fuse(fused)
            self._lower_others(level.others)
            for node in (*[n for fused in level.fused for n in fused.outputs], *level.others):
                if node in self._results and self._label(node) >= 0:
                    self._hand_out(node)
        tile, work = self._tile, sum(map(work_of, self._nodes))
        most = max(2, work // max(1, self._sums.least_work))
        chunks = max(1, min(work // _LEAST_WORK, most, -(-self._rows // tile.filled), _MOST_CHUNKS))
        # A power of two divides evenly among the usual numbers of cores.
        chunks = 1 << (chunks.bit_length() - 1)
        self._sums.add(Step(self._rows, tile.filled, chunks, tile.body, tile.ragged))
        size = f"{len(self._nodes)} operations on {self._rows} rows"
        return f"native: {size}, in tiles of {tile.filled}"

    def _hand_out(self, node: Node) -> None:
        row, arrays = self._label(node), self._arrays
        if node in self._partition.handed_out or not node.type.inexact:
            self._tile.transfer(node.shape, row, self._places[node], arrays.create(node))
            return
        rows, features = (
            round_up(self._rows, self._tile.lanes(node.dtype)),
            without(node.shape, row),
        )
        arrays.stashes[node] = arrays.temporary((rows, *features), node.dtype)
        self._tile.stash(features, self._places[node], arrays.stashes[node], outward=True)

    def _create(self, nodes: Sequence[Node]) -> list[Place]:
        places = self._tile.block([node.type for node in nodes], self._label(nodes[0]))
        self._places.update(zip(nodes, places, strict=True))
        return places

    def _in_tile(self, node: Node, index: int) -> Node | None:
        edge = self._partition.edges[node][index]
        inside = edge.source in self._inside and self._partition.stays_in_tile(node, edge)
        return edge.source if inside else None

    def _row_of(self, node: Node, index: int) -> int | None:
        labels = labels_of(node)[index]
        return labels.index(self._label(node)) if self._label(node) in labels else None

    def _operand(self, node: Node, index: int, as_tile: bool = False) -> Source:
        """Return where `node` finds an argument: in the scratch, unless all rows share it."""
        arg, row = node.args[index], self._row_of(node, index)
        source = source_of(arg)
        stash = self._arrays.stashes.get(source)
        if stash and source not in self._places:
            features = without(source.shape, self._label(source))
            self._tile.stash(features, self._create([source])[0], stash, outward=False)
        if stash or self._in_tile(node, index):
            place, axis = self._places[source], self._label(source)
            for view in views_of(arg):
                axis = p.primitive_of(view).labels(view)[0][axis] or 0
                place = place.view(view, axis)
            return place
        whole = self._arrays.source(arg)
        shared = row is None or not isinstance(whole, Place) or whole.strides[row] == 0
        if row is None or (shared and not as_tile):
            return whole
        if (arg, row) not in self._imported:
            # An axis along which the array repeats takes no room.
            strides = self._arrays.place(arg).strides
            shape = tuple(n if strides[i] or i == row else 1 for i, n in enumerate(arg.shape))
            (place,) = self._tile.block([array_type(shape, arg.dtype)], row)
            self._imported[arg, row] = place
            self._tile.transfer(shape, row, self._arrays.place(arg), place)
        return self._imported[arg, row]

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
        inputs, members, outputs = fused
        readers = {arg: (node, i) for node in members for i, arg in enumerate(node.args)}
        sources = [self._operand(*readers[arg]) for arg in inputs]
        features = without(outputs[0].shape, self._label(outputs[0]))
        self._tile.loop(
            Expression.of(members, inputs, outputs), features, sources, self._create(outputs)
        )

    def _lower_others(self, nodes: Sequence[Node]) -> None:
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
            if node.op in COMBINERS:
                self._combine(node)
                continue
            if node.op in LOOKUPS:
                self._look_up(node)
                continue
            sources = [self._operand(node, index) for index in range(len(node.args))]
            for shape, source, place in pieces(node, self._places[node], sources.__getitem__):
                self._tile.loop(IDENTITY, without(shape, self._label(node)), [source], [place])
        for call in self._products.take_calls():
            self._tile.emit(call)

    def _look_up(self, node: Node) -> None:
        row = self._label(node)
        if row < 0:
            values, indices = (self._tile_operand(node, index) for index in range(2))
            self._tile.add_rows(node, values, indices, self._sums.accumulator(node))
            return
        result = self._places[node]
        if (start := gathering.start_of(node)) is not None:
            self._tile.loop(IDENTITY, without(node.shape, row), [start], [result])
        *data, keys = range(len(node.args))
        # Keys that all rows share stay where they are, so that whole lines move at once.
        shared = self._operand(node, keys)
        args = [self._tile_operand(node, index) for index in data]
        args.append(shared if isinstance(shared, Place) else self._arrays.place(node.args[keys]))
        self._tile.look_up(gathering.lookup(node, result, args, self._arrays.place), row)

    def _combine(self, node: Node) -> None:
        """Lower a reduction or a contraction."""
        row, sizes = self._label(node), sizes_by_label(node)
        labels = p.primitive_of(node).labels(node)
        summed = [label for label, size in sizes.items() if label < 0 and size > 1]
        # A product adds in the order of memory, so each pass must find its operands laid out alike.
        dense = node.op is p.contract and row >= 0 and len(summed) > 1
        read = self._dense_operand if dense else self._tile_operand
        operands = [Operand(read(node, i), own) for i, own in enumerate(labels)]
        combiner = COMBINERS[node.op]
        start = combiner.start(node.dtype)
        if row < 0:
            result = self._sums.accumulator(node)
            for arg, (place, own) in zip(node.args, operands, strict=True):
                self._tile.clear_padding(without(arg.shape, own.index(row)), place, start)
        else:
            result = self._places[node]
        operands.append(Operand(result, tuple(range(node.ndim))))
        del sizes[row]
        if node.op is p.contract and node.type.inexact:
            stack = self._products.stack_over_rows if row < 0 else self._products.stack
            if stack(sizes, *operands):
                return
        if row >= 0:
            self._tile.loop(IDENTITY, without(node.shape, row), [start], [result])
        over = sorted(sizes)
        *sources, target = (place.spread(own, over) for place, own in operands)
        expression = (PRODUCT if node.op is p.contract else IDENTITY)._replace(combine=combiner.op)
        self._tile.loop(
            expression, tuple(sizes[label] for label in over), sources, [target], row < 0
        )
