"""The Python state that a trace rests on, and whether it still holds."""

from __future__ import annotations

import dis
import functools
import gc
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.context import is_library_file
from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.ir import Array

_MISSING = object()
_VALUES = (bool, int, float, complex, str, bytes, np.number, np.bool_)
_CONTAINERS = (list, tuple, dict)
# A longer container is data, and checking it on every call would cost more than the call.
_LONGEST_FOLLOWED = 4096
_NOT_THE_USERS = ("gradatim", "numpy", "scipy", "optree", "llvmlite")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def _is_users(path: str, module: str) -> bool:
    if module.partition(".")[0] in _NOT_THE_USERS and not module.startswith("gradatim.examples"):
        return False
    standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path
    return not standard and not is_library_file(path)


@contextmanager
def noting_calls() -> Iterator[dict[CodeType, dict[str, Any]]]:
    """Collect the code that runs in the block, each with its globals."""
    called: dict[CodeType, dict[str, Any]] = {}

    def note(frame: FrameType, event: str, arg: object) -> None:
        if event == "call":
            called[frame.f_code] = frame.f_globals

    previous: Any = sys.getprofile()
    sys.setprofile(note)
    try:
        yield called
    finally:
        # cProfile shows itself as an object that can't be called.
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):
            previous.enable()


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    #: What the code itself assigns is a side effect, which belongs to trace time.
    assigned: frozenset[str]
    assigned_attributes: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(i.argval for i in instructions if i.opname in opnames)

    return _Names(
        names("LOAD_GLOBAL", "LOAD_NAME"),
        names("LOAD_ATTR", "LOAD_METHOD"),
        names("STORE_GLOBAL") | (names("STORE_DEREF") & frozenset(code.co_freevars)),
        names("STORE_ATTR"),
    )


class Guards:
    """Watches the variables that the user's code in `called` names, and the objects in `roots`.

    `read` has the ids of the arrays that are read on every call. Any other array that the code
    names may have been computed with by NumPy, so its contents are watched.
    """

    def __init__(
        self, called: dict[CodeType, dict[str, Any]], roots: Iterable[Any], read: set[int]
    ) -> None:
        self._labels: list[str] = []
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._contents: list[tuple[str, Array, bytes]] = []
        self._read = read
        self._seen: set[Any] = set()
        self._pending: list[tuple[str, Any, bool]] = [(type(r).__name__, r, False) for r in roots]
        users = {
            code: scope
            for code, scope in called.items()
            if _is_users(code.co_filename, str(scope.get("__name__")))
        }
        names = [_names_in(code) for code in users]
        self._assigned = frozenset[str]().union(*[n.assigned_attributes for n in names])
        self._attributes = frozenset[str]().union(*[n.attributes for n in names])
        self._watch_variables(users, frozenset[str]().union(*[n.assigned for n in names]))
        while self._pending:
            self._follow(*self._pending.pop())
        self._seen.clear()

    def _watch(self, label: str, key: Any, getter: Callable[[], Any], whole: bool = False) -> None:
        if key not in self._seen:
            self._seen.add(key)
            value = getter()
            self._labels.append(label)
            self._getters.append(getter)
            self._values.append(value)
            self._pending.append((label, value, whole))

    def _watch_entry(self, label: str, mapping: Any, key: Any, whole: bool = False) -> None:
        self._watch(label, (id(mapping), key), functools.partial(mapping.get, key, _MISSING), whole)

    def _watch_variables(
        self, users: dict[CodeType, dict[str, Any]], assigned: frozenset[str]
    ) -> None:
        for code, scope in users.items():
            for name in _names_in(code).globals - assigned:
                self._watch_entry(name, scope, name)
        # A frame doesn't show its cells, so the functions are found from their code.
        closures = [code for code in users if code.co_freevars]
        for function in gc.get_referrers(*closures) if closures else ():
            if isinstance(function, FunctionType) and function.__code__ in users:
                cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
                for name, cell in cells:
                    if name not in assigned and not repr(cell).endswith("empty>"):
                        self._watch(
                            name, id(cell), functools.partial(getattr, cell, "cell_contents")
                        )

    def _follow(self, label: str, value: Any, whole: bool) -> None:
        """Watch what is inside `value`: all of it if `whole`, or what the code may use."""
        if isinstance(value, (Tensor, *_VALUES)) or (id(value), whole) in self._seen:
            return
        self._seen.add((id(value), whole))
        if isinstance(value, np.ndarray):
            owner = value if value.base is None else value.base
            if id(owner) not in self._read and value.dtype != object:
                self._contents.append((label, value, value.tobytes()))
        elif isinstance(value, _CONTAINERS):
            self._follow_container(label, value, whole)
        elif isinstance(value, MethodType):
            self._pending.append((label, value.__self__, False))
        elif isinstance(value, functools.partial):
            self._pending.append((label, (value.args, value.keywords), False))
        elif hasattr(value, "__dict__"):
            self._follow_object(label, value)

    def _follow_container(self, label: str, container: Any, whole: bool) -> None:
        if len(container) > _LONGEST_FOLLOWED:
            return
        if whole and not isinstance(container, tuple):
            self._watch(f"len({label})", (id(container), len), container.__len__)
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(container, tuple):
                self._pending.append((f"{label}[{key}]", item, whole))
            elif whole or not isinstance(item, (*_VALUES, type(None))):
                getter = functools.partial(operator.getitem, container, key)
                self._watch(f"{label}[{key!r}]", (id(container), key), getter, whole)

    def _follow_object(self, label: str, holder: Any) -> None:
        stateful = isinstance(holder, Stateful)
        module = (
            holder if isinstance(holder, ModuleType) else sys.modules.get(type(holder).__module__)
        )
        name = getattr(module, "__name__", "")
        plain = name in ("types", "argparse") or isinstance(holder, type)
        if not (stateful or plain or _is_users(getattr(module, "__file__", None) or "", name)):
            return
        attributes = vars(holder)
        # An instance may come to shadow an attribute of its class.
        inherited = {key for key in self._attributes if hasattr(type(holder), key)}
        for key in (attributes.keys() | inherited) - self._assigned:
            if stateful or key in self._attributes:
                self._watch_entry(f"{label}.{key}", attributes, key, stateful)
        if stateful:
            self._watch(f"the attributes of {label}", (id(attributes), len), attributes.__len__)
        if inherited and not isinstance(holder, type | ModuleType):
            self._pending.append((type(holder).__name__, type(holder), False))

    def changed(self) -> str | None:
        """Return the name of something that has changed since the trace, if anything has."""
        try:
            values = list(map(operator.call, self._getters))
        except (LookupError, ValueError):
            return "a variable or an entry that is gone"
        if not all(map(operator.is_, values, self._values)):
            for label, new, old in zip(self._labels, values, self._values, strict=True):
                if new is not old and not _equal_values(new, old):
                    return label
        for label, array, contents in self._contents:
            if array.tobytes() != contents:
                return f"the contents of {label}"
        return None


def _equal_values(a: Any, b: Any) -> bool:
    return type(a) is type(b) and isinstance(a, _VALUES) and repr(a) == repr(b)
