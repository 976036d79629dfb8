"""The shapes and ints from outside that a guard leaves out, because symbols stand for them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradatim.core.tensor import Tensor
from gradatim.guards.places import get
from gradatim.guards.reads import Reads, Write
from gradatim.guards.symbols import Symbols
from gradatim.ir import Array, Shape
from gradatim.ir.sizes import symbolic


class Count:
    """Gives an int the shape `(number,)`, so that symbols bind to it as they do to an array."""

    __slots__ = ("shape",)

    def __init__(self, number: int) -> None:
        self.shape = (number,)


class Integer(NamedTuple):
    number: int
    #: The symbol that stands for it, or else the number again.
    size: Any


def _can_be_disguised(tensor: Tensor) -> bool:
    tensor._value  # noqa: B018 (a stale view takes its own class again)
    kind = type(tensor)
    is_plain = kind is Tensor or not {"_type", "_value"} & vars(kind).keys()
    return is_plain and tensor._home is None and kind.__module__.startswith("gradatim.")


class SizedReads(Reads):
    """Leaves the shapes that have varied out of the guard, and gives them symbols."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self._symbols = symbols
        #: By slot.
        self.shapes: dict[int, Shape] = {}
        self._came_unseen = False
        self._undone: list[Write] = []
        #: While an instruction only loads or stores one place: the ints that it has met.
        self.direct: list[Integer] | None = None
        self._integers: dict[tuple[int | None, Any], Integer] = {}
        self._place: tuple[int | None, Any] | None = None

    def shape_of(self, array: Array) -> Shape:
        slot = self.slot_of(array) if self.shapes else None
        shape: Shape = array.shape
        return shape if slot is None else self.shapes.get(slot, shape)

    def read(self, holder: Any, key: Any, label: str | None = None) -> Any:
        if self.direct is None and not self._integers:
            return super().read(holder, key, label)
        place = self.slot_of(holder), key
        self._place = place if self.direct is not None and type(get(holder, key)) is int else None
        value = super().read(holder, key, label)
        self._place = None
        if type(value) is int:
            integer = self._integers.get(place)
            if integer is None or integer.number != value:
                integer = Integer(value, value)
            if self.direct is None or place in self._stores:
                self._symbols.pin(integer.size)
            else:
                self.direct.append(integer)
        return value

    def whole(self, container: Any) -> tuple[Any, ...]:
        direct, self.direct, self._place = self.direct, None, None
        for (slot, _), integer in self._integers.items():
            if slot == self.slot_of(container):
                self._symbols.pin(integer.size)
        entries = super().whole(container)
        self.direct = direct
        return entries

    def locate(self, value: Any, path: str, label: str) -> None:
        place, self._place = self._place, None
        if place is None or not symbolic(shape := self._symbols.shape_at(label, (value,))):
            return super().locate(value, path, label)
        slot, count = len(self.objects), Count(value)
        self._writer.require(f"type(i{slot} := {path}) is int", label)
        self._slots[id(count)], self.shapes[slot] = slot, shape
        self.objects.append(count)
        self._names.append(f"{self._writer.constant(Count)}(i{slot})")
        self._labels.append(label)
        self._integers[place] = Integer(value, shape[0])

    def locate_weakly(self, value: Any, label: str) -> None:
        # The library may have read its shape already.
        self._came_unseen = True
        super().locate_weakly(value, label)
        self._came_unseen = False

    def _guard_shape(self, value: Any, name: str, label: str) -> None:
        is_tensor = issubclass(type(value), Tensor)
        fixed = self._came_unseen or not (is_tensor or type(value) is np.ndarray)
        shape = () if fixed else self._symbols.shape_at(label, value.shape)
        if not symbolic(shape) or (is_tensor and not _can_be_disguised(value)):
            return super()._guard_shape(value, name, label)
        dtype = self._writer.constant(value.dtype)
        self._writer.require(f"{name}.dtype == {dtype}", f"the dtype of {label}")
        self.shapes[self._slots[id(value)]] = shape
        if is_tensor:
            self._symbols.disguise(value, shape)

    def undo(self) -> list[Write]:
        self._undone += self._logs.values()
        for (slot, key), (number, size) in self._integers.items():
            # A store of the traced number looks like no write, which holds only at that size.
            if slot is not None and (slot, key) in self._stores:
                now = get(self.objects[slot], key)
                self._symbols.pin(size if type(now) is int and now == number else number)
        return super().undo()

    def take_back(self) -> None:
        """After `undo`, take back the rest too, as the function is about to run again."""
        for log in self._undone:
            log.undo()
        for slot, contents in reversed(self._bytes.items()):
            array = self.objects[slot]
            if not self.is_refillable(array) and np.ndarray.tobytes(array) != contents:
                np.copyto(array, np.frombuffer(contents, array.dtype).reshape(array.shape))

    def pin_shape(self, array: Array) -> None:
        for size in self.shape_of(array):
            self._symbols.pin(size)

    def pin_computed(self) -> None:
        """Pin the shape of each array that went to other code than an operator."""
        for array in map(self.objects.__getitem__, self.shapes):
            if type(array) is np.ndarray and not self.is_refillable(array):
                self.pin_shape(array)
