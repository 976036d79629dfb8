"""Keep the library's long computations from a trace's watch on the user's code."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")


class Hook:
    """An object with a method that is Python's trace function, and needs only the user's frames."""

    #: The trace function of a debugger or of coverage, which needs them all.
    previous: Any = None


def unobserved(work: Callable[..., R], *args: Any) -> R:
    """Call `work`, which runs none of the user's code, several times faster than a hook allows."""
    function = sys.gettrace()
    hook = getattr(function, "__self__", None)
    if not isinstance(hook, Hook) or hook.previous:
        return work(*args)
    try:
        sys.settrace(None)
        return work(*args)
    finally:
        sys.settrace(function)
