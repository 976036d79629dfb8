"""Follow a function, instruction by instruction, and note what each one reads and writes."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from gradatim.core.context import with_value
from gradatim.core.floats import TracedNumber
from gradatim.core.tensor import Tensor
from gradatim.guards import kinds, stack
from gradatim.guards.accesses import FrameState
from gradatim.guards.callees import OUTPUT_MODULES
from gradatim.guards.calls import Calls
from gradatim.guards.entry import enter
from gradatim.guards.events import observe
from gradatim.guards.kinds import LIBRARY, MODEL, NUMERICAL, STANDARD, native_base, role_of
from gradatim.guards.places import CELL, CONTENTS, MISSING
from gradatim.ir.collector import uncollected

R = TypeVar("R")

current_watcher: ContextVar[Watcher | None] = ContextVar("current_watcher", default=None)

#: Python functions through which NumPy and SciPy reach the system's or their own random state.
_ENTROPY = ("SystemRandom.getrandbits", "check_random_state")
_CALLBACKS = {f"Weak{kind}Dictionary.__init__.<locals>.remove" for kind in ("Key", "Value")}
_INERT = kinds.SCALARS | {Tensor}


class Watcher(Calls):
    """Has a method for each action in `stack.LOOKS`.

    With `adopts`, each function that the library calls counts as one from outside.
    """

    def __init__(self, adopts: bool = False) -> None:
        super().__init__()
        #: Whether events arrive. They don't at a debugger's prompt.
        self.sees = self.lost = False
        self._adopts = adopts
        #: By id, the code of the functions that the followed frames can make.
        self._nested: dict[int, CodeType] = {}
        self._frames: dict[FrameType, FrameState] = {}

    def run(self, work: Callable[[], R]) -> R:
        """Do `work`. The collector is off, as its callbacks would pass for the function's code."""

        def probed() -> R:
            # An empty call shows whether events arrive, and sets `sees` if they do.
            enter(int, (), {})
            return work()

        if outer := current_watcher.get():
            outer.lost = True
        if not stack.READABLE:
            return work()
        try:
            watched = functools.partial(observe, self, probed)
            return uncollected(lambda: with_value(current_watcher, self, watched))
        finally:
            # Python stops giving events for a running frame when a debugger starts or stops in it.
            self.lost |= any(map(self._has_returned, self._frames))
            self._frames.clear()
            vars(self).pop("_frame", None)

    def _has_returned(self, frame: FrameType) -> bool:
        look = self._frames[frame].looks.get(frame.f_lasti)
        return look is not None and look.instruction.opname.startswith("RETURN")

    def is_sure(self) -> bool:
        """Whether `reads` has all that the function depends on."""
        return self.sees and not self.lost and not self.unguardable

    def start(self, frame: FrameType) -> bool:
        """Say whether to follow a frame that begins."""
        role = role_of(frame.f_globals.get("__name__"))
        # A weak table's callback runs in whichever frame drops the last reference.
        if role is LIBRARY or frame.f_code.co_qualname in _CALLBACKS:
            return False
        self.lost |= frame.f_globals.get("__name__") == "bdb"
        if frame.f_code is enter.__code__:
            self.sees = True
        elif frame.f_code.co_qualname in _ENTROPY and not self._is_muted(frame):
            self.give_up("draws random numbers", "random")
        if role is NUMERICAL or frame in self._frames:
            return frame in self._frames
        reads, function = self.reads, stack.function_of(frame)
        caller = self._frames.get(frame.f_back)  # type: ignore[arg-type]
        if (caller is None or caller.foreign) and (role is STANDARD or self._adopts):
            given = stack.arguments(frame)
            if role is not STANDARD:
                for value in (function, *given):
                    if not issubclass(type(value), Tensor):
                        reads.locate_constant(value, frame.f_code.co_name)
            elif frame.f_code.co_varnames[:1] != ("self",) or reads.slot_of(given[0]) is None:
                return False
        if self._is_muted(frame):
            return False
        self._frames[frame] = FrameState(frame, role)
        if role is not MODEL:
            module = sys.modules.get(frame.f_globals.get("__name__", ""))
            if getattr(module, "__dict__", None) is frame.f_globals:
                reads.locate_constant(frame.f_globals, "globals")
            reads.locate_constant(frame.f_builtins, "builtins")
        if role is not MODEL or function.__closure__:
            # One that no followed code has made, or has found, came by way of native code.
            if function.__closure__ and id(frame.f_code) not in self._nested:
                reads.locate_weakly(function, function.__name__)
            self._open_function(function)
        self._nested.update((id(x), x) for x in frame.f_code.co_consts if type(x) is CodeType)
        return True

    def _is_muted(self, frame: FrameType) -> bool:
        """Whether `frame` works for an import, a warning or a log."""
        while (frame := frame.f_back) and frame.f_code is not observe.__code__:  # type: ignore[assignment]
            if state := self._frames.get(frame):
                return state.muted
            if frame.f_globals.get("__name__") in OUTPUT_MODULES:
                return True
        return False

    def step(self, frame: FrameType, offset: int) -> None:
        """Note what the instruction at `offset` is about to do."""
        if state := self._frames.get(frame):
            if afterwards := state.afterwards:
                state.afterwards = None
                afterwards()
            look = state.looks.get(offset)
            state.muted = state.foreign = False
            state.to_python = look is None
            if look:
                self._frame, self._state, self._look = frame, state, look
                try:
                    self._act(look.action, stack.operands(frame, look.places))
                except Exception as error:
                    self.give_up(f"does something that can't be followed ({error!r})")

    def _act(self, action: str, operands: list[Any]) -> None:
        getattr(self, action)(*operands)

    def build_keys(self, *operands: Any) -> None:
        """A new set or dictionary reads nothing from outside."""

    def handle(self, error: BaseException) -> None:
        """Entering an exception handler reads nothing from outside."""

    def load_global(self) -> None:
        name, frame = self._look.instruction.argval, self._frame
        if (
            self._state.role is not MODEL
            and self.reads.read(frame.f_globals, name, name) is MISSING
        ):
            self.reads.read(frame.f_builtins, name, name)

    def store_global(self) -> None:
        name = self._look.instruction.argval
        self.reads.store(self._frame.f_globals, name, self.line, name)

    def load_name(self) -> None:
        scope, name = self._frame.f_locals, self._look.instruction.argval
        if not isinstance(scope, dict) or self.reads.read(scope, name, name) is MISSING:
            self.load_global()

    def store_name(self) -> None:
        scope, name = self._frame.f_locals, self._look.instruction.argval
        if isinstance(scope, dict):
            self.reads.store(scope, name, self.line, name)

    def load_cell(self, cell: Any) -> None:
        self.reads.read(cell, CELL, self._look.instruction.argval)

    def store_cell(self, cell: Any) -> None:
        self.reads.store(cell, CELL, self.line, self._look.instruction.argval)

    def load_attribute(self, holder: Any) -> None:
        self._attribute(holder, self._look.instruction.argval)

    def store_attribute(self, holder: Any) -> None:
        self._attribute(holder, self._look.instruction.argval, store=True)

    def load_item(self, holder: Any, *keys: Any) -> None:
        key = slice(*keys) if len(keys) > 1 else keys[0]
        base = native_base(type(holder))
        if issubclass(base, kinds.CONTAINERS):
            self._state.to_python = True
            self._entry(holder, key)
            if factory := issubclass(base, dict) and getattr(base, "default_factory", None):
                self.escape([self.reads.read(holder, factory)])
                self._entry(holder, key, store=True)
        elif not self._view(holder, "[]", key):
            self._state.to_python = base is object
            self.escape([holder, key], lend=base is not np.ndarray)

    def _store_operands(self, operands: Sequence[Any]) -> tuple[list[Any], Any, list[Any]]:
        """Return the value, in a list that is empty for `del`, then the container and the keys."""
        value = [] if self._look.instruction.opname.startswith("DELETE") else [operands[0]]
        holder, *keys = operands[len(value) :]
        return value, holder, keys

    def store_item(self, *operands: Any) -> None:
        value, holder, keys = self._store_operands(operands)
        key = slice(*keys) if len(keys) > 1 else keys[0]
        if issubclass(type(holder), kinds.CONTAINERS):
            self._entry(holder, key, store=True)
            self.unpack(*value if type(key) is slice else ())
        elif not kinds.is_followed(kinds.lookup(type(holder), "__setitem__")):
            self.escape([holder, key, *value], lend=not issubclass(type(holder), np.ndarray))

    def contains(self, key: Any, container: Any) -> None:
        if not issubclass(type(container), dict | set):
            self.escape([key, container])
        elif (
            type(container) is dict and kinds.is_value(key) and not self.reads.is_written(container)
        ):
            self.reads.ask(container, operator.methodcaller("__contains__", key))
        else:
            self._entry(container, key if issubclass(type(container), dict) else None)
            self.escape([key])

    def compare_identity(self, a: Any, b: Any) -> None:
        self.reads.keep_apart(a, b)

    def operate(self, *operands: Any) -> None:
        if _INERT.issuperset(map(type, operands)):
            return
        instruction, first = self._look.instruction, operands[0]
        in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
        if in_place and issubclass(type(first), kinds.CONTAINERS):
            self.reads.store(first, CONTENTS, self.line)
        if instruction.argrepr in ("+", "+=") and {list, tuple}.issuperset(map(type, operands)):
            self.unpack(*operands)
        else:
            self.escape(operands, lend=not (in_place and issubclass(type(first), np.ndarray)))

    def advance(self, iterator: Any) -> None:
        self._state.to_python = type(iterator) is types.GeneratorType

    def match_class(self, subject: Any, kind: Any, names: Any) -> None:
        if isinstance(subject, TracedNumber):
            stack.replace(self._frame, self._look.places, subject, subject.number())
        self.escape([subject, kind], reflects=True)

    def leave(self, *result: Any) -> None:
        caller = self._frames.get(self._frame.f_back)  # type: ignore[arg-type]
        if not (caller and caller.to_python):
            self.escape(result)
        if self._look.instruction.opname != "YIELD_VALUE":
            del self._frames[self._frame], self._frame

    def call_unpacked(self, callee: Any, args: Any, kwargs: Any = None) -> None:
        self.unpack(args, kwargs)
        if type(args) not in (list, tuple):
            self.escape([args], lend=False)
        args = args if type(args) in (list, tuple) else ()
        self._call(callee, list(args), kwargs if type(kwargs) is dict else {})

    def call(self, callee: Any, *args: Any) -> None:
        names = self._look.keywords
        if self._look.instruction.opname == "CALL_KW":
            *args, names = args  # type: ignore[assignment]
        count = len(args) - len(names)
        self._call(callee, list(args[:count]), dict(zip(names, args[count:], strict=True)))
