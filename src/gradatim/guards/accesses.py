"""What each way of using an object reads of it: an attribute, an entry, or all that it holds."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy as np

from gradatim.core.context import user_line
from gradatim.core.tensor import Tensor
from gradatim.guards import kinds, stack
from gradatim.guards.callees import unwrapped
from gradatim.guards.events import observe
from gradatim.guards.kinds import (
    LIBRARY,
    MODEL,
    NUMERICAL,
    STANDARD,
    USER,
    name_of,
    native_base,
    role_of,
)
from gradatim.guards.places import CELL, CONTENTS, DESCRIPTORS, MISSING
from gradatim.guards.reads import Reads

#: The names of the functions that may read any attribute of their arguments.
REFLECTION = ("getattr", "hasattr", "attrgetter", "methodcaller", "format", "format_map")
_LOADS, _STORES = ("__getattr__", "__getattribute__"), ("__setattr__", "__delattr__")
_ARRAY_TYPE = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
_ARRAY_VIEWS = ("T", "mT", "real", "imag", "reshape", "ravel", "squeeze", "transpose", "swapaxes")
_FUNCTION = {name: vars(types.FunctionType)[name] for name in ("__code__", "__closure__")}
_DEFAULTS = [vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")]
_GLOBALS = vars(types.FunctionType)["__globals__"]


def has_own_call(kind: type) -> bool:
    """Whether its `__call__` is set in a class that is written in Python, and not NumPy's."""
    method = kinds.lookup(kind, "__call__")
    own = method is not kinds.lookup(native_base(kind), "__call__")
    return own and role_of(kind.__module__) not in (LIBRARY, NUMERICAL)


def _calls_followed_code(callee: Any) -> bool:
    """Whether a partial ends in a function that is followed whoever calls it."""
    callee = unwrapped(callee)
    return type(callee) is types.FunctionType and role_of(name_of(callee)[0]) in (USER, MODEL)


class FrameState:
    __slots__ = ("afterwards", "foreign", "looks", "muted", "role", "to_python")

    def __init__(self, frame: FrameType, role: str) -> None:
        self.looks, self.role = stack.looks_in(frame.f_code), role
        #: Whether the present instruction only writes output.
        self.muted = False
        #: Whether it calls NumPy or SciPy.
        self.foreign = False
        #: Whether what a Python function returns to it goes straight onto the stack.
        self.to_python = False
        #: What to do once it has run.
        self.afterwards: Callable[[], None] | None = None


