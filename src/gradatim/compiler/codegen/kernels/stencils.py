"""The kernel that evaluates an expression along lines, some of whose operands lie in pieces.

Most vectors of a line come from one piece of each operand. Those that cross an edge are put
together by masked loads, so a `pad` or a `roll` needs no copy and no scalar code.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.kernels.expressions import Expression, offset_of
from gradatim.ir import DType


class Piece(NamedTuple):
    """The entries of a line from `start` up to `stop`, which lie `stride` bytes apart."""

    start: int
    stop: int
    stride: int


class Operand(NamedTuple):
    dtype: DType
    #: `None` for a constant. An entry that no piece has is zero.
    pieces: tuple[Piece, ...] | None


@dataclass(frozen=True)
class StencilLoop:
    """A nest of loops over lines of one length. The outermost runs over the step's rows.

    Arguments: the sizes of the loops inside it; then for each operand its value, or for each of its
    pieces the first entry and the strides from line to line. The outputs come last.
    """

    expression: Expression
    depth: int
    length: int
    operands: tuple[Operand, ...]
    lanes: int

    def emit(self, f: Builder) -> None:
        sizes = [f.count, *[f.word() for _ in range(1, self.depth)]][: self.depth]
        words = [
            f.word(element_type(x.dtype)).splat(self.lanes)
            if x.pieces is None
            else [(f.pointer(in_scratch=False), [f.word() for _ in sizes]) for _ in x.pieces]
            for x in self.operands
        ]
        with ExitStack() as loops:
            indices = [loops.enter_context(f.loop(size)).index for size in sizes]
            indices[:1] = [index + f.first for index in indices[:1]]
            lines = [
                own if isinstance(own, Value) else [at.at(offset_of(indices, s)) for at, s in own]
                for own in words
            ]
            for first, count in self._runs():
                with f.loop(count * self.lanes, self.lanes) as loop:
                    self._vector(f, lines, first, loop.index)

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Yield the start of each run of vectors that read the same pieces, and their number."""
        lanes, whole = self.lanes, self.length - self.length % self.lanes
        edges = {end for x in self.operands for piece in x.pieces or () for end in piece[:2]}
        cuts = {
            min(end, whole) for edge in edges for end in (edge - edge % lanes, edge + -edge % lanes)
        }
        for start, stop in itertools.pairwise(sorted(cuts)):
            yield start, (stop - start) // lanes
        if whole < self.length:
            # It overlaps the one before, which is quicker than single entries.
            yield self.length - lanes, 1

    def _vector(
        self, f: Builder, lines: Sequence[Value | list[Value]], first: int, index: Value
    ) -> None:
        def address(line: Value, piece: Piece) -> Value:
            return line.at(index * piece.stride).at((first - piece.start) * piece.stride)

        def read(number: int) -> Value:
            (dtype, pieces), own = self.operands[number], lines[number]
            if isinstance(own, Value):
                return own
            value = f.constant(0, element_type(dtype), self.lanes)
            for line, piece in zip(own, pieces or (), strict=True):
                inside = [piece.start <= first + lane < piece.stop for lane in range(self.lanes)]
                if any(inside):
                    value = _loaded(address(line, piece), piece.stride, inside, value)
            return value

        count = len(self.operands) - len(self.expression.outputs)
        targets = [
            address(own[0], x.pieces[0])
            for own, x in zip(lines[count:], self.operands[count:], strict=True)
            if x.pieces and isinstance(own, list)
        ]
        self.expression.emit(f, count, read, targets)


def _loaded(address: Value, stride: int, inside: Sequence[bool], rest: Value) -> Value:
    """Return the entries at `address` in the lanes `inside`, and `rest` in the others."""
    f, lanes = address.builder, rest.lanes
    if all(inside):
        found = f.load(address, rest.element, lanes if stride else 1)
        return found if stride else found.splat(lanes)
    mask = Value(f, f"<{', '.join(f'i1 {int(flag)}' for flag in inside)}>", "i1", lanes)
    if not stride or sum(inside) == 1:
        entry = f.load(address.at(inside.index(True) * stride), rest.element)
        return mask.select(entry.splat(lanes), rest)
    stored = rest.cast("zext", "i8") if rest.bits == 1 else rest
    name = f"v{lanes}{'f' if stored.is_float else 'i'}{stored.bits}"
    function = f"{stored.type} @llvm.masked.load.{name}.p0"
    f.declarations.add(f"declare {function}(ptr, i32, {mask.type}, {stored.type})")
    found = f.emit(f"call {function}({address}, i32 1, {mask}, {stored})", stored.element, lanes)
    return found.compare("ne", 0) if rest.bits == 1 else found
