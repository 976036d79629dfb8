"""The kernel that evaluates an expression for one tile of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.instructions import INSTRUCTIONS
from gradatim.compiler.codegen.kernels.expressions import (
    Expression,
    Formula,
    Source,
    bits_of,
    lanes_for,
    offset_of,
)
from gradatim.compiler.codegen.layout import Buffer, Place, collapse
from gradatim.ir import Array, DType, Shape
from gradatim.ir.sizes import symbolic

#: How many vectors of rows a sum takes at a time, unless the tile is shorter.
RUN = 4


class _TileOperand(NamedTuple):
    dtype: DType
    #: Which of the call's addresses it is relative to. `None` for a constant.
    base: int | None
    offset: int = 0
    strides: tuple[int | None, ...] = ()
    #: The value of a constant that is part of the code.
    known: float | None = None


def _is_doubling(constant: Array | Formula) -> bool:
    """Whether it is 2, by which the code can multiply with an addition."""
    return not isinstance(constant, Formula) and constant.dtype.kind == "f" and constant.item() == 2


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
    #: Whether each output is one vector, which gathers all the tile's rows.
    over_rows: bool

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
            indices = [loops.enter_context(f.loop(size)).index for size in sizes]

            def start(number: int) -> Value:
                base = operands[number].base
                assert base is not None
                return bases[base].at(offset_of(indices, strides[number]))

            uniforms = {
                number: f.load(start(number), element_type(x.dtype)).splat(self.lanes)
                for number, x in enumerate(self.inputs)
                if x.base is not None and not self.bases_in_scratch[x.base]
            }

            def address(number: int, row: Value) -> Value:
                x = operands[number]
                return start(number).at(row * x.dtype.itemsize).at(x.offset)

            def read(row: Value, number: int) -> Value:
                x = self.inputs[number]
                known = constants.get(number) or uniforms.get(number)
                return known or f.load(address(number, row), element_type(x.dtype), self.lanes)

            if self.over_rows:
                with f.loop(f.count, RUN * self.lanes) as run:
                    total = self._over_run(run.index, read)
                    self.expression.store(f, total, address(len(self.inputs), f.constant(0)))
                return
            with f.loop(f.count if self.tile > self.lanes else 1, self.lanes) as rows:
                targets = [address(n, rows.index) for n in range(len(self.inputs), len(operands))]
                self.expression.emit(f, len(self.inputs), partial(read, rows.index), targets)

    def _over_run(self, first: Value, read: Callable[[Value, int], Value]) -> Value:
        """Combine a run's vectors in pairs, so that no sum waits for the one before."""
        assert self.expression.combine
        terms: list[Value] = []
        for row in range(0, min(self.tile, RUN * self.lanes), self.lanes):
            self.expression.evaluate(
                len(self.inputs), partial(read, first + row), lambda _, term: terms.append(term)
            )
        while len(terms) > 1:
            terms = [*terms[2:], INSTRUCTIONS[self.expression.combine].emit(*terms[:2])]
        return terms[0]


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
    formulas: list[int] = []

    def in_code(numbers: Sequence[int]) -> tuple[int | None, ...]:
        formulas.extend(filter(symbolic, numbers))
        return tuple([None if symbolic(n) else n for n in numbers])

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
        lanes *= 2
    in_scratch = tuple(base.in_scratch for base in bases)
    kernel = TileLoop(
        expression, lengths, in_scratch, sources, targets, tile, min(lanes, tile), over_rows
    )
    constants = [x for x in inputs if not isinstance(x, Place) and not _is_doubling(x)]
    return Call(kernel, [*bases, *map(bits_of, constants), *formulas])
