"""Emit a loop over strips inside a tile: the calls for one strip, repeated at other addresses."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from gradatim.compiler.codegen.calls import Block, Call
from gradatim.compiler.codegen.kernels.expressions import Source
from gradatim.compiler.codegen.layout import Buffer, Place
from gradatim.compiler.emit.region import Region
from gradatim.compiler.schedule.axes import labels_of
from gradatim.compiler.schedule.tree import Level, Strips
from gradatim.ir import Node


class StripMinedRegion(Region):
    def _emit_level(self, level: Level) -> None:
        if level.strips:
            _Strip(self, level.strips).emit()
        super()._emit_level(level)


class _Strip(Region):
    """The work on the first strip. It reaches the places of the `outer` region through aliases."""

    def __init__(self, outer: Region, strips: Strips) -> None:
        self._outer, self._strips = outer, strips
        self._originals = {copy: node for node, copy in strips.copies.items()}
        labels = {copy: outer._label(node) for node, copy in strips.copies.items()}
        tiles = dataclasses.replace(
            outer._tiles, labels=labels, reads=strips.reads, accumulators=[]
        )
        super().__init__(tiles, outer._arrays)
        #: For each alias, the buffer that it stands for, and the bytes from one strip to the next.
        self._aliases: dict[Buffer, tuple[Buffer, int]] = {}

    def emit(self) -> None:
        strips, outer = self._strips, self._outer
        for level in strips.levels:
            self._emit_level(level)
        for start in range(strips.length // strips.width):
            # With buffers of its own, each strip takes the room that the last one has freed.
            buffers = {alias: (real, start * step) for alias, (real, step) in self._aliases.items()}
            calls = {id(call): _moved(call, buffers) for call in self._tile.ragged}
            outer._tile.ragged += calls.values()
            outer._tile.body += [calls[id(call)] for call in self._tile.body]

    def _alias(self, place: Place, axis: int | None) -> Place:
        step = 0 if axis is None else place.strides[axis] * self._strips.width
        if not step and not place.in_scratch:
            return place
        alias = dataclasses.replace(place.buffer)
        self._aliases[alias] = place.buffer, step
        return dataclasses.replace(place, buffer=alias)

    def _operand(self, node: Node, index: int, as_tile: bool = False) -> Source:
        if self._tiles.reads[node][index]:
            return super()._operand(node, index, as_tile)
        original = self._originals[node]
        source = self._outer._operand(original, index, as_tile)
        own, label = labels_of(original)[index], self._strips.labels[original]
        if not isinstance(source, Place):
            return source
        return self._alias(source, own.index(label) if label in own else None)

    def _create(self, nodes: Sequence[Node]) -> list[Place]:
        for node in nodes:
            original = self._originals[node]
            if original in self._strips.leaving:
                label = self._strips.labels[original]
                (whole,) = self._outer._create([original])
                self._places[node] = self._alias(whole, label if label >= 0 else None)
        if inner := [node for node in nodes if node not in self._places]:
            super()._create(inner)
        return [self._places[node] for node in nodes]

    def _destination(self, node: Node) -> Place:
        if self._label(node) >= 0:
            return super()._destination(node)
        return self._alias(self._outer._destination(self._originals[node]), None)

    def _start(self, node: Node) -> None:
        original = self._originals[node]
        if self._strips.labels[original] >= 0:
            super()._start(node)
        else:
            self._outer._tile.nodes = [original]
            self._outer._start(original)


def _moved(call: Call, buffers: dict[Buffer, tuple[Buffer, int]]) -> Call:
    """Return `call` on other `buffers`. One of the scratch that isn't among them is made anew."""
    args: list[int | Place | Block] = []
    for arg in call.args:
        if isinstance(arg, Place) and (arg.in_scratch or arg.buffer in buffers):
            if arg.buffer not in buffers:
                buffers[arg.buffer] = Buffer(arg.buffer.size), 0
            buffer, skip = buffers[arg.buffer]
            arg = Place(buffer, arg.dtype, arg.offset + skip, arg.strides)
        args.append(arg)
    return call._replace(args=args)
