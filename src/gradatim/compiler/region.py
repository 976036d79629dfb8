"""Lower a region: all its work, forward and backward, on one tile of rows inside the cache."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from gradatim import primitives as p
from gradatim.compiler.arrays import Arrays, pieces
from gradatim.compiler.calls import Call, Step
from gradatim.compiler.instructions import COMBINERS, JOINT_SUM, LOOKUPS
from gradatim.compiler.kernels import gathering
from gradatim.compiler.kernels.expressions import (
    IDENTITY,
    PRODUCT,
    Expression,
    Source,
    bits_of,
    lanes_for,
)
from gradatim.compiler.kernels.lanes import ClearPadding
from gradatim.compiler.kernels.tile_loops import RUN, tile_loop
from gradatim.compiler.kernels.transfer import transfer
from gradatim.compiler.layout import (
    CACHE_LINE,
    Buffer,
    Place,
    collapse,
    dense_strides,
    round_up,
    without,
)
from gradatim.compiler.partition import Partition, sizes_by_label
from gradatim.compiler.products import Operand, Products, starts
from gradatim.compiler.stages import Fused, schedule
from gradatim.compiler.sums import RowSums
from gradatim.compiler.views import source_of, views_of
from gradatim.ir import Array, Node, Shape, Type, array_type

_MOST_CHUNKS = 64
_SMALL_TILE_VECTORS = 256
# Multiply-adds in a chunk: enough to be worth handing to a thread.
_LEAST_WORK = 100_000
# Multiply-adds in a chunk for each sum, which it must clear and fold.
_LEAST_WORK_PER_SUM = 2048


class Region:
    """Lowers `nodes`, which share their rows, and hands out `results` as whole arrays."""

    def __init__(
        self, partition: Partition, arrays: Arrays, nodes: Sequence[Node], results: Collection[Node]
    ) -> None:
        self._partition = partition
        self._arrays = arrays
        self._target = arrays.target
        self._nodes = [node for node in nodes if node.op is not JOINT_SUM]
        self._results = results
        self._inside = set(nodes)
        self._rows = partition.rows[nodes[0]].size
        self._work = sum(math.prod(sizes_by_label(node).values()) for node in self._nodes)
        self._tile, lanes = self._choose_tile()
        # Few rows fill half of each tile, so that two threads can share them.
        halved = self._rows <= self._tile and self._tile >= 2 * self._longest_run(lanes)
        self._filled = self._tile // 2 if halved else self._tile
        self._sums = RowSums(partition, arrays, nodes, self._tile)
        self._places: dict[Node, Place] = {}
        self._imported: dict[Hashable, Place] = {}
        self._body: list[Call] = []
        self._ragged: list[Call] = []
        self._products = Products(arrays, self._tile, self._filled)

    def _label(self, node: Node) -> int:
        return self._partition.rows[node].label

    def _choose_tile(self) -> tuple[int, int]:
        """Return the rows in a tile and in a vector. Like kernels, they suit any row count."""
        values = [value for node in self._nodes for value in (node, *node.args)]
        narrowest = min([v.dtype.itemsize for v in values if v.type.inexact], default=4)
        lanes = self._target.vector_bytes // narrowest
        # Most of the scratch is what products write, and what sums read.
        stored = [n for n in self._nodes if n.op is p.contract and self._label(n) >= 0]
        summed = [n.args[0] for n in self._nodes if isinstance(n.op, p.Reduction)]
        stored += sorted(summed, key=lambda node: node.type.size)[-1:]
        per_vector = sum(n.type.size // self._rows * n.dtype.itemsize for n in stored) * lanes
        vectors = 8
        while vectors > 2 and vectors * per_vector > self._target.l2_bytes:
            vectors //= 2
        # With few features, a longer tile spreads the cost of the calls.
        everything = self._work // self._rows
        while 8 <= vectors < 64 and vectors * everything <= _SMALL_TILE_VECTORS:
            vectors *= 2
        return vectors * lanes, lanes

    def _longest_run(self, lanes: int) -> int:
        """Return the most rows that a sum reads at a time. Integers and flags may be narrow."""
        summed = [node.dtype for node in self._nodes if self._label(node) < 0]
        return RUN * max([lanes, *[lanes_for([d], self._target.vector_bytes) for d in summed]])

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
                    self._transfer(
                        node.shape, self._label(node), self._places[node], self._arrays.create(node)
                    )
        tiles = -(-self._rows // self._filled)
        most = max(2, self._work // (_LEAST_WORK_PER_SUM * max(1, self._sums.count)))
        chunks = max(1, min(self._work // _LEAST_WORK, most, tiles, _MOST_CHUNKS))
        # A power of two divides evenly among the usual numbers of cores.
        step = Step(
            self._rows, self._filled, 1 << (chunks.bit_length() - 1), self._body, self._ragged
        )
        self._sums.add(step)
        size = f"{len(self._nodes)} operations on {self._rows} rows"
        return f"native: {size}, in tiles of {self._filled}"

    def _emit(self, call: Call) -> None:
        self._body.append(call)
        self._ragged.append(call)

    def _loop(
        self,
        expression: Expression,
        features: Shape,
        inputs: Sequence[Source],
        outputs: Sequence[Place],
        over_rows: bool = False,
    ) -> None:
        self._emit(
            tile_loop(
                expression,
                features,
                inputs,
                outputs,
                self._tile,
                self._target.vector_bytes,
                over_rows,
            )
        )

    def _block(self, values: Sequence[Type], row: int) -> list[Place]:
        """Return places for `values`, which have one shape, as [feature][value][row]."""
        sizes = [round_up(self._tile * value.dtype.itemsize, 16) for value in values]
        # An odd number of lines keeps successive features out of each other's cache sets.
        pitch = (
            sum(sizes)
            if sum(sizes) <= CACHE_LINE
            else round_up(sum(sizes), CACHE_LINE) | CACHE_LINE
        )
        buffer = Buffer(math.prod(without(values[0].shape, row)) * pitch)
        strides = dense_strides(values[0].shape, pitch, row)
        offsets = itertools.accumulate(sizes, initial=0)
        return [
            Place(buffer, v.dtype, offset, strides)
            for v, offset in zip(values, offsets, strict=False)
        ]

    def _create(self, nodes: Sequence[Node]) -> list[Place]:
        places = self._block([node.type for node in nodes], self._label(nodes[0]))
        self._places.update(zip(nodes, places, strict=True))
        return places

    def _transfer(self, shape: Shape, row: int, source: Place, target: Place) -> None:
        self._emit(transfer(shape, row, source, target, self._target.vector_bytes))

    def _in_tile(self, node: Node, index: int) -> Node | None:
        edge = self._partition.edges[node][index]
        inside = edge.source in self._inside and self._partition.stays_in_tile(node, edge)
        return edge.source if inside else None

    def _row_of(self, node: Node, index: int) -> int | None:
        labels = p.primitive_of(node).labels(node)[index]
        return labels.index(self._label(node)) if self._label(node) in labels else None

    def _operand(self, node: Node, index: int, as_tile: bool = False) -> Source:
        """Return where `node` finds an argument: in the scratch, unless all rows share it."""
        arg, row = node.args[index], self._row_of(node, index)
        if source := self._in_tile(node, index):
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
            (place,) = self._block([array_type(shape, arg.dtype)], row)
            self._imported[arg, row] = place
            self._transfer(shape, row, self._arrays.place(arg), place)
        return self._imported[arg, row]

    def _tile_operand(self, node: Node, index: int) -> Place:
        place = self._operand(node, index, as_tile=True)
        return place if isinstance(place, Place) else self._arrays.place(node.args[index])

    def _fuse(self, fused: Fused) -> None:
        inputs, members, outputs = fused
        readers = {arg: (node, i) for node in members for i, arg in enumerate(node.args)}
        sources = [self._operand(*readers[arg]) for arg in inputs]
        features = without(outputs[0].shape, self._label(outputs[0]))
        self._loop(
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
                self._loop(IDENTITY, without(shape, self._label(node)), [source], [place])
        for call in self._products.take_calls():
            self._emit(call)

    def _look_up(self, node: Node) -> None:
        row, result = self._label(node), self._places[node]
        if (start := gathering.start_of(node)) is not None:
            self._loop(IDENTITY, without(node.shape, row), [start], [result])
        *data, keys = range(len(node.args))
        # Keys that all rows share stay where they are, so that whole lines move at once.
        shared = self._operand(node, keys)
        args = [self._tile_operand(node, index) for index in data]
        args.append(shared if isinstance(shared, Place) else self._arrays.place(node.args[keys]))
        work = gathering.lookup(node, result, args, self._arrays.place)
        self._emit(gathering.tile_call(work, row, self._tile, self._target.vector_bytes))

    def _combine(self, node: Node) -> None:
        """Lower a reduction or a contraction."""
        row, sizes = self._label(node), sizes_by_label(node)
        labels = p.primitive_of(node).labels(node)
        operands = [Operand(self._tile_operand(node, i), own) for i, own in enumerate(labels)]
        combiner = COMBINERS[node.op]
        start = combiner.start(node.dtype)
        if row < 0:
            result = self._sums.accumulator(node)
            for place, own in operands:
                self._clear_padding(
                    place, [i for i in own if i is not None and i != row], own, sizes, start
                )
        else:
            result = self._places[node]
        operands.append(Operand(result, tuple(range(node.ndim))))
        del sizes[row]
        if node.op is p.contract and node.type.inexact:
            stack = self._products.stack_over_rows if row < 0 else self._products.stack
            if stack(sizes, *operands):
                return
        if row >= 0:
            self._loop(IDENTITY, without(node.shape, row), [start], [result])
        over = sorted(sizes)
        *sources, target = (place.spread(own, over) for place, own in operands)
        expression = (PRODUCT if node.op is p.contract else IDENTITY)._replace(combine=combiner.op)
        self._loop(expression, tuple(sizes[label] for label in over), sources, [target], row < 0)

    def _clear_padding(
        self, place: Place, labels: list[int], own: p.Labels, sizes: dict[int, int], value: Array
    ) -> None:
        merged, (strides,) = collapse(
            tuple(sizes[i] for i in labels), [place.spread(own, labels).strides]
        )
        outer = range(len(merged) - 1)
        for start in starts(
            outer, dict(enumerate(merged)), Operand(place.with_strides(strides[:-1]), tuple(outer))
        ):
            args: list[int | Place] = [
                start,
                bits_of(value),
                math.prod(merged[-1:]),
                sum(strides[-1:]),
                self._filled,
            ]
            lanes = min(self._tile, lanes_for([place.dtype], self._target.vector_bytes))
            self._ragged.append(Call(ClearPadding(place.dtype, lanes), args))
