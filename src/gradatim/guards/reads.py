"""What a function has read of the objects from before its call, and what it has written to them."""

from __future__ import annotations

import gc
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.tensor import Tensor
from gradatim.guards import kinds
from gradatim.guards.guard import Guard, GuardWriter, memory_of
from gradatim.guards.kinds import LIBRARY, USER, is_value, native_base, role_of
from gradatim.guards.places import APPENDED, CONTENTS, DESCRIPTORS, MISSING, differs, get, put
from gradatim.ir import Array

_IMMUTABLE_TYPE = 1 << 8
_BY_IDENTITY = vars(object)["__hash__"]
_PLAIN = (dict, list, tuple)
_LAYOUT = ("__dict__", "__weakref__")


class Write(NamedTuple):
    """A place that the function has given a new value."""

    holder: Any
    key: Any
    before: Any
    after: Any
    label: str
    line: str

    def undo(self) -> None:
        if self.key is APPENDED:
            # Another thread may have appended too.
            log, added = self.holder, set(map(id, self.after))
            log[self.before :] = [x for x in log[self.before :] if id(x) not in added]
        else:
            put(self.holder, self.key, self.before)


class Reads:
    """Each object from outside has a slot: a variable of the guard, found by a path from a root.

    An object with no slot was made by the function itself, and reading it needs no guard.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._slots: dict[Hashable, int] = {}
        self._names: list[str] = []
        self._labels: list[str] = []
        self._writer = GuardWriter()
        #: By slot and key, what each place held when it was first read, and its label.
        self._before: dict[tuple[int, Any], tuple[Any, str]] = {}
        #: The line that stored to each of them.
        self._stores: dict[tuple[int, Any], str] = {}
        #: The slots of the containers that have been looked into, and of the lists that only grew.
        self._opened: set[int] = set()
        self._logs: dict[int, Write] = {}
        #: The types of all that was stored to, even if it ended as it began.
        self._mutated: set[type] = set()
        self._asked: set[tuple[int, str]] = set()
        #: For an array: its first bytes, and how many of its uses no operator has claimed.
        self._bytes: dict[int, bytes] = {}
        self._unclaimed: Counter[int] = Counter()
        self._computed_with: set[int] = set()

    def slot_of(self, value: Any) -> int | None:
        slot = self._slots.get(id(value))
        if slot is None and type(value) is np.ndarray and value.base is not None:
            return self._slots.get(memory_of(value))
        return slot

    def label_of(self, value: Any) -> str:
        slot = self.slot_of(value)
        return f"a {type(value).__name__}" if slot is None else self._labels[slot]

    def locate(self, value: Any, path: str, label: str) -> None:
        """Require that the expression `path` gives `value`, or an object that can stand for it."""
        constant, kind = self._writer.constant, type(value)
        if value is None or value is MISSING or kind is bool:
            condition = f"{path} is {constant(value)}"
        elif kind is tuple and {str}.issuperset(map(type, value)):
            condition = f"type(t := {path}) is tuple and t == {constant(value)}"
        elif is_value(value):
            condition = "(t := {0}) is {1} or same(t, {1})".format(path, constant(value))
        elif (slot := self.slot_of(value)) is None:
            return self._add(value, path, label)
        elif kind is np.ndarray:
            name = self._names[slot]
            condition = f"(t := {path}) is {name} or memory_of(t) == memory_of({name})"
        else:
            condition = f"{path} is {self._names[slot]}"
        self._writer.require(condition, label)

    def locate_constant(self, value: Any, label: str) -> None:
        """Note an object that every call finds in the same way, such as a function's globals."""
        if self.slot_of(value) is None and not is_value(value):
            self._add(value, None, label)

    def locate_weakly(self, value: Any, label: str) -> None:
        """Note an object that came by way of the library, if it has no path."""
        if self.slot_of(value) is None:
            self.locate(value, f"{self._writer.constant(weakref.ref(value))}()", label)

    def locate_call(
        self, function: Any, arguments: Sequence[Any], positions: Iterable[int]
    ) -> None:
        """Start from a function, and from those of its arguments at `positions`."""
        self.locate(function, "function", getattr(function, "__name__", type(function).__name__))
        for position in positions:
            self.locate(arguments[position], f"arguments[{position}]", "an argument")

    def locate_module(self, module: ModuleType) -> None:
        name = vars(module).get("__name__")
        if self.slot_of(module) is None and sys.modules.get(str(name)) is module:
            modules, key = map(self._writer.constant, (sys.modules, name))
            self.locate(module, f"{modules}[{key}]", str(name))

    def _add(self, value: Any, path: str | None, label: str) -> None:
        writer, kind, slot = self._writer, type(value), len(self.objects)
        name, constant = f"v{slot}", kinds.is_constant(value)
        if constant or path is None:
            name = writer.constant(value)
            if path:
                writer.require(f"{path} is {name}", label)
        elif issubclass(kind, Tensor):
            exact = writer.constant(kind)
            writer.require(f"type({name} := {path}) is {exact} or alike({name}, {exact})", label)
        else:
            writer.require(f"type({name} := {path}) is {writer.constant(kind)}", label)
        self._slots[id(value)] = slot
        self.objects.append(value)
        self._names.append(name)
        self._labels.append(label)
        if issubclass(kind, type):
            self._add_class(value)
        if not kind.__flags__ & _IMMUTABLE_TYPE:
            self.locate_constant(kind, kind.__name__)
        base = native_base(kind)
        if path and issubclass(kind, Tensor):
            self._guard_shape(value, name, label)
        if base is np.ndarray:
            self._slots[memory_of(value)] = slot
            self._guard_shape(value, name, label)
        elif base in kinds.VIEWS:
            self.ask(value, lambda view: gc.get_referents(view)[0])
        elif issubclass(base, tuple | frozenset):
            self.whole(value)
        elif base is weakref.ref:
            self.ask(value, weakref.ref.__call__)
        elif role_of(kind.__module__) is LIBRARY and not (callable(value) or base is not object):
            if not issubclass(kind, Tensor):
                # What the library reads of it isn't seen.
                self.pin(value)
        elif not constant:
            for member in kinds.WRAPPERS.get(base, ()):
                self.ask(value, operator.attrgetter(member))

    def _guard_shape(self, value: Any, name: str, label: str) -> None:
        """Require the shape and the dtype of an array or a tensor."""
        constant = self._writer.constant
        if issubclass(type(value), Tensor):
            self._writer.require(f"{name}._type is {constant(value._type)}", label)
        else:
            shape, dtype = constant(value.shape), constant(value.dtype)
            condition = f"{name}.shape == {shape} and {name}.dtype == {dtype}"
            self._writer.require(condition, f"the shape or dtype of {label}")

    def _add_class(self, kind: type) -> None:
        """Python looks up special methods by itself, so they are all taken as read."""
        if not kind.__flags__ & _IMMUTABLE_TYPE and role_of(kind.__module__) is not LIBRARY:
            members, constant = vars(kind), self._writer.constant
            label = f"the attributes of {kind.__name__}"
            self._writer.require(f"len({constant(members)}) == {len(members)}", label)
            is_users = role_of(kind.__module__) is USER
            if is_users:
                order = f"{constant(kind)}.__mro__ == {constant(kind.__mro__)}"
                self._writer.require(order, f"the bases of {kind.__name__}")
            for name, member in list(members.items()) if is_users else ():
                special = isinstance(name, str) and name.startswith("__") and name.endswith("__")
                is_code = callable(member) or kinds.lookup(type(member), "__get__")
                if special and is_code and name not in _LAYOUT:
                    self.read(kind, name)
        for base in kind.__mro__[1:-1]:
            self.locate_constant(base, base.__name__)

    def read(self, holder: Any, key: Any, label: str | None = None) -> Any:
        """Return what a place holds now, and guard what it held first."""
        value, slot = get(holder, key), self.slot_of(holder)
        if slot is None or (slot, key) in self._before:
            return value
        if slot in self._logs:
            self.whole(holder)
        if (slot, CONTENTS) in self._before and type(key) not in DESCRIPTORS:
            return value
        name, outer, constant = self._names[slot], self._labels[slot], self._writer.constant
        is_class = issubclass(type(holder), type)
        if type(key) in DESCRIPTORS:
            plain = kinds.lookup(type(holder), "__getattribute__") is object.__getattribute__
            quick = type(holder) in (CellType, FunctionType) or (
                plain and key.__name__ == "__dict__"
            )
            path = f"{name}.{key.__name__}" if quick else f"{constant(key.__get__)}({name})"
            label = label or (outer if key.__name__ == "__dict__" else f"{outer}.{key.__name__}")
        else:
            path = f"{constant(vars(holder)) if is_class else name}[{constant(key)}]"
            label = label or (f"{outer}.{key}" if is_class else f"{outer}[{key!r}]")
        self._opened.add(slot)
        self._before[slot, key] = value, label
        if value is MISSING and (is_class or type(holder) is dict):
            self._writer.require(f"{constant(key)} not in {path.partition('[')[0]}", label)
        elif value is MISSING or not (
            type(key) in DESCRIPTORS or is_class or type(holder) in _PLAIN
        ):
            self.locate(value, f"get({name}, {constant(key)})", label)
        else:
            self.locate(value, path, label)
        return value

    def store(self, holder: Any, key: Any, line: Callable[[], str], label: Any = None) -> None:
        """Note that a place may be about to change."""
        if (slot := self.slot_of(holder)) is not None:
            self._mutated.add(type(holder))
            self.whole(holder) if key is CONTENTS else self.read(holder, key, label)
            place = (slot, key) if (slot, key) in self._before else (slot, CONTENTS)
            if place not in self._stores:
                self._stores[place] = line()

    def append(self, log: list[Any], values: Iterable[Any], line: Callable[[], str]) -> None:
        """Note that a list is about to grow, which is no reading of it."""
        slot = self.slot_of(log)
        if slot in self._opened:
            self.store(log, CONTENTS, line)
        elif slot is not None:
            if slot not in self._logs:
                self._mutated.add(type(log))
                self._logs[slot] = Write(log, APPENDED, len(log), [], self._labels[slot], line())
            self._logs[slot].after.extend(values)

    def whole(self, container: Any) -> tuple[Any, ...]:
        """Return the entries of a container, and guard all that it held first."""
        entries, slot = get(container, CONTENTS), self.slot_of(container)
        if slot is None or (slot, CONTENTS) in self._before:
            return entries  # type: ignore[no-any-return]
        name, label, kind = self._names[slot], self._labels[slot], type(container)
        before = entries
        if log := self._logs.pop(slot, None):
            before, self._stores[slot, CONTENTS] = entries[: log.before], log.line
        elif issubclass(kind, dict):
            now = zip(entries[::2], entries[1::2], strict=True)
            pairs = ((key, self._before.get((slot, key), [x])[0]) for key, x in now)
            before = tuple(x for pair in pairs if pair[1] is not MISSING for x in pair)
        self._opened.add(slot)
        if kind is dict and {str}.issuperset(map(type, before[::2])) and not is_value(before):
            self._writer.require(f"(*{name},) == {self._writer.constant(before[::2])}", label)
            for key in before[::2]:
                self.read(container, key)
        elif kind in (list, tuple) and not is_value(before):
            self._writer.require(f"len({name}) == {len(before)}", f"len({label})")
            for index in range(len(before)):
                self.read(container, index)
        else:
            self.locate(before, f"(*{name},)" if kind is list else f"get({name}, CONTENTS)", label)
        self._before[slot, CONTENTS] = before, label
        return entries  # type: ignore[no-any-return]

    def ask(self, holder: Any, question: Callable[[Any], Any]) -> None:
        """Guard the answer to `question(holder)`, which changes nothing."""
        slot = self.slot_of(holder)
        if slot in self._logs:
            self.whole(holder)
        if (
            slot is None
            or (slot, CONTENTS) in self._stores
            or (slot, repr(question)) in self._asked
        ):
            return
        self._asked.add((slot, repr(question)))
        self._opened.add(slot)
        path = f"{self._writer.constant(question)}({self._names[slot]})"
        self.locate(question(holder), path, self._labels[slot])

    def is_written(self, container: Any) -> bool:
        slot = self.slot_of(container)
        return slot is not None and any(place[0] == slot for place in self._stores)

    def pin(self, value: Any) -> None:
        """Require this very object, and not just one like it."""
        if (slot := self.slot_of(value)) is not None:
            name, constant = self._names[slot], self._writer.constant
            if type(value) is np.ndarray:
                condition = f"memory_of({name}) == {constant(memory_of(value))}"
            elif type(value).__weakrefoffset__:
                condition = f"{name} is {constant(weakref.ref(value))}()"
            else:
                condition = f"id({name}) == {id(value)}"
            self._writer.require(condition, self._labels[slot])

    def pin_all(self, but: Iterable[Any] = ()) -> None:
        """Require each object to be the very same, but for those that each call may make anew."""
        free = set(map(id, but))
        for name, value in zip(self._names, self.objects, strict=True):
            held_anew = issubclass(type(value), (tuple, *kinds.WRAPPERS))
            if name.startswith("v") and not held_anew and id(value) not in free:
                self.pin(value)

    def require(self, value: Any, condition: str, label: str, *constants: Any) -> None:
        """Add a condition, in which {0} is an object from outside, and the rest are `constants`."""
        name = self._names[self._slots[id(value)]]
        self._writer.require(condition.format(name, *map(self._writer.constant, constants)), label)

    def keep_apart(self, a: Any, b: Any) -> None:
        first, second = self.slot_of(a), self.slot_of(b)
        if first is not None and second is not None and first != second:
            condition = f"{self._names[first]} is not {self._names[second]}"
            self._writer.require(condition, self._labels[first])

    def use_array(self, array: Array, times: int) -> None:
        """Note that an array goes to code that isn't followed, where operators may `claim` it."""
        if (slot := self.slot_of(array)) is not None:
            if slot not in self._bytes:
                self._bytes[slot] = np.ndarray.tobytes(array)
            if self._unclaimed[slot] or not times:
                self._computed_with.add(slot)
            self._unclaimed[slot] = times

    def claim(self, array: Array) -> None:
        """Note that an operator takes an array as an operand, which is read on every call."""
        if (slot := self.slot_of(array)) is not None and self._unclaimed[slot]:
            self._unclaimed[slot] -= 1

    def is_refillable(self, array: Array) -> bool:
        """Whether this is an array from outside that only operators have used."""
        slot = self.slot_of(array)
        return slot is not None and slot not in self._computed_with and not self._unclaimed[slot]

    def holds_arrays(self) -> bool:
        """Whether the guard compares the contents of any array."""
        return not all(self.is_refillable(self.objects[slot]) for slot in self._bytes)

    def writes(self) -> list[Write]:
        """Return the function's writes, but for plain values that it has added to a log."""
        writes = [log for log in self._logs.values() if not is_value(tuple(log.after))]
        for (slot, key), line in self._stores.items():
            holder, (before, label) = self.objects[slot], self._before[slot, key]
            if differs(key, before, after := get(holder, key)):
                writes.append(Write(holder, key, before, after, label, line))
        return writes

    def undo(self) -> list[Write]:
        """Take back the function's `writes`, and return them."""
        writes, self._logs, self._stores = self.writes(), {}, {}
        for write in sorted(writes, key=lambda write: write.key is not CONTENTS):
            write.undo()
        return writes

    def guard(self, wanted: Sequence[Any]) -> Guard:
        """Return the guard. It gives the objects that stand for those `wanted`."""
        writer = self._writer
        for slot, contents in self._bytes.items():
            if not self.is_refillable(self.objects[slot]):
                now = f"{writer.constant(np.ndarray.tobytes)}({self._names[slot]})"
                label = f"the contents of {self._labels[slot]}"
                writer.require(f"{now} == {writer.constant(contents)}", label)
        # Two objects must not become one, if they are compared by identity or one is written to.
        hashed, others = [], []
        for name, value in zip(self._names, self.objects, strict=True):
            if kinds.lookup(type(value), "__hash__") is _BY_IDENTITY and name[0] == "v":
                hashed += [name] if type(value) not in (FunctionType, MethodType) else []
            elif type(value) in self._mutated:
                others.append(f"id({name})")
        for names in (hashed, others):
            if len(names) > 1:
                condition = f"len({{{', '.join(names)}}}) == {len(names)}"
                writer.require(condition, "which of the objects that it reaches are the same")
        return writer.finish(self._names[self.slot_of(x)] for x in wanted)  # type: ignore[index]
