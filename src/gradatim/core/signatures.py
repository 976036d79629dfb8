"""What each operator has recorded, under one bound for the whole process."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, TypeAlias, TypeVar

from gradatim.core.dispatch import Specialization

V = TypeVar("V")
_Queue: TypeAlias = "deque[tuple[weakref.ref[Signatures[Any]], Hashable, Specialization | None]]"

MOST_SIGNATURES = 4096
# Where sizes vary, most never come again. A short queue keeps those from pushing out the rest.
_MOST_ON_PROBATION = 128
_oldest_first: _Queue = deque()
_on_probation: _Queue = deque()


class Signatures(dict[Hashable, V]):
    """One operator's records. Add to it only with `keep`."""

    def keep(self, key: Hashable, value: V, function: Specialization | None = None) -> V:
        """Add `value`, which holds `function`, and return it. The oldest record of all may go."""
        self[key] = value
        brief = function is not None and function.at_new_sizes
        queue = _on_probation if brief else _oldest_first
        queue.append((weakref.ref(self), key, function))
        while len(queue) > (_MOST_ON_PROBATION if brief else MOST_SIGNATURES):
            reference, oldest, dropped = queue.popleft()
            if owner := reference():
                owner.pop(oldest, None)
            if dropped:
                dropped.forget_derivatives()
        return value
