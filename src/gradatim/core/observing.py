"""Keep the library's long computations from a trace's watch on the user's code."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")


class Observer:
    """An object with a method that is Python's profile hook, and needs only the user's frames."""


def unobserved(work: Callable[..., R], *args: Any) -> R:
    """Call `work`, which runs none of the user's code, several times faster than a hook allows.

    From Python 3.12, switching the hook costs more than watching one operation does.
    """
    hook = sys.getprofile()
    if not isinstance(getattr(hook, "__self__", None), Observer):
        return work(*args)
    try:
        sys.setprofile(None)
        return work(*args)
    finally:
        sys.setprofile(hook)
