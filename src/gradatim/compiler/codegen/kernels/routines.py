"""Routines on one small matrix, and the kernel that runs one for each matrix of a stack.

A routine is written once, on `Value`s. In a tile each lane has a matrix of its own. Elsewhere the
values are scalars.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.kernels.expressions import offset_of
from gradatim.compiler.codegen.layout import Place, collapse
from gradatim.ir import Array, DType, Node, Shape, Type, array_type
from gradatim.ir.sizes import symbolic
from gradatim.primitives.linalg.base import OnMatrices

#: A larger matrix stays in memory, and is walked by loops.
_LARGEST_IN_REGISTERS = 4

Index: TypeAlias = int | Value
#: Like `range`. It may emit a loop, and yield its index once. A varying start is below the stop.
Span: TypeAlias = Callable[[Any, int], Iterable[Index]]


class Entries(Protocol):
    """An array of `Value`s, in registers or in memory."""

    def __getitem__(self, at: Any) -> Value: ...

    def __setitem__(self, at: Any, value: Value) -> None: ...


def column_of(a: Entries, j: Index, start: int, stop: int) -> list[Value]:
    return [a[i, j] for i in range(start, stop)]


def put_column(a: Entries, j: Index, start: int, column: Sequence[Value]) -> None:
    for i, entry in enumerate(column, start):
        a[i, j] = entry


def is_at(number: int, index: Index, like: Value) -> Value:
    """Return whether `index` is `number`, as one flag for all the lanes."""
    if isinstance(index, Value):
        return index.compare("eq", number)
    return like.builder.constant(index == number, "i1")


class Routine(OnMatrices):
    """Works on a stack of matrices of n columns. Its other arguments have the same stack.

    `write(span, n, result, *args)` emits the code for one matrix, and may read `result` back.
    `shape` gives that of one result from n. `work` gives about how many instructions one takes,
    from n and the number of other arguments.
    """

    def __init__(
        self,
        name: str,
        write: Callable[..., None],
        shape: Callable[[int], Shape],
        work: Callable[..., int],
    ) -> None:
        super().__init__(name)
        self.write, self._shape, self._work = write, shape, work

    def result_type(self, a: Type, *others: Type) -> Type:
        return array_type((*a.shape[:-2], *self._shape(int(a.shape[-1]))), a.dtype)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def work(self, node: Node) -> int:
        """Return about how many instructions `node` takes, on all its stack."""
        return math.prod(stack_of(node)) * self._work(
            int(node.args[0].shape[-1]), len(node.args) - 1
        )

    def unrolled(self, *args: Array) -> Array:
        """Emit straight code for arrays of `Value`s."""
        *stack, _, n = args[0].shape
        result = np.empty((*stack, *self._shape(n)), object)
        for at in np.ndindex(*stack):
            self.write(range, n, result[(*at, ...)], *[arg[at] for arg in args])
        for at, value in np.ndenumerate(result):
            result[at] = value.rounded()
        return result


def stack_of(node: Node) -> Shape:
    return node.args[0].shape[:-2]


class _Operand(NamedTuple):
    shape: Shape
    in_scratch: bool
    #: Along the stack, and then within one matrix. `None` is an argument of the call.
    strides: tuple[int | None, ...]


@dataclass
class _InMemory:
    start: Value
    strides: Sequence[Index]
    element: str
    lanes: int
    #: Whether all the lanes have one matrix.
    shared: bool

    def _address(self, at: Any) -> Value:
        address = self.start
        pairs = zip(at if isinstance(at, tuple) else (at,), self.strides, strict=True)
        # Constant offsets come last, where they are free.
        for offset in sorted((i * stride for i, stride in pairs), key=lambda x: type(x) is int):
            address = address.at(offset)
        return address

    def __getitem__(self, at: Any) -> Value:
        load, address = self.start.builder.load, self._address(at)
        if self.shared:
            return load(address, self.element).splat(self.lanes)
        return load(address, self.element, self.lanes)

    def __setitem__(self, at: Any, value: Value) -> None:
        self.start.builder.store(value, self._address(at))


@dataclass(frozen=True)
class MatrixLoop:
    """For each matrix of a stack, and in a tile for each vector of its rows.

    Arguments: the sizes of the stack; then the result and each argument, with those of its strides
    that aren't part of the code.
    """

    routine: Routine
    dtype: DType
    depth: int
    operands: tuple[_Operand, ...]
    #: `None` outside a tile, where the outermost loop runs over the step's rows.
    lanes: int | None

    def emit(self, f: Builder) -> None:
        sizes = [f.word() for _ in range(self.depth)]
        places = [
            (f.pointer(x.in_scratch), [f.word() if n is None else n for n in x.strides])
            for x in self.operands
        ]
        with ExitStack() as loops:
            if not self.lanes:
                sizes[0] = f.count
            indices = [loops.enter_context(f.loop(size)).index for size in sizes]
            if self.lanes:
                lane = loops.enter_context(f.loop(f.count, self.lanes)).index * self.dtype.itemsize
            else:
                indices[0] += f.first
            arrays = []
            for x, (start, strides) in zip(self.operands, places, strict=True):
                start = start.at(offset_of(indices, strides)).at(lane if x.in_scratch else 0)
                where = strides[self.depth :], element_type(self.dtype), self.lanes or 1
                arrays.append(_InMemory(start, *where, not x.in_scratch))
            self._one_matrix(f, *arrays)

    def _one_matrix(self, f: Builder, result: Entries, *args: Entries) -> None:
        def span(start: Index, stop: int) -> Iterator[Index]:
            if isinstance(start, int) and stop - start <= 1:
                yield from range(start, stop)
                return
            with f.loop(stop - start) as loop:
                yield loop.index + start

        n = self.operands[1].shape[-1]
        if n > _LARGEST_IN_REGISTERS:
            self.routine.write(span, n, result, *args)
            return
        loaded = [np.empty(x.shape, object) for x in self.operands[1:]]
        for array, arg in zip(loaded, args, strict=True):
            for at in np.ndindex(array.shape):
                array[at] = arg[at]
        for at, value in np.ndenumerate(self.routine.unrolled(*loaded)):
            result[at] = value


def matrix_call(node: Node, stack: Shape, places: Sequence[Place], lanes: int | None) -> Call:
    """Return the call for `node`. `places` has its result's and then its arguments'."""
    assert isinstance(node.op, Routine)
    sizes, outer = collapse(stack, [place.strides[: len(stack)] for place in places])
    args: list[int | Place] = [*sizes] or [1]
    depth, operands = len(args), []
    for value, place, own in zip((node, *node.args), places, outer, strict=True):
        strides = [*(own or [0]), *place.strides[len(stack) :]]
        in_code = [i >= depth and not symbolic(n) for i, n in enumerate(strides)]
        pairs = list(zip(strides, in_code, strict=True))
        args += [place, *[n for n, fixed in pairs if not fixed]]
        shape = tuple(map(int, value.shape[len(stack) :]))
        operands.append(
            _Operand(shape, place.in_scratch, tuple(n if c else None for n, c in pairs))
        )
    return Call(MatrixLoop(node.op, node.dtype, depth, tuple(operands), lanes), args)