class Accesses:
    """Fills `reads`, or notes why it can't."""

    #: The state of the frame whose instruction is about to run.
    _state: FrameState

    def __init__(self) -> None:
        self.reads = Reads()
        #: The line and the reason, if the function does something that no guard can check.
        self.unguardable: tuple[str, str] | None = None
        #: Whether the function draws from a random generator that isn't the library's.
        self.draws = False
        self._caller_line = user_line()
        #: The last line that wrote to an array.
        self.last_line = self._caller_line

    def line(self) -> str:
        """Return the user's line that is running: in a file of their own, if there is one."""
        frame, frames = sys._getframe(), []
        while frame.f_back and frame.f_code is not observe.__code__:
            if role_of(frame.f_globals.get("__name__")) is USER:
                frames.append(frame)
            frame = frame.f_back
        if not frames:
            return self._caller_line
        frame = min(frames, key=lambda f: "-packages" in f.f_code.co_filename)
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def give_up(self, reason: str, module: str = "") -> None:
        self.draws |= "random" in module
        self.unguardable = self.unguardable or (self.line(), reason)

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def _use_unseen(self, value: Any) -> None:
        """Note the use of an object whose state lies in native code."""
        if self.reads.slot_of(value) is not None and not kinds.is_value(value):
            kind = type(value)
            reason = f"uses {self.reads.label_of(value)}, a {kind.__module__}.{kind.__name__}"
            self.give_up(reason, kind.__module__)

    def _open_function(self, function: types.FunctionType) -> list[Any]:
        """Guard the code and the defaults of a function, and return its cells."""
        reads = self.reads
        if reads.slot_of(function) is not None:
            reads.read(function, _FUNCTION["__code__"], f"the code of {function.__name__}")
            reads.read(function, _GLOBALS)
            for defaults in filter(None, map(functools.partial(reads.read, function), _DEFAULTS)):
                reads.whole(defaults)
        return list(reads.read(function, _FUNCTION["__closure__"]) or ())

    def _attribute(self, holder: Any, name: str, store: bool = False) -> None:
        reads, self._state.to_python = self.reads, True
        if type(holder) is super or (type(holder) is types.MethodType and name[:2] != "__"):
            holder = getattr(holder, "__self__" if type(holder) is super else "__func__")
        kind = type(holder)
        if kind in kinds.SCALARS or (
            issubclass(kind, Tensor) and role_of(kind.__module__) is not USER
        ):
            return
        base, found = native_base(kind), kinds.lookup(kind, name, MISSING)
        if base is types.ModuleType:
            reads.locate_module(holder)
        for owner in (*kind.__mro__[:-1], *(holder.__mro__[:-1] if base is type else ())):
            role = role_of(owner.__module__)
            # Only the user's classes gain and lose attributes, so others need no guard on absence.
            if role is USER or (role in (MODEL, STANDARD) and name in vars(owner)):
                reads.read(owner, name)
        # Python calls these by itself. They may be native, as in `__getattr__ = dict.get`.
        if type(found) is property and not kinds.is_followed(
            f := found.fset if store else found.fget
        ):
            self._call(f, [holder], {})
        for special in _STORES if store else _LOADS:
            method = kinds.lookup(kind, special)
            if method is not kinds.lookup(base, special) and not kinds.is_followed(method):
                self._call(method, [holder, name], {})
        access = functools.partial(reads.store, line=self.line) if store else reads.read
        if base is type:
            if store:
                reads.store(holder, name, self.line)
            elif name == "__dict__":
                self._attributes_of(holder)
        elif base is np.ndarray and type(found) in DESCRIPTORS and found.__objclass__ is base:
            if store or name not in (*_ARRAY_TYPE, *_ARRAY_VIEWS, "flat"):
                self._use_unseen(holder)
            elif name not in _ARRAY_TYPE and not self._view(holder, name):
                self.escape([holder], lend=False)
        elif not (kinds.is_transparent(kind) or kinds.is_constant(holder) or callable(found)):
            self._use_unseen(holder)
        elif type(found) in DESCRIPTORS:
            if base not in kinds.WRAPPERS:
                access(holder, found)
        elif (members := self._members(holder)) is not None:
            lazy = base is types.ModuleType and name not in members and not store
            if not (lazy and role_of(members.get("__name__")) is not USER):
                own = role_of(kind.__module__) in (USER, MODEL)
                label = kind.__name__ if own else reads.label_of(holder)
                access(members, name, label=f"{label}.{name}")

    def _members(self, holder: Any) -> Any:
        """Return the dictionary of an object's attributes, if it has one."""
        for owner in type(holder).__mro__:
            if type(descriptor := vars(owner).get("__dict__")) in DESCRIPTORS:
                return self.reads.read(holder, descriptor)
        return None

    def _attributes_of(self, holder: Any) -> list[Any]:
        """Return all the attributes of an object or a class, and guard them."""
        reads, found = self.reads, []
        is_class = issubclass(type(holder), type)
        for owner in (holder if is_class else type(holder)).__mro__[:-1]:
            for name, member in list(vars(owner).items()):
                if type(member) is types.MemberDescriptorType and not is_class:
                    found += [reads.read(holder, member)] if name[:2] != "__" else []
                elif role_of(owner.__module__) is USER and not name.startswith(("__", "_abc_")):
                    found.append(reads.read(owner, name))
        return found if is_class else [*found, self._members(holder)]

    def _view(self, array: Any, how: Any, *args: Any) -> bool:
        """Guard a view of an array by the way that it is taken, so that it can be refilled."""
        if type(array) is not np.ndarray or not kinds.is_value(args):
            return False
        question: Callable[[Any], Any]
        if how in _ARRAY_VIEWS:
            method = callable(getattr(np.ndarray, how))
            question = operator.methodcaller(how, *args) if method else operator.attrgetter(how)
        elif how == "[]":
            question = operator.itemgetter(*args)
        else:
            return False
        with contextlib.suppress(LookupError, TypeError, ValueError):
            outside = self.reads.slot_of(array) is not None and array.dtype.kind != "O"
            if outside and np.may_share_memory(question(array), array):
                self.reads.ask(array, question)
                return True
        return False

    def _entry(self, container: Any, key: Any, store: bool = False) -> None:
        is_dict = issubclass(type(container), dict)
        exact = kinds.is_value(key) if is_dict else type(key) is int and not store
        if not exact:
            self.escape([key])
        if self.reads.slot_of(container) is None:
            return
        if store:
            self.reads.store(container, key if exact else CONTENTS, self.line)
        elif exact and (is_dict or issubclass(type(container), list)):
            self.reads.read(container, key)
        else:
            self.reads.whole(container)

    def measure(self, value: Any) -> None:
        if type(value) in kinds.CONTAINERS and not self.reads.is_written(value):
            self.reads.ask(value, len)
        else:
            self.unpack(value)

    def unpack(self, *values: Any) -> None:
        for value in values:
            kind = type(value)
            if issubclass(kind, kinds.CONTAINERS) or kind in kinds.VIEWS:
                value = gc.get_referents(value)[0] if kind in kinds.VIEWS else value
                if self.reads.slot_of(value) is not None and native_base(type(value)) is not object:
                    self.reads.whole(value)
            elif kinds.is_transparent(kind) or callable(value):
                self.escape([value], lend=False)
            else:
                self._use_unseen(value)

    def escape(self, values: Iterable[Any], reflects: bool = False, lend: bool = True) -> None:
        """Guard all that native code or the library may read of `values`.

        That is what lies in containers and dataclasses, or with `reflects` in any object. With
        `lend`, an array that an operator then takes as an operand isn't counted as read.
        """
        pending, seen, arrays = list(values), {}, Counter[int]()
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind is Tensor or kind in kinds.SCALARS:
                continue
            if issubclass(kind, np.ndarray):
                arrays[id(value)] += 1
            if id(value) not in seen:
                seen[id(value)] = value
                if not reflects and kinds.is_constant(value) and name_of(value)[1] in REFLECTION:
                    return self.escape(values, True, lend)
                pending += self._inside(value, reflects)
        for key, times in arrays.items():
            self.reads.use_array(seen[key], times if lend else 0)
            if not lend and self.reads.slot_of(seen[key]) is not None:
                self.last_line = self.line()

    def _inside(self, value: Any, reflects: bool) -> list[Any]:
        reads, kind = self.reads, type(value)
        base, role = native_base(kind), role_of(kind.__module__)
        if issubclass(kind, Tensor) or kinds.is_value(value) or value is MISSING:
            return []
        if kind is types.MethodType:
            return [] if kinds.is_followed(value.__func__) else [value.__func__, value.__self__]
        if kind is functools.partial and not reflects and _calls_followed_code(value):
            # Its arguments go straight to that code, whose own reads are guarded.
            reads.whole(value.keywords)
            return []
        if role is LIBRARY:
            # Of the library's wrappers, only the functions and settings inside are the user's.
            members = (self._members(value) if callable(value) and base is object else None) or {}
            names = [name for name, x in members.items() if callable(x) or kinds.is_value(x)]
            return [reads.read(members, name) for name in names]
        if base is types.ModuleType:
            return (
                self._attributes_of(value) if reflects and role_of(value.__name__) is USER else []
            )
        if (
            base is type
            and native_base(value) is not value
            and role_of(value.__module__) is not NUMERICAL
        ):
            found = self._attributes_of(value)
            return found if reflects else []
        if callable(value) and not has_own_call(kind):
            if kinds.is_followed(value):
                return []
            module, name, _ = name_of(value)
            ours = self._state.role is MODEL and reads.slot_of(value) is None
            if not (
                ours
                or base in (functools.partial, staticmethod)
                or kinds.is_pure(f"{module}.{name}")
            ):
                self.give_up(f"calls {module}.{name}", module)
            if base is type:
                return []
        if kind is types.FunctionType:
            cells = [] if kinds.is_constant(value) else self._open_function(value)
            return [*(reads.read(cell, CELL) for cell in cells), value.__defaults__]
        if issubclass(base, kinds.CONTAINERS):
            inside = list(reads.whole(value))
        elif base in kinds.WRAPPERS:
            return [getattr(value, name) for name in kinds.WRAPPERS[base]]
        elif kinds.is_constant(value) and reads.slot_of(value) is not None:
            return []
        elif base in kinds.VIEWS or not kinds.is_transparent(kind):
            if base not in kinds.VIEWS:
                self._use_unseen(value)
            # An iterator leads to what it goes through. A generator's own frame is followed.
            runs = base in (types.GeneratorType, types.CoroutineType)
            leads = role_of(base.__module__) is STANDARD and not runs and not self.unguardable
            return [] if not leads else [x for x in gc.get_referents(value) if x is not kind]
        else:
            inside = []
            if base is np.ndarray and value.dtype.hasobject:
                self._use_unseen(value)
        inside += kinds.unfollowed_methods(kind).values() if role is USER else ()
        record = hasattr(kind, "__dataclass_fields__") and not callable(value)
        if reflects or record or role is NUMERICAL or base is types.SimpleNamespace:
            inside += self._attributes_of(value) if kind is not base or not inside else []
        return inside
