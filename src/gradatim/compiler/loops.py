"""Kernels that evaluate a fused elementwise expression over strided operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.builder import Builder, Value, element_type
from gradatim.compiler.calls import Call, Step
from gradatim.compiler.instructions import INSTRUCTIONS
from gradatim.compiler.layout import Buffer, Place, collapse
from gradatim.ir import Array, DType, Node, Op, Shape

#: Where an operand comes from. A constant travels in the call, so no kernel depends on its value.
Source: TypeAlias = Place | Array

#: How many vectors of rows a sum takes at a time, unless the tile is shorter.
RUN = 4
_ENTRIES_PER_CHUNK = 16384
_MOST_CHUNKS = 256
# A short expression with a long chain of dependent operations runs two vectors side by side.
_LONGEST_INTERLEAVED = 48


class Expression(NamedTuple):
    """Operations on values that are numbered: first the inputs, then each result in turn."""

    operations: tuple[tuple[Op, tuple[int, ...], tuple[tuple[str, Any], ...]], ...]
    outputs: tuple[int, ...]
    #: If set, each output is combined with what is there, and doesn't replace it.
    combine: Op | None = None

    @staticmethod
    def of(members: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Expression:
        number = {node: index for index, node in enumerate([*inputs, *members])}
        operations = [
            (n.op, tuple(number[a] for a in n.args), tuple(n.params.items())) for n in members
        ]
        return Expression(tuple(operations), tuple(number[node] for node in outputs))

    def is_costly(self) -> bool:
        return any(INSTRUCTIONS[op].costly for op, _, _ in self.operations)

    def emit(
        self, f: Builder, count: int, read: Callable[[int], Value], targets: Sequence[Value]
    ) -> None:
        """Evaluate it, and store the outputs at the addresses `targets`."""
        self.evaluate(count, read, lambda index, value: self.store(f, value, targets[index]))

    def store(self, f: Builder, value: Value, target: Value) -> None:
        if self.combine:
            old = f.load(target, value.element, value.lanes)
            value = INSTRUCTIONS[self.combine].emit(old, value)
        f.store(value, target)

    def evaluate(
        self, count: int, read: Callable[[int], Value], give: Callable[[int, Value], None]
    ) -> None:
        """Read each input when it is first needed, and give each output once it is known."""
        values: dict[int, Value] = {}
        waiting: dict[int, list[int]] = {}
        for index, number in enumerate(self.outputs):
            waiting.setdefault(number, []).append(index)

        def get(number: int) -> Value:
            if number not in values:
                values[number] = read(number)
            return values[number]

        def write(number: int) -> None:
            for index in waiting.pop(number, ()):
                give(index, get(number))

        for number, (op, args, params) in enumerate(self.operations, count):
            values[number] = INSTRUCTIONS[op].emit(*map(get, args), **dict(params))
            write(number)
        for number in list(waiting):
            write(number)


IDENTITY = Expression((), (0,))
PRODUCT = Expression(((p.mul, (0, 1), ()),), (2,))


def bits_of(constant: Array) -> int:
    """Return a scalar as an argument of a call."""
    return int(np.frombuffer(constant.tobytes().ljust(8, b"\0"), np.int64)[0])


def _offset(indices: Iterable[Value], strides: Iterable[Value | int]) -> Value | int:
    terms = [index * stride for index, stride in zip(indices, strides, strict=False) if stride != 0]
    return sum(terms[1:], terms[0]) if terms else 0


def lanes_for(dtypes: Iterable[DType], vector_bytes: int) -> int:
    """Return how many entries of the widest of `dtypes` fit in a vector."""
    return vector_bytes // max(4, *[dtype.itemsize for dtype in dtypes])


class _TileOperand(NamedTuple):
    dtype: DType
    #: Which of the call's addresses it is relative to. `None` for a constant.
    base: int | None
    offset: int = 0
    strides: tuple[int, ...] = ()
    #: The value of a constant that is part of the code.
    known: float | None = None


def _is_doubling(constant: Array) -> bool:
    """Whether it is 2, by which the code can multiply with an addition."""
    return constant.dtype.kind == "f" and constant.item() == 2


@dataclass(frozen=True)
class TileLoop:
    """For each feature, for each vector of the tile's rows. Arrays are the same for all rows."""

    expression: Expression
    sizes: tuple[int, ...]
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
        with ExitStack() as loops:
            indices = [loops.enter_context(f.loop(size)).index for size in self.sizes]

            def start(x: _TileOperand) -> Value:
                assert x.base is not None
                return bases[x.base].at(_offset(indices, x.strides))

            uniforms = {
                number: f.load(start(x), element_type(x.dtype)).splat(self.lanes)
                for number, x in enumerate(self.inputs)
                if x.base is not None and not self.bases_in_scratch[x.base]
            }

            def address(x: _TileOperand, row: Value) -> Value:
                return start(x).at(row * x.dtype.itemsize).at(x.offset)

            def read(row: Value, number: int) -> Value:
                x = self.inputs[number]
                known = constants.get(number) or uniforms.get(number)
                return known or f.load(address(x, row), element_type(x.dtype), self.lanes)

            if self.over_rows:
                with f.loop(f.count, RUN * self.lanes) as run:
                    total = self._over_run(run.index, read)
                    self.expression.store(f, total, address(self.outputs[0], f.constant(0)))
                return
            with f.loop(f.count if self.tile > self.lanes else 1, self.lanes) as rows:
                targets = [address(x, rows.index) for x in self.outputs]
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

    def describe(x: Source) -> _TileOperand:
        if not isinstance(x, Place):
            return _TileOperand(x.dtype, None, known=float(x.item()) if _is_doubling(x) else None)
        # Values in one block of the scratch are fixed distances apart, and need one address.
        base = (
            shared.setdefault(x.buffer, len(bases))
            if x.in_scratch and not over_rows
            else len(bases)
        )
        if base == len(bases):
            bases.append(x)
        return _TileOperand(x.dtype, base, x.offset - bases[base].offset, tuple(next(merged)))

    sources, targets = tuple(map(describe, inputs)), tuple(map(describe, outputs))
    lanes = lanes_for([x.dtype for x in (*inputs, *outputs)], vector_bytes)
    if expression.is_costly() and len(expression.operations) <= _LONGEST_INTERLEAVED:
        lanes *= 2
    in_scratch = tuple(base.in_scratch for base in bases)
    kernel = TileLoop(
        expression, tuple(sizes), in_scratch, sources, targets, tile, min(lanes, tile), over_rows
    )
    constants = [x for x in inputs if not isinstance(x, Place) and not _is_doubling(x)]
    return Call(kernel, [*bases, *map(bits_of, constants)])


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
            starts = [x.at(_offset(indices, s)) for x, s in zip(starts, strides, strict=True)]

            def body(index: Value, lanes: int) -> None:
                def address(number: int) -> Value:
                    x = operands[number]
                    step = strides[number][-1] if self.lanes == 1 else x.dtype.itemsize
                    return starts[number] if x.repeats else starts[number].at(index * step)

                def read(number: int) -> Value:
                    x = operands[number]
                    if x.in_scratch is None:
                        return starts[number].splat(lanes)
                    if x.repeats:
                        return f.load(address(number), element_type(x.dtype)).splat(lanes)
                    return f.load(address(number), element_type(x.dtype), lanes)

                targets = [address(n) for n in range(len(self.inputs), len(operands))]
                self.expression.emit(f, len(self.inputs), read, targets)

            whole = sizes[-1] & -self.lanes
            with f.when(whole.compare("sgt", 0)), f.loop(whole, self.lanes) as loop:
                body(loop.index, self.lanes)
            if self.lanes > 1:
                with f.when(whole.compare("slt", sizes[-1])), f.loop(sizes[-1] - whole) as loop:
                    body(loop.index + whole, 1)


