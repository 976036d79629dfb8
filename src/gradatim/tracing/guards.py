"""The Python state that a trace rests on, and whether it still holds."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.tracing.names import ENTRIES, names_in
from gradatim.tracing.usage import Usage, is_users, owner_of

_MISSING = object()
_VALUES = (bool, int, float, complex, str, bytes, np.number, np.bool_)
_RESIZING = ("append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault")
_REFLECTION = ("getattr", "vars", "__dict__", "attrgetter")
_CONTAINERS = (list, tuple, dict)
# A longer container is data, and checking it on every call would cost more than the call.
_LONGEST_FOLLOWED = 4096
_LONGEST_SETTINGS = 64


class _Found(NamedTuple):
    """A value whose insides are still to be watched."""

    label: str
    value: Any
    #: The variable, attribute or key by which code loads it, if it has one.
    name: str | None = None
    #: Whether all of it matters, as in a module, or just what the user's code may use.
    whole: bool = False
    #: Whether it lies in a container that the code assigns to, such as a log.
    logged: bool = False
    #: The container that it is an entry of, and its key there.
    within: tuple[_Found, Any] | None = None


class Guards:
    """Watches the variables that the user's code named, and the objects in `roots`.

    `direct_uses` counts, by the id of an array's owner, the places that gave it to an operator.
    Those read it on every call. If the code uses it anywhere else, NumPy may have computed with
    it, so its contents are watched.
    """

    def __init__(self, usage: Usage, roots: Iterable[Any], direct_uses: Mapping[int, int]) -> None:
        search = _Search(usage, roots)
        self._watched = [(label, getter, getter()) for label, getter, _ in search.watched]
        # Containers that are watched whole are quicker to read out, end to end with a mark after
        # each, than to look into.
        self._readings = [part for view in search.wholes.values() for part in (view, [_MISSING])]
        self._getters = [get for _, get, inside in search.watched if inside not in search.wholes]
        self._values = self._read()
        self._contents = [
            (label, array, array.tobytes()) for label, array in search.computed_with(direct_uses)
        ]

    def _read(self) -> list[Any]:
        return [*map(operator.call, self._getters), *itertools.chain.from_iterable(self._readings)]

    def changed(self) -> str | None:
        """Return the name of something that has changed since the trace, if anything has."""
        try:
            values = self._read()
            if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
                for label, get, old in self._watched:
                    if not _same(get(), old):
                        return label
        except (LookupError, ValueError):
            return "a variable or an entry that is gone"
        for label, array, contents in self._contents:
            if array.tobytes() != contents:
                return f"the contents of {label}"
        return None


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and repr(a) == repr(b))


def _is_model_state(value: Any) -> bool:
    return isinstance(value, Stateful) or (isinstance(value, Tensor) and value._home is None)


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class _Search:
    """Finds what to watch. What the code itself assigns is a side effect, and is left out."""

    def __init__(self, usage: Usage, roots: Iterable[Any]) -> None:
        #: Each has a label, a getter, and the id of what it looks into.
        self.watched: list[tuple[str, Callable[[], Any], int]] = []
        #: By id, a live view of each container whose entries are all watched.
        self.wholes: dict[int, Iterable[Any]] = {}
        self._usage = usage
        self._arrays: dict[int, list[_Found]] = defaultdict(list)
        self._keys: set[Any] = set()
        self._followed: set[tuple[int, bool]] = set()
        self._attributes = frozenset[str]().union(*[names_in(c).attributes for c in usage.called])
        methods = [names_in(code) for code in (*usage.called, *usage.library_methods)]
        self._named = frozenset[str]().union(*[n.attributes | n.globals for n in methods])
        holders = (*roots, *usage.receivers.values())
        self._pending = [_Found(type(holder).__name__, holder) for holder in holders]
        self._watch_globals()
        self._watch_cells()
        while self._pending:
            self._follow(self._pending.pop())

    def computed_with(self, direct_uses: Mapping[int, int]) -> list[tuple[str, Array]]:
        """Return the arrays that may have been used other than as an operator's operand."""
        loads = [names_in(code).loads for code in self._usage.called]
        computed = self._usage.computed.keys()
        has_temporaries = not self._arrays.keys() >= direct_uses.keys() | computed
        suspects: list[_Found] = []
        shared_lists: set[int] = set()
        for owner, finds in self._arrays.items():
            names = {found.name for found in finds}
            aliases = self._usage.aliases.get(owner, ())
            uses = sum(c[name] for c in loads for name in names if name)
            uses += max((self._entry_uses(found) for found in finds if not found.name), default=0)
            # Handing it on to a local variable is a use that computes nothing.
            uses += sum(names_in(c).loads[name] * (name not in names) - 1 for c, name in aliases)
            if (
                uses > direct_uses.get(owner, -math.inf)
                or owner in computed
                or (None in names and has_temporaries)
            ):
                suspects += finds
                if aliases and owner in direct_uses:
                    shared_lists.update(id(f.within[0].value) for f in finds if f.within)
        # A loop's variable shows only the last entry that it held.
        for found in itertools.chain.from_iterable(self._arrays.values()):
            if found.within and not found.name and id(found.within[0].value) in shared_lists:
                suspects.append(found)
        return list({id(found.value): found[:2] for found in suspects}.values())

    def _entry_uses(self, found: _Found) -> int:
        """Return how many places may load a value that has no name of its own."""
        if found.within is None:
            return 1
        container, key = found.within
        aliases = self._usage.aliases.get(id(container.value), ())
        keys = (key, key - len(container.value), None) if isinstance(key, int) else (None,)
        fixed, by_variable = 0, 0
        for code in self._usage.called:
            for (name, index), count in names_in(code).entry_loads.items():
                if name == container.name or (code, name) in aliases:
                    fixed += count * (index in keys)
                    by_variable = max(by_variable, count * isinstance(index, str))
        return max(1, fixed + by_variable)

    def _watch(self, key: tuple[int, Any], getter: Callable[[], Any], found: _Found) -> None:
        if key not in self._keys:
            self._keys.add(key)
            self.watched.append((found.label, getter, key[0]))
            self._pending.append(found)

    def _watch_name(
        self, label: str, mapping: Any, name: str, assigned: bool, whole: bool = False
    ) -> None:
        getter = functools.partial(mapping.get, name, _MISSING)
        # A parameter that is made on first use can still be replaced.
        if not assigned or _is_model_state(getter()):
            self._watch((id(mapping), name), getter, _Found(label, getter(), name, whole))

    def _watch_length(self, label: str, container: Any) -> None:
        self._watch((id(container), len), container.__len__, _Found(label, None))

    def _watch_globals(self) -> None:
        called = self._usage.called.items()
        assigned = {(id(s), name) for code, s in called for name in names_in(code).assigned_globals}
        for code, scope in called:
            for name in names_in(code).globals:
                self._watch_name(name, scope, name, (id(scope), name) in assigned)

    def _watch_cells(self) -> None:
        cells = [
            (name, cell, name in names_in(f.__code__).assigned_cells)
            for f in self._usage.closures
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        ]
        assigned = {id(cell) for _, cell, assigns in cells if assigns}
        for name, cell, _ in cells:
            value = _contents_of(cell)
            if id(cell) not in assigned or _is_model_state(value):
                getter: Callable[[], Any] = functools.partial(_contents_of, cell)
                if value is not None:
                    getter = functools.partial(getattr, cell, "cell_contents")
                self._watch((id(cell), None), getter, _Found(name, value, name))

    def _follow(self, found: _Found) -> None:
        label, value = found.label, found.value
        if isinstance(value, np.ndarray) and value.dtype != object:
            self._arrays[id(owner_of(value))].append(found)
        if isinstance(value, (Tensor, *_VALUES)) or (id(value), found.whole) in self._followed:
            return
        self._followed.add((id(value), found.whole))
        inside: Iterable[Any] = ()
        if isinstance(value, _CONTAINERS):
            self._follow_container(found)
        elif isinstance(value, MethodType):
            inside = (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            inside = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, FunctionType) and value.__code__ in self._usage.called:
            inside = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        self._pending += [_Found(f"an argument of {label}", item) for item in inside]
        self._follow_object(label, value)

    def _follow_container(self, found: _Found) -> None:
        label, container, _, whole, logged, _ = found
        if len(container) > _LONGEST_FOLLOWED:
            return
        logged = logged or ENTRIES in self._usage.written.get(id(container), ())
        items = dict(container.items() if isinstance(container, dict) else enumerate(container))
        settings = whole or (not logged and len(items) <= _LONGEST_SETTINGS)
        layers = items and all(_is_model_state(item) or callable(item) for item in items.values())
        fixed = settings and self._attributes.isdisjoint(_RESIZING)
        if (whole or layers or fixed) and not isinstance(container, tuple):
            self._watch_length(f"len({label})", container)
            self.wholes[id(container)] = (
                container.values() if isinstance(container, dict) else container
            )
        for key, item in items.items():
            name = key if isinstance(key, str) else None
            entry = _Found(f"{label}[{key!r}]", item, name, whole, logged, (found, key))
            if isinstance(container, tuple):
                self._pending.append(entry)
            elif settings or not isinstance(item, (*_VALUES, type(None))):
                getter = functools.partial(operator.getitem, container, key)
                self._watch((id(container), key), getter, entry)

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
        written = self._usage.written.get(id(holder), set())
        # A user's module may also keep a step count or a history, which the trace never read.
        everything = not is_users(path, name) or not self._named.isdisjoint(_REFLECTION)
        # An instance may come to shadow an attribute of its class.
        inherited = {key for base in kind.__mro__[:-1] for key in self._attributes & {*vars(base)}}
        for key in attributes.keys() | inherited:
            if isinstance(getattr(type(holder), key, None), MemberDescriptorType):
                getter = functools.partial(getattr, holder, key, _MISSING)
                if key not in written and key in self._attributes:
                    self._watch((id(holder), key), getter, _Found(f"{label}.{key}", getter(), key))
            elif key in self._attributes or (stateful and (everything or key in self._named)):
                self._watch_name(f"{label}.{key}", attributes, key, key in written, stateful)
        if stateful:
            self._watch_length(f"the attributes of {label}", attributes)
            if everything:
                self.wholes[id(attributes)] = attributes.values()
        if inherited:
            self._pending += [_Found(base.__name__, base) for base in kind.__mro__[:-1]]
