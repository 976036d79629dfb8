"""Which of the user's code runs during a trace, and the names that it reads and writes."""

from __future__ import annotations

import gc
import inspect
import itertools
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any
from weakref import WeakSet

import numpy as np

from gradatim.core.context import is_library_file
from gradatim.core.observing import Observer
from gradatim.core.recorder import Stateful
from gradatim.ir import Array
from gradatim.tracing.names import DESCRIPTIONS, names_in

_NOT_THE_USERS = ("gradatim", "numpy", "scipy", "optree", "llvmlite")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_VIEWING = ("reshape", "transpose", "squeeze", "swapaxes", "view", "ravel")
_NUMPY = os.path.dirname(np.__file__) + os.sep
# NumPy seeds a generator that is given no seed through the first of these.
_ENTROPY = (random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__)


def is_installed(path: str) -> bool:
    return "-packages" in path


def is_users(path: str, module: str) -> bool:
    if module.partition(".")[0] in _NOT_THE_USERS and not module.startswith("gradatim.examples"):
        return False
    standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and not is_installed(path)
    return not standard and not is_library_file(path)


def _runs_users_code(frame: FrameType | None) -> bool:
    if frame is None or frame.f_code.co_name == "<module>":
        return False
    return is_users(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def _functions_of(code: CodeType, values: Iterable[Any]) -> list[FunctionType]:
    return [f for f in values if type(f) is FunctionType and f.__code__ is code]


def owner_of(array: Array) -> Any:
    """Return what holds the memory of `array`."""
    return array if array.base is None else array.base


class Usage(Observer):
    """What the user's code did inside `recording`."""

    def __init__(self) -> None:
        #: The code that ran, each with its globals.
        self.called: dict[CodeType, dict[str, Any]] = {}
        #: The closures that ran and are still alive.
        self.closures: WeakSet[FunctionType] = WeakSet()
        self._closure_frames: list[FrameType] = []
        #: The objects whose methods ran.
        self.receivers: dict[int, Any] = {}
        #: For the id of an object, the attributes that code which could see it assigns.
        self.written: dict[int, set[str]] = defaultdict(set)
        #: The ids of the objects that code could see which computes the names of attributes.
        self.reflected: set[int] = set()
        #: For the id of an array's owner, or of a list or tuple, the local variables that held it.
        self.aliases: dict[int, set[tuple[CodeType, str]]] = defaultdict(set)
        #: The library's own methods of modules and optimisers that ran.
        self.library_methods: list[CodeType] = []
        #: By id, the owners of the arrays that NumPy was seen to compute with.
        self.computed: dict[int, Any] = {}
        #: Whether it took random bits from the system, as a generator with no seed does.
        self.took_entropy = False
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
            self._find_closures()

    def _find_closures(self) -> None:
        # A frame doesn't show its function, but once it has returned the collector does.
        for frame in self._closure_frames:
            code = frame.f_code
            found = _functions_of(code, gc.get_referents(frame))
            if not found and not code.co_flags & inspect.CO_GENERATOR:
                found = _functions_of(code, gc.get_referrers(code))
            self.closures.update(found)
        self._closure_frames.clear()

    def _note(self, frame: FrameType, event: str, arg: object) -> None:
        if id(frame.f_code) in self._foreign:
            return
        if event == "return":
            if _runs_users_code(frame):
                self._note_users(frame)
            else:
                self._note_foreign(frame, arg)
        elif event == "c_call" and isinstance(array := getattr(arg, "__self__", None), np.ndarray):
            computes = getattr(arg, "__name__", "") not in _VIEWING
            if computes and _runs_users_code(frame):
                self._note_computed([array])

    def _note_computed(self, values: Iterable[Any]) -> None:
        owners = [owner_of(value) for value in values if isinstance(value, np.ndarray)]
        self.computed.update((id(owner), owner) for owner in owners)

    def _note_foreign(self, frame: FrameType, result: object) -> None:
        code = frame.f_code
        if code in _ENTROPY:
            self.took_entropy |= _runs_users_code(frame.f_back)
        elif code.co_filename.startswith(_NUMPY) and code.co_name not in DESCRIPTIONS:
            if isinstance(result, np.generic | int | float) and _runs_users_code(frame.f_back):
                self._note_computed(frame.f_locals.values())
        else:
            self._foreign[id(code)] = code
            if isinstance(frame.f_locals.get("self"), Stateful):
                self.library_methods.append(code)

    def _note_users(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        self.called[code] = scope
        names, variables = names_in(code), frame.f_locals
        self._find_closures()
        if code.co_freevars:
            self._closure_frames.append(frame)
        if "self" in variables:
            self.receivers[id(variables["self"])] = variables["self"]
        for name, value in variables.items():
            if isinstance(value, np.ndarray) and name not in code.co_freevars:
                self.aliases[id(owner_of(value))].add((code, name))
            elif isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
                self.aliases[id(value)].add((code, name))
        # In an installed package, such as a test runner, that would lead to all that it holds.
        reflects = names.reflects and not is_installed(code.co_filename)
        if names.assigned_attributes or reflects:
            for value in itertools.chain(variables.values(), map(scope.get, names.globals)):
                self.written[id(value)] |= names.assigned_attributes
                if reflects:
                    self.reflected.add(id(value))
