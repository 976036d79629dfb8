"""`gd.operator`: a user's operator, whose record is used again only while its guard holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from gradatim.autodiff.custom import rules_in
from gradatim.core.context import warn_user
from gradatim.core.operator import Entry, operator as declare
from gradatim.core.signatures import Signatures
from gradatim.guards.guard import Guard
from gradatim.guards.kinds import is_value
from gradatim.guards.watcher import Watcher, current_watcher
from gradatim.ir import toposort
from gradatim.ir.fingerprints import graph_key

P = ParamSpec("P")
R = TypeVar("R")

_MOST_VERSIONS = 16


class _Records:
    def __init__(self) -> None:
        self._versions = Signatures[list[tuple[Guard, Entry]]]()
        #: Equal records are one, so that they share their derivatives and their machine code.
        self._distinct = Signatures[Entry]()
        self._warned = False

    def find(self, body: Any, signature: Sequence[Any], record: Callable[[], Entry]) -> Entry:
        if current_watcher.get():
            # The function that is being traced must see what the body reads.
            return self._shared(_with_rules(record))
        # An object is known by what the body reads of it, and isn't kept alive.
        objects = [part[1] for part in signature if _is_object(part)]
        key = tuple(part[0] if _is_object(part) else part for part in signature)
        versions = self._versions.get(key)
        for guard, entry in versions or ():
            if type(guard(body, objects)) is list:
                return entry
        watcher = Watcher()
        watcher.reads.locate_call(body, objects, range(len(objects)))
        entry = self._shared(watcher.run(lambda: _with_rules(record)))
        if watcher.unguardable and not self._warned:
            self._warned = True
            line, reason = watcher.unguardable
            warn_user(
                f"{line}: the operator {entry.function.name} {reason}, so its body is recorded "
                "again on every call, which is slow. Do that outside, and pass the result as an "
                "argument."
            )
        if watcher.is_sure() and not watcher.reads.writes():
            versions = self._versions.keep(key, []) if versions is None else versions
            versions[:] = [(watcher.reads.guard(()), entry), *versions][:_MOST_VERSIONS]
        return entry

    def _shared(self, entry: Entry) -> Entry:
        key = entry.pack, graph_key(entry.function.graph)
        return self._distinct.get(key) or self._distinct.keep(key, entry)


def _is_object(part: Any) -> bool:
    """Whether this part of a signature is a class and one of its objects that is no plain value."""
    is_pair = type(part) is tuple and len(part) == 2 and type(part[1]) is part[0]
    return is_pair and not is_value(part[1])


def _with_rules(record: Callable[[], Entry]) -> Entry:
    """Record a body, and now too its custom rules, whose reads must be seen as well."""
    entry = record()
    for rule in rules_in(toposort(entry.function.graph.outputs)):
        # A faulty rule raises again when a derivative is asked for.
        with contextlib.suppress(Exception):
            rule.family()
    return entry


def operator(body: Callable[P, R]) -> Callable[P, R]:
    """Declare an operator by a function that computes it from other operators.

    Tensors and arrays among the arguments, alone or in lists and tuples, are its operands. The
    other arguments must be hashable. The body is recorded for each set of them, of shapes and
    dtypes, and of the values that it reads. Every derivative is generated.

    >>> @gd.operator
    ... def cube(x):
    ...     return x * x * x
    >>> gd.func.grad(cube)(2.0).item()
    12.0
    """
    return declare(body, _Records())