def array_loop(
    expression: Expression,
    sizes: Sequence[int],
    inputs: Sequence[Source],
    outputs: Sequence[Place],
    vector_bytes: int,
    split: int | None = None,
) -> Call:
    """Return the call that evaluates `expression` over `sizes`. Axis `split` is the rows."""
    vectorised = all(x.strides[-1] == x.dtype.itemsize for x in outputs) and all(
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
    if vectorised and expression.is_costly() and len(expression.operations) <= _LONGEST_INTERLEAVED:
        lanes *= 2
    return Call(ArrayLoop(expression, len(sizes), sources, targets, lanes), args)


def array_step(
    expression: Expression,
    shape: Shape,
    inputs: Sequence[Source],
    outputs: Sequence[Place],
    vector_bytes: int,
) -> Step:
    """Return the step that evaluates `expression` over whole arrays, in parallel if large."""
    sizes, strides = collapse(
        shape, [x.strides for x in (*inputs, *outputs) if isinstance(x, Place)]
    )
    merged = iter(strides)
    sources = [x.with_strides(next(merged) or [0]) if isinstance(x, Place) else x for x in inputs]
    targets = [x.with_strides(next(merged) or [0]) for x in outputs]
    return split_loop(expression, sizes or [1], sources, targets, vector_bytes)


def split_loop(
    expression: Expression,
    sizes: Sequence[int],
    sources: Sequence[Source],
    targets: Sequence[Place],
    vector_bytes: int,
) -> Step:
    """Return the step that runs a nest of loops, with threads sharing an axis that isn't summed."""
    split = next((axis for axis, stride in enumerate(targets[0].strides) if stride), 0)
    work = math.prod(sizes) * (4 if expression.is_costly() else 1)
    chunks = max(1, min(work // _ENTRIES_PER_CHUNK, _MOST_CHUNKS, sizes[split]))
    tile = -(-sizes[split] // chunks)
    if split == len(sizes) - 1:
        tile += -tile % vector_bytes
    call = array_loop(expression, sizes, sources, targets, vector_bytes, split)
    return Step(sizes[split], tile, -(-sizes[split] // tile), [call])
