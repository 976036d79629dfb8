"""Find the variables, attributes and entries that a trace may have read."""

from __future__ import annotations

import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.tracing.earlier import CONTAINERS, MISSING, UNKNOWN, Earlier, contents_of, entries_of
from gradatim.tracing.names import ENTRIES, REFLECTION, counters, names_in
from gradatim.tracing.rebinding import Rebinding
from gradatim.tracing.usage import Usage, is_installed, is_users, owner_of

VALUES = (bool, int, float, complex, str, bytes, np.number, np.bool_)
_RESIZING = ("append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault")
_RESIZING_OTHERS = ("add", "discard", "appendleft", "popleft")
# A longer container is data, and checking it on every call would cost more than the call.
_LONGEST_FOLLOWED = 4096
_LONGEST_SETTINGS = 64


class Found(NamedTuple):
    """A value whose insides are still to be watched."""

    label: str
    value: Any
    #: The variable, attribute or key by which code loads it, if it has one.
    name: str | None = None
    #: Whether all of it matters, as in a module, or just what the user's code may use.
    whole: bool = False
    #: Whether it lies in a container that the code may assign to, such as a log.
    logged: bool = False
    #: The container that it is an entry of, and its key there.
    within: tuple[Found, Any] | None = None


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and value._home is not None


def _is_model_state(value: Any) -> bool:
    return isinstance(value, Stateful | Tensor) and not _is_traced(value)


