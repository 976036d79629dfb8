"""Tell an observer of each frame that starts, and of each instruction in those that it follows.

A debugger, a profiler and coverage go on working meanwhile.
"""

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from gradatim.core.observing import Hook
from gradatim.guards.kinds import LIBRARY, role_of
from gradatim.ir.locks import Lock

R = TypeVar("R")


class Observer(Protocol):
    #: Set if some events may have been missed.
    lost: bool

    def start(self, frame: FrameType) -> bool: ...

    def step(self, frame: FrameType, offset: int) -> None: ...


if sys.version_info >= (3, 12):
    _monitoring = sys.monitoring
    _observers: dict[int, Observer] = {}
    _instrumented: dict[int, CodeType] = {}
    _switching = Lock()

    def _started(code: CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        if role_of(frame.f_globals.get("__name__")) is LIBRARY:
            return _monitoring.DISABLE
        observer = _observers.get(threading.get_ident())
        if observer and observer.start(frame) and id(code) not in _instrumented:
            _monitoring.set_local_events(_TOOL, code, _monitoring.events.INSTRUCTION)
            _instrumented[id(code)] = code
        return None

    def _stepped(code: CodeType, offset: int) -> None:
        if observer := _observers.get(threading.get_ident()):
            observer.step(sys._getframe(1), offset)

    def _claim_a_tool() -> int:
        """Take a free one, or else that of an earlier import of this module, as after a reload."""
        for owner in (None, "gradatim"):
            # Python reserves all but 3 and 4 for debuggers, coverage, profilers and optimisers.
            for tool in (4, 3, 5, 2, 1, 0):
                if _monitoring.get_tool(tool) == owner:
                    _monitoring.free_tool_id(tool)
                    _monitoring.use_tool_id(tool, "gradatim")
                    return tool
        raise RuntimeError("gd.jit needs one of sys.monitoring's six tools. Turn another one off.")

    _TOOL = _claim_a_tool()
    _monitoring.register_callback(_TOOL, _monitoring.events.PY_START, _started)
    _monitoring.register_callback(_TOOL, _monitoring.events.INSTRUCTION, _stepped)

    def observe(observer: Observer, work: Callable[[], R]) -> R:
        """Do `work`, with the events of this thread going to `observer`."""
        try:
            with _switching.held:
                _observers[threading.get_ident()] = observer
                _monitoring.set_events(_TOOL, _monitoring.events.PY_START)
            return work()
        finally:
            with _switching.held:
                _observers.pop(threading.get_ident(), None)
                if not _observers:
                    _monitoring.set_events(_TOOL, 0)
                    while _instrumented:
                        _monitoring.set_local_events(_TOOL, _instrumented.popitem()[1], 0)

else:

    class _Tracer(Hook):
        """Python has one trace function, so this passes each event on to the one before it."""

        def __init__(self, observer: Observer) -> None:
            self._observer = observer
            self.previous: Any = sys.gettrace()

        def on_call(self, frame: FrameType, event: str, arg: object) -> Any:
            theirs, module = None, frame.f_globals.get("__name__")
            if not self.previous and role_of(module) is LIBRARY:
                return None
            if self.previous:
                theirs = self.previous(frame, event, arg)
                # Coverage installs itself again, and a debugger may have finished.
                self.previous = sys.gettrace() and self.previous
                sys.settrace(self.on_call)
            if module == "bdb":
                # A debugger takes over, and would complain of events that it doesn't know.
                caller = frame.f_back
                while caller:
                    caller.f_trace_opcodes, caller = False, caller.f_back
            if not self._observer.start(frame):
                return theirs
            step = self._observer.step

            def on_event(frame: FrameType, event: str, arg: object) -> None:
                nonlocal theirs
                if event == "opcode":
                    step(frame, frame.f_lasti)
                elif theirs:
                    theirs = theirs(frame, event, arg) or theirs

            frame.f_trace_opcodes = True
            return on_event

    def observe(observer: Observer, work: Callable[[], R]) -> R:
        """Do `work`, with the events of this thread going to `observer`."""
        tracer = _Tracer(observer)
        try:
            sys.settrace(tracer.on_call)
            return work()
        finally:
            present = sys.gettrace()
            ours = getattr(present, "__self__", None) is tracer
            observer.lost |= not ours
            sys.settrace(tracer.previous if ours else present)
