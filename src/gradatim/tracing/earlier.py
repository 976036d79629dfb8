"""What Python's variables, attributes and entries held before a trace."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Mapping
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from gradatim.tracing.reach import MOST_ENTRIES

#: What a variable, an attribute or an entry holds while it doesn't exist.
MISSING = object()
#: What it held, if that wasn't noted: the trace made its holder, or that lay too far off.
UNKNOWN = object()
CONTAINERS = (list, tuple, dict, deque, set)


def entries_of(container: Any) -> dict[Any, Any]:
    """Return the entries of one of `CONTAINERS`, by key or by place."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    return dict(enumerate(container))


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _attributes_of(holder: Any) -> dict[str, Any]:
    """Read through Python's own descriptors, as a proxy's `__dict__` would run its code."""
    found: dict[str, Any] = {}
    for members in map(vars, type(holder).__mro__):
        if isinstance(members.get("__dict__"), GetSetDescriptorType | MemberDescriptorType):
            found.update(members["__dict__"].__get__(holder))
        for key, member in members.items() if "__slots__" in members else ():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[key] = member.__get__(holder)
    return found


class Earlier:
    """Shallow copies of `objects`. Bytecode says what may be assigned, and these say what was."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        # While they live, no other object has their ids.
        self._objects = list(objects)
        self._attributes: dict[int, Mapping[str, Any]] = {}
        self._entries: dict[int, Mapping[Any, Any]] = {}
        for value in self._objects:
            kind = type(value)
            if kind is CellType:
                self._entries[id(value)] = {None: contents_of(value)}
            elif kind is FunctionType and id(value.__globals__) not in self._entries:
                self._entries[id(value.__globals__)] = dict(value.__globals__)
            elif issubclass(kind, CONTAINERS) and len(value) <= MOST_ENTRIES:
                self._entries[id(value)] = entries_of(value)
            self._attributes[id(value)] = _attributes_of(value)

    def attribute(self, holder: object, name: str) -> Any:
        known = self._attributes.get(id(holder))
        return UNKNOWN if known is None else known.get(name, MISSING)

    def entry(self, container: object, key: Any) -> Any:
        """Return an entry of a container or of a function's globals. A cell's key is `None`."""
        known = self._entries.get(id(container))
        return UNKNOWN if known is None else known.get(key, MISSING)

    def had_entries(self, container: Any) -> bool:
        """Whether `container` is known to have held just what it holds."""
        known, entries = self._entries.get(id(container)), entries_of(container)
        if known is None or len(known) != len(entries):
            return False
        return all(known.get(key, MISSING) is item for key, item in entries.items())
