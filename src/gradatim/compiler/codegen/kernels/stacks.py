"""The memory that code in registers reads and writes: whole arrays, and its own tape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim.compiler.codegen.builder import Value, element_type, vector_type
from gradatim.compiler.codegen.kernels.control import stop
from gradatim.compiler.codegen.kernels.gathering import in_range
from gradatim.ir import Array, Type

#: The states that one thread may keep for reverse sweeps. Only the pages that it reaches are used.
TAPE_BYTES = 32 * 2**20


def entries(shape: Sequence[int], entry: Callable[..., Value]) -> Array:
    """Return the array that has `entry(*index)` at each index."""
    array = np.empty(shape, object)
    for index in np.ndindex(*shape):
        array[index] = entry(*index)
    return array


def listed(values: Iterable[Value], shape: Sequence[int]) -> Array:
    """Return the array of the first `values`, in C order."""
    rest = iter(values)
    return entries(shape, lambda *_: next(rest))


class InMemory(NamedTuple):
    """A dense array for each lane."""

    address: Value
    type: Type
    lanes: int
    #: How far each lane's array lies past `address`. `None` if they all have the same one.
    offsets: Value | None = None

    def entry(self, offset: Value | int) -> Value:
        """Load the entry at an offset in bytes, which may differ between lanes."""
        f, element = self.address.builder, element_type(self.type.dtype)
        if isinstance(offset, Value) and offset.lanes > 1:
            return _gather(self.address, offset + self.offsets if self.offsets else offset, element)
        if self.offsets:
            return _gather(self.address.at(offset), self.offsets, element)
        return f.load(self.address.at(offset), element).splat(self.lanes)

    def load(self) -> Array:
        size = self.type.dtype.itemsize
        return listed([self.entry(i * size) for i in range(self.type.size)], self.type.shape)

    def store(self, array: Array) -> None:
        for index, value in enumerate(array.flat):
            address = self.address.at(index * self.type.dtype.itemsize)
            if self.offsets:
                _scatter(value, address, self.offsets)
            else:
                address.builder.store(value, address)

    def moved(self, offset: Value) -> InMemory:
        return self._replace(address=self.address.at(offset))


def _pointers(address: Value, offsets: Value) -> Value:
    return address.builder.pure(f"getelementptr i8, {address}, {offsets}", "ptr", offsets.lanes)


def _suffix(like: Value) -> str:
    return f"v{like.lanes}{'f' if like.is_float else 'i'}{like.bits}.v{like.lanes}p0"


def _gather(address: Value, offsets: Value, element: str) -> Value:
    if element == "i1":
        return _gather(address, offsets, "i8").compare("ne", 0)
    f, lanes = address.builder, offsets.lanes
    at, every, zero = (
        _pointers(address, offsets),
        *[f.constant(1, e, lanes) for e in ("i1", element)],
    )
    function = f"{vector_type(element, lanes)} @llvm.masked.gather.{_suffix(zero)}"
    f.declarations.add(f"declare {function}({at.type}, i32, {every.type}, {zero.type})")
    return f.emit(f"call {function}({at}, i32 1, {every}, {zero.type} poison)", element, lanes)


def _scatter(value: Value, address: Value, offsets: Value) -> None:
    f, value = address.builder, value.cast("zext", "i8") if value.element == "i1" else value
    at, every = _pointers(address, offsets), f.constant(1, "i1", offsets.lanes)
    function = f"void @llvm.masked.scatter.{_suffix(value)}"
    f.declarations.add(f"declare {function}({value.type}, {at.type}, i32, {every.type})")
    f.lines.append(f"call {function}({value}, {at}, i32 1, {every})")


class OnTape(NamedTuple):
    """An array with the lanes of each entry side by side."""

    address: Value
    type: Type
    lanes: int

    def _addresses(self) -> list[Value]:
        size = self.lanes * self.type.dtype.itemsize
        return [self.address.at(index * size) for index in range(self.type.size)]

    def load(self) -> Array:
        f, element = self.address.builder, element_type(self.type.dtype)
        return listed(
            [f.load(at, element, self.lanes) for at in self._addresses()], self.type.shape
        )

    def store(self, array: Array) -> None:
        for value, address in zip(array.flat, self._addresses(), strict=True):
            address.builder.store(value, address)

    def moved(self, offset: Value) -> OnTape:
        return self._replace(address=self.address.at(offset))


class InPlace(NamedTuple):
    """An array of which each step replaces some lines."""

    array: InMemory

    def store(self, update: tuple[Array, Array]) -> None:
        (lines, keys), (address, type, _, _) = update, self.array
        before, _, after = lines.shape
        size = type.size // (before * after)
        for (a, k, b), value in np.ndenumerate(lines):
            key: Value = keys.item(k)
            place = (in_range(key, key.like(size)) + a * size) * after + b
            address.builder.store(value, address.at(place * type.dtype.itemsize))

    def moved(self, offset: Value) -> InPlace:
        return self


class PerStep(NamedTuple):
    """An array for each step of a loop. The `first` is in memory, on the tape or in place."""

    first: Any
    stride: Value

    def at(self, step: Value) -> Any:
        return self.first.moved(step * self.stride)


class Tape(NamedTuple):
    """A thread's memory for stacks. What a loop takes is free again when that loop ends."""

    start: Value
    used: Value
    lanes: int

    def record_bytes(self, types: Sequence[Type]) -> int:
        """Return the room for one array of each type, which keeps vectors aligned."""
        sizes = [self.lanes * type.dtype.itemsize for type in types]
        size = sum(n * type.size for n, type in zip(sizes, types, strict=True))
        return size + -size % max(sizes, default=1)

    def room(self, types: Sequence[Type]) -> Value:
        """Return for how many steps these arrays still fit."""
        return (TAPE_BYTES - self.used).binary("udiv", self.record_bytes(types))

    def stacks(self, types: Sequence[Type]) -> list[PerStep]:
        """Return a stack for each type, with the arrays of one step together."""
        stride, offset = self.used.like(self.record_bytes(types)), 0
        found: dict[int, PerStep] = {}
        for index, type in sorted(enumerate(types), key=lambda pair: -pair[1].dtype.itemsize):
            first = OnTape(self.start.at(self.used).at(offset), type, self.lanes)
            found[index] = PerStep(first, stride)
            offset += self.lanes * type.dtype.itemsize * type.size
        return [found[index] for index in range(len(types))]

    def past(self, types: Sequence[Type], steps: Value) -> Tape:
        """Return the tape that is left after these stacks, from the next cache line."""
        return self._replace(used=(self.used + steps * self.record_bytes(types) + 63) & -64)

    def holding(self, types: Sequence[Type], steps: Value) -> Tape:
        """Return this tape if the stacks fit. If not, stop the call, and return an empty one."""
        full = steps > self.room(types)
        with self.start.builder.when(full):
            stop(self.start.builder)
        return self._replace(used=full.select(self.used.like(0), self.used))
