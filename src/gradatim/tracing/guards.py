"""The Python state that a trace rests on, and whether it still holds."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

from gradatim.ir import Array
from gradatim.tracing.names import names_in
from gradatim.tracing.search import VALUES, Found, Search
from gradatim.tracing.usage import Usage

_joined = itertools.chain.from_iterable


class Guards:
    """Watches what `search` has found.

    `direct_uses` counts, by the id of an array's owner, the places that gave it to an operator.
    Those read it on every call. If the code uses it anywhere else, NumPy may have computed with
    it, so its contents are watched.
    """

    def __init__(self, search: Search, direct_uses: Mapping[int, int]) -> None:
        self._watched = [(label, getter, getter()) for label, getter, _ in search.watched]
        # Containers that are watched whole are quicker to read out, end to end, than to look into.
        self._wholes = [container for container, _ in search.wholes.values()]
        self._lengths = list(map(len, self._wholes))
        self._views = [view for _, views in search.wholes.values() for view in views]
        self._entries = list(_joined(self._views))
        self._getters = [get for _, get, inside in search.watched if inside not in search.wholes]
        self._values = list(map(operator.call, self._getters))
        self._contents = [
            (label, array, array.tobytes())
            for label, array in _computed_with(search.usage, search.arrays, direct_uses)
        ]

    def changed(self) -> str | None:
        """Return the name of something that has changed since the trace, if anything has."""
        try:
            identical = all(map(operator.is_, map(operator.call, self._getters), self._values))
            if identical and self._wholes:
                identical = list(map(len, self._wholes)) == self._lengths and all(
                    map(operator.is_, _joined(self._views), self._entries)
                )
            if not identical:
                for label, get, old in self._watched:
                    if not _same(get(), old):
                        return label
        except (LookupError, ValueError):
            return "a variable or an entry that is gone"
        for label, array, contents in self._contents:
            if array.tobytes() != contents:
                return f"the contents of {label}"
        return None


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, VALUES) and repr(a) == repr(b)


def _computed_with(
    usage: Usage, arrays: Mapping[int, list[Found]], direct_uses: Mapping[int, int]
) -> list[tuple[str, Array]]:
    """Return those of `arrays` that may have been used other than as an operator's operand."""
    loads = [names_in(code).loads for code in usage.called]
    computed = usage.computed.keys()
    has_temporaries = not arrays.keys() >= direct_uses.keys() | computed
    suspects: list[Found] = []
    shared_lists: set[int] = set()
    for owner, finds in arrays.items():
        names = {found.name for found in finds}
        aliases = usage.aliases.get(owner, ())
        uses = sum(c[name] for c in loads for name in names if name)
        uses += max((_entry_uses(usage, found) for found in finds if not found.name), default=0)
        # Handing it on to a local variable is a use that computes nothing.
        uses += sum(names_in(c).loads[name] * (name not in names) - 1 for c, name in aliases)
        if (
            uses > direct_uses.get(owner, -math.inf)
            or owner in computed
            or (None in names and has_temporaries)
        ):
            suspects += finds
            if aliases and owner in direct_uses:
                shared_lists.update(id(f.within[0].value) for f in finds if f.within)
    # A loop's variable shows only the last entry that it held.
    for found in _joined(arrays.values()):
        if found.within and not found.name and id(found.within[0].value) in shared_lists:
            suspects.append(found)
    return list({id(found.value): found[:2] for found in suspects}.values())


def _entry_uses(usage: Usage, found: Found) -> int:
    """Return how many places may load a value that has no name of its own."""
    if found.within is None:
        return 1
    container, key = found.within
    aliases = usage.aliases.get(id(container.value), ())
    keys = (key, key - len(container.value), None) if isinstance(key, int) else (None,)
    fixed, by_variable = 0, 0
    for code in usage.called:
        for (name, index), count in names_in(code).entry_loads.items():
            if name == container.name or (code, name) in aliases:
                fixed += count * (index in keys)
                by_variable = max(by_variable, count * isinstance(index, str))
    return max(1, fixed + by_variable)
