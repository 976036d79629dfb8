"""Ctrl-C may come between any two lines, even in a `finally`. These leave nothing half done."""

import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from gradatim.core.context import grad_enabled, recorder
from gradatim.core.observing import Hook

R = TypeVar("R")


def completely(write: Callable[..., None], *args: Any) -> None:
    """Call `write`, which may be repeated. If it is interrupted, finish it first."""
    try:
        write(*args)
    except (KeyboardInterrupt, SystemExit):
        write(*args)
        raise


def undisturbed(work: Callable[[], R]) -> R:
    """Do `work`, which can't be repeated, and only then let Ctrl-C take effect."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work()
    arrived: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *how: arrived.append(how))
        result = work()
        signal.signal(signal.SIGINT, handler)
    except BaseException:
        signal.signal(signal.SIGINT, handler)
        raise
    if arrived:
        handler(*arrived[0])
    return result


def keeping_modes(work: Callable[..., R], *args: Any) -> R:
    """Call `work`. However it fails, grad mode, the recorder and Python's hook are as before."""
    grad_mode, trace, tracer = grad_enabled.get(), recorder.get(), sys.gettrace()
    try:
        return work(*args)
    except BaseException:
        grad_enabled.set(grad_mode)
        recorder.set(trace)
        if tracer is None and isinstance(getattr(sys.gettrace(), "__self__", None), Hook):
            sys.settrace(None)
        raise
