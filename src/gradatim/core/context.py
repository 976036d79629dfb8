"""What is in force for this thread or task: grad mode, and the trace being recorded."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any, ParamSpec, TypeVar, overload

from gradatim.core.recorder import Recorder

P = ParamSpec("P")
R = TypeVar("R")

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
#: The name of the function transform whose function is running, if there is one.
differentiating: ContextVar[str | None] = ContextVar("differentiating", default=None)
#: Whether a function is running under `vmap`, once for all the examples.
in_vmap: ContextVar[bool] = ContextVar("in_vmap", default=False)
#: The name of the `custom_vjp` whose `fwd` is running, after the function itself has run.
repeating: ContextVar[str | None] = ContextVar("repeating", default=None)
#: Is told of each tensor before a write to it.
on_write: ContextVar[Callable[[Any], None] | None] = ContextVar("on_write", default=None)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _PACKAGE + "examples" + os.sep


def with_value(variable: ContextVar[Any], value: object, work: Callable[..., R], *args: Any) -> R:
    """Call `work` with `variable` set. Even Ctrl-C can't stop it from being put back."""
    before = variable.get()
    try:
        variable.set(value)
        result = work(*args)
        variable.set(before)
    except BaseException:
        variable.set(before)
        raise
    return result


class Setting:
    """Sets a context variable for a `with` block, or for each call of a decorated function."""

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self._variable = variable
        self._value = value
        self._tokens: list[Token[Any]] = []

    def __enter__(self) -> None:
        self._tokens.append(self._variable.set(self._value))

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._tokens.pop())

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if not callable(function):
            raise TypeError(f"Expected a function to decorate, got {function!r}.")

        @functools.wraps(function)
        def with_setting(*args: P.args, **kwargs: P.kwargs) -> R:
            return with_value(self._variable, self._value, lambda: function(*args, **kwargs))

        @functools.wraps(function)
        def generator_with_setting(*args: P.args, **kwargs: P.kwargs) -> Any:
            generator: Any = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    value = self(resume)(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield value)
                except BaseException as error:
                    resume, sent = generator.throw, error

        return generator_with_setting if inspect.isgeneratorfunction(function) else with_setting


@overload
def no_grad() -> Setting: ...
@overload
def no_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def no_grad(function: Any = None, /) -> Any:
    """Return a context or decorator in which results keep no history."""
    setting = Setting(grad_enabled, False)
    return setting if function is None else setting(function)


@overload
def enable_grad() -> Setting: ...
@overload
def enable_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def enable_grad(function: Any = None, /) -> Any:
    """Return a context or decorator in which results keep their history, even inside `no_grad`."""
    setting = Setting(grad_enabled, True)
    return setting if function is None else setting(function)


def eagerly() -> Setting:
    """Return a context in which operators run at once, even inside a trace.

    It is for making state. A compiled function that uses it runs its Python on every call.
    """
    if current := recorder.get():
        current.leave()
    return Setting(recorder, None)


def is_library_file(path: str) -> bool:
    return path.startswith(_PACKAGE) and not path.startswith(_EXAMPLES)


def user_frame() -> FrameType:
    """Return the innermost frame outside the library."""
    frame = sys._getframe()
    while frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_line() -> str:
    """Return the file and line of the user's code that is running."""
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn_user(message: str) -> None:
    """Give a warning at the line of the user's code that is running."""
    frame = user_frame()
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)
