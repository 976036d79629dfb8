"""The kernel that evaluates an expression for one tile of rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, neutral
from gradatim.compiler.codegen.kernels.expressions import (
    Expression,
    SizedScalar,
    Source,
    bits_of,
    lanes_for,
    offset_of,
)
from gradatim.compiler.codegen.kernels.shuffles import folded
from gradatim.compiler.codegen.layout import Buffer, Place, collapse
from gradatim.ir import Array, DType, Shape
from gradatim.ir.sizes import symbolic

#: How many vectors of rows a sum takes at a time, unless the tile is shorter.
RUN = 4
#: A kernel of so few operations, with a function among them, has registers for four vectors.
BARE_FUNCTION = 4


class _TileOperand(NamedTuple):
    dtype: DType
    #: Which of the call's addresses it is relative to. `None` for a constant.
    base: int | None
    offset: int = 0
    strides: tuple[int | None, ...] = ()
    #: The value of a constant that is part of the code.
    known: float | None = None


def _is_doubling(constant: Array | SizedScalar) -> bool:
    """Whether it is 2, by which the code can multiply with an addition."""
    return (
        not isinstance(constant, SizedScalar)
        and constant.dtype.kind == "f"
        and constant.item() == 2
    )


@dataclass(frozen=True)
class TileLoop:
    """For each feature, for each vector of the tile's rows. Arrays are the same for all rows.

    A size or a stride is part of the code, unless it is `None`: then it is an argument.
    """

    expression: Expression
    sizes: tuple[int | None, ...]
    bases_in_scratch: tuple[bool, ...]
    inputs: tuple[_TileOperand, ...]
    outputs: tuple[_TileOperand, ...]
    tile: int
    lanes: int
    #: Whether each output is one scalar, which gathers all the tile's rows.
    over_rows: bool
    #: How many adjacent outputs of such a sum it takes at a time, to add up their lanes together.
    group: int

    def emit(self, f: Builder) -> None:
        bases = [f.pointer(in_scratch) for in_scratch in self.bases_in_scratch]
        constants = {
            number: f.constant(x.known, element_type(x.dtype), self.lanes)
            if x.known
            else f.word(element_type(x.dtype)).splat(self.lanes)
            for number, x in enumerate(self.inputs)
            if x.base is None
        }
        sizes = [f.word() if size is None else size for size in self.sizes]
        operands = (*self.inputs, *self.outputs)
        strides = [[f.word() if n is None else n for n in x.strides] for x in operands]
        with ExitStack() as loops:
            steps = [self.group if axis == len(sizes) else 1 for axis in range(1, len(sizes) + 1)]
            indices = [
                loops.enter_context(f.loop(*x)).index for x in zip(sizes, steps, strict=True)
            ]

            def start(number: int, ahead: int = 0) -> Value:
                base = operands[number].base
                assert base is not None
                here = bases[base].at(offset_of(indices, strides[number]))
                return here.at(strides[number][-1] * ahead) if ahead else here

            uniforms = {
                (number, ahead): f.load(start(number, ahead), element_type(x.dtype)).splat(
                    self.lanes
                )
                for number, x in enumerate(self.inputs)
                if x.base is not None and not self.bases_in_scratch[x.base]
                for ahead in range(self.group)
            }

            def address(number: int, row: Value, ahead: int = 0) -> Value:
                x = operands[number]
                return start(number, ahead).at(row * x.dtype.itemsize).at(x.offset)

            def read(row: Value, number: int, ahead: int = 0) -> Value:
                element = element_type(self.inputs[number].dtype)
                known = constants.get(number) or uniforms.get((number, ahead))
                return known or f.load(address(number, row, ahead), element, self.lanes)

            if self.over_rows:
                totals = self._over_tile(f, [partial(read, ahead=i) for i in range(self.group)])
                self.expression.store(f, totals, address(len(self.inputs), f.constant(0)))
                return
            with f.loop(f.count if self.tile > self.lanes else 1, self.lanes) as rows:
                targets = [address(n, rows.index) for n in range(len(self.inputs), len(operands))]
                self.expression.emit(f, len(self.inputs), partial(read, rows.index), targets)

    def _over_tile(self, f: Builder, reads: Sequence[Callable[[Value, int], Value]]) -> Value:
        """Combine all the rows, for each of `reads`. A run's vectors go in pairs, so none waits."""
        assert self.expression.combine
        combine, dtype = INSTRUCTIONS[self.expression.combine].emit, self.outputs[0].dtype
        first = neutral(self.expression.combine, dtype).item()
        starts = [f.constant(first, element_type(dtype), self.lanes)] * len(reads)
        length, term = RUN * self.lanes, partial(self.expression.value, len(self.inputs))
        with f.loop(f.count if self.tile > length else 1, length, starts) as run:
            for index, read in enumerate(reads):
                rows = range(0, min(self.tile, length), self.lanes)
                terms = [term(partial(read, run.index + row)) for row in rows]
                while len(terms) > 1:
                    terms = [*terms[2:], combine(*terms[:2])]
                run.values[index] = combine(run.values[index], terms[0])
        return folded(run.values, combine).shuffle(range(len(reads)))


def tile_loop(
    expression: Expression,
    features: Shape,
    inputs: Sequence[Source],
    outputs: Sequence[Place],
    tile: int,
    vector_bytes: int,
    over_rows: bool = False,
) -> Call:
    """Return the call that evaluates `expression` for one tile."""
    places = [x for x in (*inputs, *outputs) if isinstance(x, Place)]
    sizes, strides = collapse(features, [place.strides for place in places])
    merged = iter(strides)
    bases: list[Place] = []
    shared: dict[Buffer, int] = {}
    words: list[int] = []
    bare = expression.is_costly() and len(expression.operations) <= BARE_FUNCTION

    def in_code(numbers: Sequence[int]) -> tuple[int | None, ...]:
        # Functions are slow to compile, so all layers should share their code.
        given = [symbolic(n) or (bare and n != 0) for n in numbers]
        words.extend(itertools.compress(numbers, given))
        return tuple([None if flag else n for n, flag in zip(numbers, given, strict=True)])

    lengths = in_code(sizes)

    def describe(x: Source) -> _TileOperand:
        if not isinstance(x, Place):
            return _TileOperand(x.dtype, None, known=2.0 if _is_doubling(x) else None)
        # Values in one block of the scratch are fixed distances apart, and need one address.
        base = (
            shared.setdefault(x.buffer, len(bases))
            if x.in_scratch and not over_rows and not symbolic(x.offset)
            else len(bases)
        )
        if base == len(bases):
            bases.append(x)
        return _TileOperand(x.dtype, base, x.offset - bases[base].offset, in_code(next(merged)))

    sources, targets = tuple(map(describe, inputs)), tuple(map(describe, outputs))
    lanes = lanes_for([x.dtype for x in (*inputs, *outputs)], vector_bytes)
    if expression.interleaves():
        lanes *= 4 if bare else 2
    in_scratch = tuple(base.in_scratch for base in bases)
    lanes = min(lanes, tile)
    adjacent = over_rows and sizes and targets[0].strides[-1] == outputs[0].dtype.itemsize
    group = math.gcd(lengths[-1] or 1, 4, lanes) if adjacent else 1
    kernel = TileLoop(
        expression, lengths, in_scratch, sources, targets, tile, lanes, over_rows, group
    )
    constants = [x for x in inputs if not isinstance(x, Place) and not _is_doubling(x)]
    return Call(kernel, [*bases, *map(bits_of, constants), *words])
