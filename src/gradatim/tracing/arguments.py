"""What a compiled function writes to its arguments. It is given copies of their containers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from types import MemberDescriptorType
from typing import Any

import numpy as np

from gradatim.core.conversion import origin
from gradatim.core.tensor import Tensor
from gradatim.guards.kinds import CONTAINERS
from gradatim.guards.places import CONTENTS, differs, get
from gradatim.guards.reads import Write
from gradatim.ir import Array, Node
from gradatim.tracing.refusals import Aliased
from gradatim.tracing.trees import flatten

#: NumPy's arrays and floats, and Python's floats, become inputs.
ARRAYS = (np.ndarray, np.inexact)
FLOATS = (float, complex)


def parts_of(tree: Any) -> list[Any]:
    """Return each container in `tree`, the dictionary of each dataclass, and each leaf."""
    parts: list[Any] = []

    def note(part: Any) -> bool:
        parts.append(part)
        return False

    leaves = set(map(id, flatten(tree, note)[0]))
    records = [x for x in parts if id(x) not in leaves and not isinstance(x, CONTAINERS)]
    return parts + [vars(record) for record in records if hasattr(record, "__dict__")]


class Copies:
    """The arguments `tree`, with stand-ins among its `leaves`, as they are before the call."""

    def __init__(self, tree: Any, leaves: Sequence[Any], originals: Sequence[Any]) -> None:
        self.tree = tree
        #: They line up with `parts_of` the real arguments.
        self.parts = parts_of(tree)
        leaf_ids = set(map(id, leaves))
        # The first three parts are the call's own: a pair, of its arguments and its keywords.
        own = {id(tree), *map(id, tree)}
        self._places = [
            (holder, key, get(holder, key))
            for holder in self.parts
            if id(holder) not in leaf_ids and id(holder) not in own
            for key in _keys_of(holder)
        ]
        self._arrays = [
            (position, tensor, tensor._value)
            for position, (tensor, array) in enumerate(zip(leaves, originals, strict=True))
            if isinstance(array, np.ndarray) and tensor is not array
        ]
        self.has_containers = bool(self._places)

    def writes(self) -> list[Write]:
        """Return what the function has done to the containers."""
        return [
            Write(holder, key, before, after, "an argument", "")
            for holder, key, before in self._places
            if differs(key, before, after := get(holder, key))
        ]

    def written_arrays(self) -> dict[int, Tensor]:
        """Return the stand-in of each array that it has written to, by its position."""
        return {at: x for at, x, value in self._arrays if not _is_unwritten(x._value, value)}


def _keys_of(holder: Any) -> Iterable[Any]:
    if isinstance(holder, CONTAINERS):
        return () if isinstance(holder, tuple) else (CONTENTS,)
    members = [member for kind in type(holder).__mro__ for member in vars(kind).values()]
    return [member for member in members if type(member) is MemberDescriptorType]


def _is_unwritten(value: Any, first: Any) -> bool:
    # Asking for a gradient gives a traced tensor a new node, but is no write.
    return origin(value) is origin(first) if isinstance(value, Node) else value is first


def check_containers(name: str, written: Iterable[Any], reached: Iterable[Any]) -> None:
    """Raise if a container that is `written` is `reached` in two ways."""
    counts = Counter(map(id, reached))
    if any(counts[id(container)] > 1 for container in written):
        raise Aliased(
            f"{name} writes to a container that it is given as an argument, and that it also "
            "reaches in another way. Use it in one way only."
        )


def check_arrays(name: str, written: Iterable[int], arrays: Sequence[Any]) -> None:
    """Raise unless the `arrays` at the positions `written` can take their new values afterwards."""
    for position in written:
        array: Array = arrays[position]
        others = [x for at, x in enumerate(arrays) if at != position and isinstance(x, np.ndarray)]
        if not array.flags.writeable or any(np.shares_memory(array, x) for x in others):
            raise Aliased(
                f"{name} writes to an array that is read-only, or that shares memory with another "
                "that it uses. Pass a copy, or a tensor."
            )
