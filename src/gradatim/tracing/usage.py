"""Which of the user's code runs during a trace, and the names that it reads and writes."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.context import is_library_file
from gradatim.core.recorder import Stateful
from gradatim.ir import Array

_NOT_THE_USERS = ("gradatim", "numpy", "scipy", "optree", "llvmlite")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_DESCRIPTIONS = ("shape", "dtype", "ndim", "size")

#: Stands among the assigned attributes for `container[key] = value`.
ENTRIES = "[]"


def is_users(path: str, module: str) -> bool:
    if module.partition(".")[0] in _NOT_THE_USERS and not module.startswith("gradatim.examples"):
        return False
    standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path
    return not standard and not is_library_file(path)


def owner_of(array: Array) -> Any:
    """Return what holds the memory of `array`."""
    return array if array.base is None else array.base


class Names(NamedTuple):
    globals: frozenset[str]
    #: With every string constant, which may be given to `getattr`.
    attributes: frozenset[str]
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]
    assigned_attributes: frozenset[str]
    #: How many places use each variable, attribute or key for more than its shape or dtype.
    loads: Counter[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(i.argval for i in instructions if i.opname in opnames)

    loads: Counter[str] = Counter()
    for before, this, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        described = after.opname == "LOAD_ATTR" and after.argval in _DESCRIPTIONS
        measured = before.argval == "len" and after.opname in ("PRECALL", "CALL")
        key = this.opname == "LOAD_CONST" and isinstance(this.argval, str)
        if key or this.opname in _LOADS or "LOAD_FAST" in this.opname:
            # Newer Pythons join two instructions on local variables into one.
            joined = this.argval if isinstance(this.argval, tuple) else (this.argval,)
            loads.update(joined[this.opname.startswith("STORE") : len(joined) - described])
            loads.subtract(joined[-1:] if measured else ())
    return Names(
        names("LOAD_GLOBAL", "LOAD_NAME"),
        names("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        | {constant for constant in code.co_consts if isinstance(constant, str)},
        names("STORE_GLOBAL"),
        names("STORE_DEREF"),
        names("STORE_ATTR") | ({ENTRIES} if names("STORE_SUBSCR") else set()),
        loads,
    )


class Usage:
    """What the user's code did inside `recording`."""

    def __init__(self) -> None:
        #: The code that ran, each with its globals.
        self.called: dict[CodeType, dict[str, Any]] = {}
        #: For the code of a closure, the ids of the values that it closed over on each call.
        self.closed_over: dict[CodeType, set[tuple[int, ...]]] = defaultdict(set)
        #: The objects whose methods ran.
        self.receivers: dict[int, Any] = {}
        #: For the id of an object, the attributes that code which could see it assigns.
        self.written: dict[int, set[str]] = defaultdict(set)
        #: For the id of an array's owner, the local variables that held it.
        self.aliases: dict[int, set[tuple[CodeType, str]]] = defaultdict(set)
        #: The library's own methods of modules and optimisers that ran.
        self.library_methods: list[CodeType] = []
        self._foreign: dict[int, CodeType] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            # cProfile shows itself as an object that can't be called.
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):
                previous.enable()

    def _note(self, frame: FrameType, event: str, arg: object) -> None:
        if event != "return" or id(frame.f_code) in self._foreign:
            return
        code, scope = frame.f_code, frame.f_globals
        if code.co_name == "<module>" or not is_users(code.co_filename, str(scope.get("__name__"))):
            self._foreign[id(code)] = code
            if isinstance(frame.f_locals.get("self"), Stateful):
                self.library_methods.append(code)
            return
        self.called[code] = scope
        names, variables = names_in(code), frame.f_locals
        if code.co_freevars:
            self.closed_over[code].add(tuple(id(variables.get(n)) for n in code.co_freevars))
        if "self" in variables:
            self.receivers[id(variables["self"])] = variables["self"]
        for name, value in variables.items():
            if isinstance(value, np.ndarray) and name not in code.co_freevars:
                self.aliases[id(owner_of(value))].add((code, name))
        if names.assigned_attributes:
            for value in itertools.chain(variables.values(), map(scope.get, names.globals)):
                self.written[id(value)] |= names.assigned_attributes
