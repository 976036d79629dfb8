"""The kernel that evaluates an expression over whole, strided arrays."""

from __future__ import annotations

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
    Source,
    bits_of,
    lanes_for,
    offset_of,
)
from gradatim.compiler.codegen.kernels.shuffles import narrowed
from gradatim.compiler.codegen.layout import Place
from gradatim.ir import DType

# A sum along a line runs this many vectors side by side.
_SUMS_AT_ONCE = 4


class _ArrayOperand(NamedTuple):
    dtype: DType
    #: `None` for a constant.
    in_scratch: bool | None
    #: Whether it stays put along the innermost axis, if that is vectorised.
    repeats: bool = False


@dataclass(frozen=True)
class ArrayLoop:
    """A nest of loops whose sizes and strides are arguments. A size below zero means `count`."""

    expression: Expression
    depth: int
    inputs: tuple[_ArrayOperand, ...]
    outputs: tuple[_ArrayOperand, ...]
    lanes: int

    def emit(self, f: Builder) -> None:
        sizes = [f.word() for _ in range(self.depth)]
        sizes = [size.compare("slt", 0).select(f.count, size) for size in sizes]
        operands = (*self.inputs, *self.outputs)
        starts: list[Value] = []
        strides: list[list[Value]] = []
        for x in operands:
            if x.in_scratch is None:
                starts.append(f.word(element_type(x.dtype)))
                strides.append([])
            else:
                starts.append(f.pointer(x.in_scratch).at(f.first * f.word()))
                strides.append([f.word() for _ in range(self.depth)])
        with ExitStack() as loops:
            indices = [loops.enter_context(f.loop(size)).index for size in sizes[:-1]]
            starts = [x.at(offset_of(indices, s)) for x, s in zip(starts, strides, strict=True)]

            def address(index: Value, number: int) -> Value:
                x = operands[number]
                step = strides[number][-1] if self.lanes == 1 else x.dtype.itemsize
                return starts[number] if x.repeats else starts[number].at(index * step)

            def read(index: Value, lanes: int, number: int) -> Value:
                x = operands[number]
                if x.in_scratch is None:
                    return starts[number].splat(lanes)
                if x.repeats:
                    return f.load(address(index, number), element_type(x.dtype)).splat(lanes)
                return f.load(address(index, number), element_type(x.dtype), lanes)

            def body(index: Value, lanes: int) -> None:
                targets = [address(index, n) for n in range(len(self.inputs), len(operands))]
                self.expression.emit(f, len(self.inputs), partial(read, index, lanes), targets)

            whole = sizes[-1] & -self.lanes
            # The last vector may overlap the one before, which is quicker than single entries.
            overlaps = self.lanes > 1 and (self.outputs[0].repeats or not self.expression.combine)
            if overlaps:
                whole = whole.compare("sgt", 0).select(sizes[-1], 0)
            with f.when(whole.compare("sgt", 0)):
                if self.outputs[0].repeats:
                    self.expression.store(f, self._along_line(f, whole, read), starts[-1])
                else:
                    with f.loop(whole, self.lanes) as loop:
                        last = whole - self.lanes
                        body(
                            loop.index.intrinsic("smin", last) if overlaps else loop.index,
                            self.lanes,
                        )
            if self.lanes > 1:
                with f.when(whole.compare("slt", sizes[-1])), f.loop(sizes[-1] - whole) as loop:
                    body(loop.index + whole, 1)

    def _along_line(
        self, f: Builder, length: Value, read: Callable[[Value, int, int], Value]
    ) -> Value:
        """Combine the expression's values along the innermost axis, which fills a vector."""
        assert self.expression.combine
        combine, dtype = INSTRUCTIONS[self.expression.combine].emit, self.outputs[0].dtype
        first = neutral(self.expression.combine, dtype).item()
        start = f.constant(first, element_type(dtype), self.lanes)
        whole, last = length & -self.lanes, length - self.lanes

        def term(index: Value) -> Value:
            return self.expression.value(len(self.inputs), partial(read, index, self.lanes))

        with f.loop(whole, self.lanes, [start]) as loop:
            loop.values = [combine(loop.values[0], term(loop.index))]
        with f.when(whole < length, loop.values) as totals:
            done = f.lane_numbers(self.lanes).cast("trunc", "i32") < (whole - last).cast(
                "trunc", "i32"
            ).splat(self.lanes)
            totals[0] = combine(totals[0], done.select(start, term(last)))
        return narrowed(totals[0], combine)


def array_loop(
    expression: Expression,
    sizes: Sequence[int],
    inputs: Sequence[Source],
    outputs: Sequence[Place],
    vector_bytes: int,
    split: int | None = None,
) -> Call:
    """Return the call that evaluates `expression` over `sizes`. Axis `split` is the rows."""
    along_line = bool(expression.combine) and outputs[0].strides[-1] == 0
    vectorised = (along_line or all(x.strides[-1] == x.dtype.itemsize for x in outputs)) and all(
        x.strides[-1] in (0, x.dtype.itemsize) for x in inputs if isinstance(x, Place)
    )
    args: list[int | Place] = [-1 if axis == split else size for axis, size in enumerate(sizes)]

    def describe(x: Source) -> _ArrayOperand:
        if not isinstance(x, Place):
            args.append(bits_of(x))
            return _ArrayOperand(x.dtype, None)
        args.extend([x, 0 if split is None or x.in_scratch else x.strides[split], *x.strides])
        return _ArrayOperand(x.dtype, x.in_scratch, vectorised and x.strides[-1] == 0)

    sources, targets = tuple(map(describe, inputs)), tuple(map(describe, outputs))
    lanes = lanes_for([x.dtype for x in (*inputs, *outputs)], vector_bytes) if vectorised else 1
    if vectorised and expression.interleaves():
        lanes *= 2
    elif vectorised and along_line and not expression.is_costly():
        lanes *= _SUMS_AT_ONCE
    return Call(ArrayLoop(expression, len(sizes), sources, targets, lanes), args)
