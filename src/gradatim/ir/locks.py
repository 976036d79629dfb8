"""Sharing among threads, in ways that a forked child survives."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

R = TypeVar("R")


class Lock:
    """Take it by `with lock.held:`. In a child it is free, as its holder there would never run."""

    def __init__(self) -> None:
        self.held = threading.RLock()
        _locks.add(self)


_locks: WeakSet[Lock] = WeakSet()


def _free_all() -> None:
    for lock in _locks:
        lock.held = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)


class cached_property(Generic[R]):
    """Like the standard one, which in Python 3.11 holds a lock for the whole class as it works."""

    def __init__(self, compute: Callable[[Any], R]) -> None:
        self.func = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> R:
        if instance is None:
            return self  # type: ignore[return-value]
        value: R = vars(instance).setdefault(self.func.__name__, self.func(instance))
        return value
