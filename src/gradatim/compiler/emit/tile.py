"""One tile of rows: its places in the scratch, and the calls that work on them."""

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
from gradatim.compiler.codegen.kernels.tile_loops import tile_loop
from gradatim.compiler.codegen.kernels.transfer import KeyedRows, Spill, square_side, transfer
from gradatim.compiler.codegen.layout import (
    CACHE_LINE,
    Buffer,
    Place,
    collapse,
    dense_strides,
    round_up,
    without,
)
from gradatim.ir import Array, DType, Node, Shape, Type


class _Line(NamedTuple):
    """Features that are evenly spaced."""

    features: int
    stride: int


def _as_line(features: Shape, place: Place) -> _Line | None:
    sizes, (strides,) = collapse(features, [place.strides])
    return _Line(math.prod(sizes), sum(strides)) if len(sizes) <= 1 else None


class Tile:
    """The calls for a tile that has room for `size` rows, and takes `filled` of them."""

    def __init__(self, size: int, filled: int, vector_bytes: int) -> None:
        self.size = size
        self.filled = filled
        self._vector_bytes = vector_bytes
        self.body: list[Call] = []
        #: The calls for a last tile that isn't full.
        self.ragged: list[Call] = []
        #: The nodes that the next calls work for.
        self.nodes: Sequence[Node] = ()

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
        call = call if call.nodes else call._replace(nodes=self.nodes)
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

    def transfer(self, shape: Shape, row: int, array: Place, tile: Place, outward: bool) -> None:
        self.emit(transfer(shape, row, array, tile, outward, self._vector_bytes))

    def spill(self, features: Shape, place: Place, array: Place, outward: bool) -> None:
        """Copy a whole block to or from `array`, which has room for whole vectors of rows."""
        line = _as_line(features, place)
        assert line
        self.emit(Call(Spill(place.dtype, self.lanes(place.dtype), outward), [array, place, *line]))

    def clear_padding(self, features: Shape, place: Place, value: Array) -> None:
        """Put `value` in the lanes past the last row."""
        sizes, (strides,) = collapse(features, [place.strides])
        kernel = ClearPadding(place.dtype, min(self.size, self.lanes(place.dtype)))
        line = math.prod(sizes[-1:]), sum(strides[-1:])
        for start in place.starts(sizes[:-1], strides[:-1]):
            self.ragged.append(
                Call(kernel, [start, bits_of(value), *line, self.filled], self.nodes)
            )

    def look_up(self, work: gathering.Access, row: int) -> None:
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
