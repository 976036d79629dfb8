"""What each operator has recorded, under one bound for the whole process."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any, TypeVar

V = TypeVar("V")

MOST_SIGNATURES = 4096
#: The owner of each record.
_oldest_first: deque[weakref.ref[Signatures[Any]]] = deque()


class Signatures(OrderedDict[Hashable, V]):
    """One operator's records. Add to it only with `keep`."""

    def keep(self, key: Hashable, value: V) -> V:
        """Add `value` and return it. The oldest record of any operator may go."""
        _oldest_first.append(weakref.ref(self))
        self[key] = value
        while len(_oldest_first) > MOST_SIGNATURES:
            if owner := _oldest_first.popleft()():
                # Another thread may have taken the last one.
                with contextlib.suppress(KeyError):
                    owner.popitem(last=False)
        return value
