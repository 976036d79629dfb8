"""Read and write the places in which Python keeps a value, without running the user's code.

A place is a holder and a key: a dictionary, a list or a class and what indexes it, any object and
the native descriptor of a slot or a cell, or a container and `CONTENTS`.
"""

import contextlib
import itertools
import operator
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from gradatim.guards.kinds import is_value, native_base, same

#: What a place holds while it doesn't exist.
MISSING = object()
#: The key for all the entries of a container, as a tuple. A dictionary's keys come between them.
CONTENTS = object()
#: The key for what is put at the end of a list that nothing reads.
APPENDED = object()
CELL = vars(CellType)["cell_contents"]
DESCRIPTORS = (MemberDescriptorType, GetSetDescriptorType)


def get(holder: Any, key: Any) -> Any:
    base: Any = native_base(type(holder))
    if key is CONTENTS:
        if issubclass(base, dict):
            return tuple(itertools.chain.from_iterable(base.items(holder)))
        return tuple(base.__iter__(holder))
    if issubclass(base, dict) and type(key) not in DESCRIPTORS:
        return dict.get(holder, key, MISSING)
    with contextlib.suppress(AttributeError, LookupError, ValueError):
        if type(key) in DESCRIPTORS:
            return key.__get__(holder)
        return vars(holder)[key] if base is type else base.__getitem__(holder, key)
    return MISSING


def differs(key: Any, before: Any, after: Any) -> bool:
    """Whether a place that held `before` has changed."""
    if key is CONTENTS:
        return len(before) != len(after) or not all(map(operator.is_, before, after))
    return before is not after and not (is_value(before) and same(after, before))


def put(holder: Any, key: Any, value: Any) -> None:
    base: Any = native_base(type(holder))
    if key is APPENDED:
        list.extend(holder, value)
    elif key is CONTENTS and issubclass(base, dict):
        # Another thread may be reading it, so it is emptied only if keys must go or move.
        if tuple(base.__iter__(holder)) != value[: 2 * base.__len__(holder) : 2]:
            base.clear(holder)
        for entry in zip(value[::2], value[1::2], strict=True):
            base.__setitem__(holder, *entry)
    elif key is CONTENTS:
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, value)
    elif value is MISSING and get(holder, key) is MISSING:
        pass
    elif type(key) in DESCRIPTORS:
        key.__delete__(holder) if value is MISSING else key.__set__(holder, value)
    elif base is type:
        type.__delattr__(holder, key) if value is MISSING else type.__setattr__(holder, key, value)
    else:
        base.__delitem__(holder, key) if value is MISSING else base.__setitem__(holder, key, value)
