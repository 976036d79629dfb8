"""What a call reads, where its code is native or the library's, and so isn't followed."""

from __future__ import annotations

import functools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from gradatim.core.context import recorder, with_value
from gradatim.core.floats import TracedNumber
from gradatim.guards import callees, kinds, stack
from gradatim.guards.accesses import REFLECTION, Accesses, has_own_call
from gradatim.guards.callees import among
from gradatim.guards.kinds import (
    LIBRARY,
    METHODS,
    MODEL,
    NUMERICAL,
    STANDARD,
    UNBOUND,
    USER,
    name_of,
    native_base,
    role_of,
)
from gradatim.guards.places import CELL, CONTENTS

#: Methods of containers that don't look into the entries: those that only read, and the others.
_READERS = ("keys", "values", "items", "copy", "__iter__", "__reversed__", "__new__")
_MUTATORS = ("append", "appendleft", "extend", "insert", "pop", "popleft", "setdefault", "clear")
#: Each with whether it stores.
_ATTRIBUTE_CALLS = {
    **dict.fromkeys(("getattr", "hasattr", "__getattribute__"), False),
    **dict.fromkeys(("setattr", "delattr", "__setattr__", "__delattr__"), True),
}

_CACHED = type(functools.cache(len))


def selected(container: Any, select: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Return the keys that `select` picks, by the types of entries that the caller goes on to read.

    A guard selects again, in place of checking the values of all the other entries.
    """
    return select(container)


class Calls(Accesses):
    #: The frame and the instruction that are about to run.
    _frame: FrameType
    _look: stack.Look

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        kind, state = type(callee), self._state
        if kind is types.MethodType:
            return self._call(callee.__func__, [callee.__self__, *args], kwargs)
        if kind is functools.partial:
            self.unpack(callee.keywords)
            return self._call(callee.func, [*callee.args, *args], callee.keywords | kwargs)
        if kind is _CACHED and self.reads.slot_of(callee) is None:
            # It was made in this call, so all that it holds was computed by code that was followed.
            self.escape([*args, *kwargs.values()])
            return self._call(callee.__wrapped__, args, kwargs)
        if has_own_call(kind):
            return self._call(kinds.lookup(kind, "__call__"), [callee, *args], kwargs)
        module, name, receiver = name_of(callee)
        args = [*receiver, *args]
        if callees.is_output(module, name):
            state.muted = True
        elif kinds.is_followed(callee) or (
            issubclass(kind, type)
            and native_base(callee) in (object, tuple)
            and role_of(module) in (USER, MODEL, STANDARD)
            and callee is not tuple
        ):
            state.to_python = True
            if name == "<genexpr>":
                # From Python 3.15, it takes its iterator before its frame gives any event.
                self.unpack(*args)
        elif callee is selected:
            container, select = args
            if len(select(container)) == len(container):
                select = tuple if isinstance(container, dict) else len
            self.reads.ask(container, select)
            state.muted = True
        elif role_of(module) is LIBRARY:
            wrapper = [] if kinds.is_constant(callee) else [callee]
            self.escape([*wrapper, *args, *kwargs.values()])
        elif not self._call_builtin(callee, name, args, kwargs):
            state.foreign = role_of(module) is NUMERICAL
            reflects = (
                state.foreign or name in REFLECTION or name.startswith(("__reduce", "__gets"))
            )
            writes = role_of(module) is STANDARD and module != "builtins"  # as heapq's functions do
            if writes and args and issubclass(type(args[0]), kinds.CONTAINERS):
                self.reads.store(args[0], CONTENTS, self.line)
            # SciPy may both compute with an array and give it to an operator.
            lend = not (module.startswith("scipy") and kind is types.FunctionType)
            self.escape([callee, *args, *kwargs.values()], reflects, lend)

    def _call_builtin(
        self, callee: Any, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> bool:
        """Note a call that reads less than all of its arguments, and return whether it is one."""
        reads = self.reads
        first: Any = args[0] if args else None
        kind, base = type(first), native_base(type(first))
        is_method = type(callee) in METHODS and not kinds.is_constant(callee)
        is_method |= type(callee) in UNBOUND
        if issubclass(kind, TracedNumber) and among(callee, callees.TYPE_QUESTIONS):
            if self._state.role is not MODEL:
                stack.replace(self._frame, self._look.places, first, first.example())
        elif (
            among(callee, callees.TYPES_ONLY)
            or name in callees.ABC_CHECKS
            or (callee is dict and not args)
        ):
            pass
        elif among(callee, callees.UNPACK):
            self.unpack(*args)
        elif callee is len or callee is bool:
            if base is not np.ndarray or callee is bool:
                self.measure(first)
        elif callee is id:
            if self._state.role is not MODEL:
                reads.pin(first)
        elif callee is threading.get_ident:
            reads.locate_constant(callee, "the thread")
            reads.ask(callee, operator.call)
        elif callee is vars and args:
            self._attribute(first, "__dict__")
        elif among(callee, (eval, exec, locals, vars)):
            # They copy the frame's variables. Any code that they run is followed.
            for cell in stack.function_of(self._frame).__closure__ or ():
                reads.read(cell, CELL)
        elif name in _ATTRIBUTE_CALLS and len(args) > 1 and type(args[1]) is str:
            self._attribute(first, args[1], store=_ATTRIBUTE_CALLS[name])
        elif native_base(type(callee)) in kinds.GETTERS:
            return self._ask(callee, "__call__", args, kwargs)
        elif callee is np.asarray and len(args) == 1 and not kwargs and kind is np.ndarray:
            pass
        elif not is_method:
            return False
        elif kinds.GETTERS.get(base) == name:
            return self._ask(first, name, args[1:], kwargs)
        elif base.__module__ == "_random":
            # A generator that the function has made and seeded gives the same numbers each time.
            return reads.slot_of(first) is None and (name != "seed" or args[1] is not None)
        elif base is np.ndarray:
            return not kwargs and self._view(first, name, *args[1:])
        elif issubclass(base, kinds.CONTAINERS):
            return self._call_on_container(name, args, kwargs)
        else:
            return False
        return True

    def _call_on_container(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
        container, *rest = args
        is_dict = issubclass(type(container), dict)
        if name in ("get", "__getitem__", "__setitem__") and rest:
            self._entry(container, rest[0], store=name == "__setitem__")
        elif is_dict and name in ("pop", "setdefault") and rest:
            self._entry(container, rest[0], store=True)
        elif issubclass(type(container), list) and name == "append":
            self.reads.append(container, rest, self.line)
        elif name in _READERS:
            self.unpack(*args)
        else:
            self.reads.store(container, CONTENTS, self.line)
            if name == "extend" or (name == "update" and {dict}.issuperset(map(type, rest))):
                self.unpack(*rest)
            else:
                return name in _MUTATORS
        return True

    def _ask(self, holder: Any, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self.reads.slot_of(holder) is None:
            return self._state.role is MODEL
        given = (*args, *kwargs.values())
        if not all(kinds.is_value(x) or kinds.is_constant(x) for x in given):
            return False
        # A cache must be filled with real tensors.
        question = functools.partial(
            with_value, recorder, None, operator.methodcaller(method, *args, **kwargs)
        )
        self.reads.ask(holder, question)
        return True
