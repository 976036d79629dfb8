"""Keep Python's garbage collector out of the passes over a graph.

They make many objects and few cycles, and its scans of them took a third of their time.
"""

import gc
import os
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")

_paused = False


def uncollected(work: Callable[[], R]) -> R:
    """Do `work` with the collector off."""
    global _paused
    if not gc.isenabled():
        return work()
    # Not `finally`, which Ctrl-C could interrupt.
    try:
        _paused = True
        gc.disable()
        result = work()
        _resume()
    except BaseException:
        _resume()
        raise
    return result


def _resume() -> None:
    global _paused
    gc.enable()
    _paused = False


def _resume_in_child() -> None:
    if _paused:
        _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
