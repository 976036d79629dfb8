"""A fused elementwise expression, and what the loops that evaluate one have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Builder, Value
from gradatim.compiler.codegen.instructions import INSTRUCTIONS
from gradatim.compiler.codegen.layout import Place
from gradatim.ir import Array, DType, Node, Op


class SizedScalar(NamedTuple):
    """A scalar that depends on the sizes."""

    dtype: DType
    bits: int


#: Where an operand comes from. A constant travels in the call, so no kernel depends on its value.
Source: TypeAlias = Place | Array | SizedScalar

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

    def interleaves(self) -> bool:
        return self.is_costly() and len(self.operations) <= _LONGEST_INTERLEAVED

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

    def value(self, count: int, read: Callable[[int], Value]) -> Value:
        """Return its only output."""
        values: list[Value] = []
        self.evaluate(count, read, lambda _, value: values.append(value))
        return values[0]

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
            # Rounded, so that each operation gives the same bits in whichever kernel it lands.
            operands = [get(arg).rounded() for arg in args]
            values[number] = INSTRUCTIONS[op].emit(*operands, **dict(params))
            write(number)
        for number in list(waiting):
            write(number)


IDENTITY = Expression((), (0,))
PRODUCT = Expression(((p.mul, (0, 1), ()),), (2,))


def bits_of(constant: Array | SizedScalar) -> int:
    """Return a scalar as an argument of a call."""
    if isinstance(constant, SizedScalar):
        return constant.bits
    return int(np.frombuffer(constant.tobytes().ljust(8, b"\0"), np.int64)[0])


def offset_of(indices: Iterable[Value], strides: Iterable[Value | int]) -> Value | int:
    terms = [index * stride for index, stride in zip(indices, strides, strict=False) if stride != 0]
    return sum(terms[1:], terms[0]) if terms else 0


def lanes_for(dtypes: Iterable[DType], vector_bytes: int) -> int:
    """Return how many entries of the widest of `dtypes` fit in a vector."""
    return vector_bytes // max(4, *[dtype.itemsize for dtype in dtypes])
