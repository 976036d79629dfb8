"""One tile of rows: its size, its places in the scratch, and the calls that work on them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.kernels import gathering
from gradatim.compiler.codegen.kernels.expressions import (
    IDENTITY,
    Expression,
    Source,
    bits_of,
    lanes_for,
)
from gradatim.compiler.codegen.kernels.lanes import ClearPadding
from gradatim.compiler.codegen.kernels.tile_loops import RUN, tile_loop
from gradatim.compiler.codegen.kernels.transfer import KeyedRows, Stash, square_side, transfer
from gradatim.compiler.codegen.layout import (
    CACHE_LINE,
    Buffer,
    Place,
    collapse,
    dense_strides,
    round_up,
    without,
)
from gradatim.compiler.schedule.partition import Partition, work_of
from gradatim.compiler.target import Target
from gradatim.ir import Array, DType, Node, Shape, Type

_SMALL_TILE_VECTORS = 256


class _Line(NamedTuple):
    """Features that are evenly spaced."""

    features: int
    stride: int


def _as_line(features: Shape, place: Place) -> _Line | None:
    sizes, (strides,) = collapse(features, [place.strides])
    return _Line(math.prod(sizes), sum(strides)) if len(sizes) <= 1 else None


def _vectors_in_tile(nodes: Sequence[Node], partition: Partition, lanes: int, cache: int) -> int:
    rows = partition.rows[nodes[0]].size
    # Most of the scratch is what products write, and what sums read.
    stored = [n for n in nodes if n.op is p.contract and partition.rows[n].label >= 0]
    summed = [n.args[0] for n in nodes if isinstance(n.op, p.Reduction)]
    stored += sorted(summed, key=lambda node: node.type.size)[-1:]
    per_vector = sum(n.type.size // rows * n.dtype.itemsize for n in stored) * lanes
    if per_vector > cache:
        return 1
    vectors = 8
    while vectors > 2 and vectors * per_vector > cache:
        vectors //= 2
    # With few features, a longer tile spreads the cost of the calls.
    everything = sum(map(work_of, nodes)) // rows
    while 8 <= vectors < 64 and vectors * everything <= _SMALL_TILE_VECTORS:
        vectors *= 2
    return vectors


class Tile:
    """The calls for a tile of the rows of `nodes`. Like kernels, its size suits any row count."""

    def __init__(self, nodes: Sequence[Node], partition: Partition, target: Target) -> None:
        self._vector_bytes = target.vector_bytes
        floats = [v.dtype for node in nodes for v in (node, *node.args) if v.type.inexact]
        lanes = max(map(self.lanes, floats), default=target.vector_bytes // 4)
        #: How many rows each place has room for.
        self.size = lanes * _vectors_in_tile(nodes, partition, lanes, target.l2_bytes)
        # A sum reads this many rows at a time. Integers and flags may be narrow.
        summed = [self.lanes(node.dtype) for node in nodes if partition.rows[node].label < 0]
        run = RUN * max([lanes, *summed])
        # Few rows fill half of each tile, so that two threads can share them.
        halved = partition.rows[nodes[0]].size <= self.size and self.size >= 2 * run
        self.filled = self.size // 2 if halved else self.size
        self.body: list[Call] = []
        #: The calls for a last tile that isn't full.
        self.ragged: list[Call] = []

    def lanes(self, dtype: DType) -> int:
        return lanes_for([dtype], self._vector_bytes)

    def block(self, values: Sequence[Type], row: int) -> list[Place]:
        """Return places for `values`, which have one shape, as [feature][value][row]."""
        sizes = [round_up(self.size * value.dtype.itemsize, 16) for value in values]
        pitch = sum(sizes)
        if pitch > CACHE_LINE:
            # An odd number of lines keeps successive features out of each other's cache sets.
            pitch = round_up(pitch, CACHE_LINE) | CACHE_LINE
        buffer = Buffer(math.prod(without(values[0].shape, row)) * pitch)
        strides = dense_strides(values[0].shape, pitch, row)
        offsets = itertools.accumulate(sizes, initial=0)
        return [
            Place(buffer, v.dtype, offset, strides)
            for v, offset in zip(values, offsets, strict=False)
        ]

    def emit(self, call: Call) -> None:
        self.body.append(call)
        self.ragged.append(call)

    def loop(
        self,
        expression: Expression,
        features: Shape,
        inputs: Sequence[Source],
        outputs: Sequence[Place],
        over_rows: bool = False,
    ) -> None:
        sizes = self.size, self._vector_bytes
        self.emit(tile_loop(expression, features, inputs, outputs, *sizes, over_rows))

    def transfer(self, shape: Shape, row: int, source: Place, target: Place) -> None:
        self.emit(transfer(shape, row, source, target, self._vector_bytes))

    def stash(self, features: Shape, place: Place, array: Place, outward: bool) -> None:
        """Copy a whole block to or from `array`, which has room for whole vectors of rows."""
        line = _as_line(features, place)
        assert line
        self.emit(Call(Stash(place.dtype, self.lanes(place.dtype), outward), [array, place, *line]))

    def clear_padding(self, features: Shape, place: Place, value: Array) -> None:
        """Put `value` in the lanes past the last row."""
        sizes, (strides,) = collapse(features, [place.strides])
        kernel = ClearPadding(place.dtype, min(self.size, self.lanes(place.dtype)))
        line = math.prod(sizes[-1:]), sum(strides[-1:])
        for start in place.starts(sizes[:-1], strides[:-1]):
            self.ragged.append(Call(kernel, [start, bits_of(value), *line, self.filled]))

    def look_up(self, work: gathering.Lookup, row: int) -> None:
        features, keys = without(work.shape, row), work.keys
        line = _as_line(features, work.entries)
        one_key = keys.in_scratch and _as_line(features, keys) == (math.prod(features), 0)
        adjacent = line and _as_line(features, work.table) == (
            line.features,
            work.table.dtype.itemsize,
        )
        shared = not work.table.in_scratch and work.table.dtype.kind == "f"
        if work.op is p.gather and line and one_key and adjacent and shared:
            self._keyed_rows(work.table, work.size, work.pitch, keys, work.entries, line)
        else:
            self.emit(gathering.tile_call(work, row, self.size, self._vector_bytes))

    def add_rows(self, node: Node, values: Place, keys: Place, table: Place) -> None:
        """Do the `scatter_add` of `node` along the rows, into a table in the scratch."""
        row = node.params["axis"]
        features = without(node.shape, row)
        if not _as_line(features, values):
            (copy,) = self.block([node.args[0].type], row)
            self.loop(IDENTITY, features, [values], [copy])
            values = copy
        line = _as_line(features, values)
        assert line
        self.clear_padding(features, values, np.zeros((), node.dtype))
        self._keyed_rows(table, node.shape[row], table.strides[row], keys, values, line)

    def _keyed_rows(
        self, table: Place, size: int, pitch: int, keys: Place, place: Place, line: _Line
    ) -> None:
        side = square_side(line.features, place.dtype, self._vector_bytes)
        kernel = KeyedRows(place.dtype, side, adds=table.in_scratch)
        self.emit(Call(kernel, [table, size, pitch, keys, place, *line]))