class Search:
    """Finds what to watch. What the code only keeps as a record, such as a count, is left out."""

    def __init__(self, usage: Usage, roots: Iterable[Any], earlier: Earlier) -> None:
        #: Each has a label, a getter, and the id of what it looks into.
        self.watched: list[tuple[str, Callable[[], Any], int]] = []
        #: By id, each container that is watched whole, with live views of all that is in it.
        self.wholes: dict[int, tuple[Sized, list[Iterable[Any]]]] = {}
        #: By the id of their owners.
        self.arrays: dict[int, list[Found]] = defaultdict(list)
        self.rebindings: list[Rebinding] = []
        self.usage, self._earlier = usage, earlier
        self._keys: set[Any] = set()
        self._rebound: set[Any] = set()
        self._followed: set[tuple[int, bool]] = set()
        called = [names_in(code) for code in usage.called]
        self._attributes = {name for names in called for name in names.attributes}
        self._counters = counters(called)
        self._used = {place.name for names in called for place in names.used}
        #: The library and Python itself call some methods that the user's code never names.
        self._wanted = self._attributes | {code.co_name for code in usage.called}
        own = [code for code in usage.called if not is_installed(code.co_filename)]
        self._sought = {name for code in own for name in names_in(code).sought}
        methods = [*called, *map(names_in, usage.library_methods)]
        self._named = {name for names in methods for name in names.attributes | names.globals}
        holders = (*roots, *usage.receivers.values())
        self._pending = [Found(type(holder).__name__, holder) for holder in holders]
        self._watch_globals()
        self._watch_cells()
        while self._pending:
            self._follow(self._pending.pop())

    def _watch(self, key: tuple[int, Any], getter: Callable[[], Any], found: Found) -> None:
        if key not in self._keys:
            self._keys.add(key)
            self.watched.append((found.label, getter, key[0]))
            self._pending.append(found)

    def _watch_place(
        self,
        key: tuple[int, Any],
        getter: Callable[[], Any],
        found: Found,
        old: Any,
        assigned: bool,
    ) -> None:
        """Watch what held `old` before the trace, unless it is `assigned` only as a record."""
        new, used = found.value, found.name in self._used
        counts = found.name in self._counters
        # `+=` leaves an array the same object.
        changed = old is not new or (assigned and counts and isinstance(new, np.ndarray))
        if changed and old is not UNKNOWN and key not in self._rebound:
            self._rebound.add(key)
            self.rebindings.append(Rebinding(found.label, old, new, counts))
        # What is made on first use can still be replaced, and a counter can be reset.
        read_first = (used and (old is None or old is MISSING)) or (counts and old is not UNKNOWN)
        if (
            not assigned
            or _is_model_state(new)
            or ((old is new or read_first) and not _is_traced(new))
        ):
            self._watch(key, getter, found)

    def _watch_length(self, label: str, container: Any) -> None:
        self._watch((id(container), len), container.__len__, Found(label, None))

    def _watch_globals(self) -> None:
        called = self.usage.called.items()
        assigned = {(id(s), name) for code, s in called for name in names_in(code).assigned_globals}
        for code, scope in called:
            for name in names_in(code).globals:
                key, getter = (id(scope), name), functools.partial(scope.get, name, MISSING)
                old = self._earlier.entry(scope, name)
                self._watch_place(key, getter, Found(name, getter(), name), old, key in assigned)

    def _watch_cells(self) -> None:
        cells = [
            (name, cell, names_in(f.__code__))
            for f in self.usage.closures
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        ]
        assigned = {id(cell) for name, cell, names in cells if name in names.assigned_cells}
        for name, cell, names in cells:
            if name in names.assigned_cells and name not in names.cells:
                continue
            value = contents_of(cell)
            getter: Callable[[], Any] = functools.partial(contents_of, cell)
            if value is not None:
                getter = functools.partial(getattr, cell, "cell_contents")
            found, old = Found(name, value, name), self._earlier.entry(cell, None)
            self._watch_place((id(cell), None), getter, found, old, id(cell) in assigned)

    def _follow(self, found: Found) -> None:
        label, value = found.label, found.value
        if isinstance(value, np.ndarray) and value.dtype != object:
            self.arrays[id(owner_of(value))].append(found)
        if isinstance(value, (Tensor, *VALUES)) or (id(value), found.whole) in self._followed:
            return
        self._followed.add((id(value), found.whole))
        inside: Iterable[Any] = ()
        if isinstance(value, CONTAINERS):
            self._follow_container(found)
        elif isinstance(value, MethodType):
            self._pending.append(Found(type(value.__self__).__name__, value.__self__))
            inside = (value.__func__,)
        elif isinstance(value, functools.partial):
            inside = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, FunctionType) and value.__code__ in self.usage.called:
            inside = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        self._pending += [Found(f"an argument of {label}", item) for item in inside]
        self._follow_object(label, value)

    def _follow_container(self, found: Found) -> None:
        label, container, name, whole, assignable, within = found
        if len(container) > _LONGEST_FOLLOWED:
            return
        earlier, items = self._earlier, entries_of(container)
        assignable = assignable or ENTRIES in self.usage.written.get(id(container), ())
        others = () if isinstance(container, list | dict) else _RESIZING_OTHERS
        resizable = not self._attributes.isdisjoint((*_RESIZING, *others))
        # One that the code never names may be the log of another function.
        named = within is None or name is None or name in self._attributes
        untouched = named and earlier.had_entries(container)
        logged, grows = assignable and not untouched, resizable and not untouched
        small = len(items) <= _LONGEST_SETTINGS
        settings = whole or (small and not logged)
        layers = items and all(_is_model_state(item) or callable(item) for item in items.values())
        if (whole or layers or (settings and not grows)) and not isinstance(container, tuple):
            self._watch_whole(label, container)
        for key, item in items.items():
            word = key if isinstance(key, str) else None
            entry = Found(f"{label}[{key!r}]", item, word, whole, assignable, (found, key))
            if not isinstance(container, list | dict):
                self._pending.append(entry)
                continue
            plain = isinstance(item, (*VALUES, type(None)))
            if settings or not plain or (small and word in self._attributes):
                getter = functools.partial(operator.getitem, container, key)
                old, record = earlier.entry(container, key), plain and not settings
                self._watch_place((id(container), key), getter, entry, old, record)

    def _watch_whole(self, label: str, container: Any) -> None:
        if isinstance(container, list):
            self._watch_length(f"len({label})", container)
        else:
            self._watch((id(container), iter), lambda: tuple(container), Found(label, None))
        values = [container.values()] if isinstance(container, dict) else []
        self.wholes[id(container)] = container, [container, *values]

    def _follow_object(self, label: str, holder: Any) -> None:
        kind = holder if isinstance(holder, type) else type(holder)
        module = holder if isinstance(holder, ModuleType) else sys.modules.get(kind.__module__)
        name, path = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
        stateful = isinstance(holder, Stateful)
        if name == "builtins" and not hasattr(holder, "__dict__"):
            return
        if not (stateful or name in ("types", "argparse") or is_users(path, name)):
            return
        attributes = getattr(holder, "__dict__", {})
        written = self.usage.written.get(id(holder), set())
        if stateful:
            # A user's module may also keep a step count or a history, which the trace never read.
            everything = not is_users(path, name) or not self._named.isdisjoint(REFLECTION)
        else:
            instance = holder is not module and holder is not kind
            everything = instance and id(holder) in self.usage.reflected
        # An instance may come to shadow an attribute of its class.
        wanted = self._wanted
        inherited = {key for base in kind.__mro__[:-1] for key in vars(base) if key in wanted}
        for key in {*attributes, *inherited, *self._sought}:
            if isinstance(getattr(type(holder), key, None), MemberDescriptorType):
                inside, getter = holder, functools.partial(getattr, holder, key, MISSING)
                read = key in self._attributes
            else:
                inside, getter = attributes, functools.partial(attributes.get, key, MISSING)
                read = key in wanted or everything or (stateful and key in self._named)
            if read:
                found = Found(f"{label}.{key}", getter(), key, stateful)
                old = self._earlier.attribute(holder, key)
                self._watch_place((id(inside), key), getter, found, old, key in written)
        if stateful or everything:
            self._watch_length(f"the attributes of {label}", attributes)
        if stateful and everything:
            self.wholes[id(attributes)] = attributes, [attributes.values()]
        if inherited:
            self._pending += [Found(base.__name__, base) for base in kind.__mro__[:-1]]
