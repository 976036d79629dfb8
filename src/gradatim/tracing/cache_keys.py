"""The key under which a compiled function keeps the traces for one kind of call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gradatim.core import dtypes
from gradatim.core.context import grad_enabled
from gradatim.core.tensor import Tensor, outlived
from gradatim.guards.kinds import is_value
from gradatim.tracing.arguments import ARRAYS, FLOATS
from gradatim.tracing.trees import Structure, flatten


def state_of(tensor: Tensor) -> Hashable:
    """Return all that a trace assumes about a tensor."""
    step = tensor._step
    if step is None:
        if tensor._home is not None:
            raise outlived(tensor)
        return tensor._type
    return tensor._type, step.rule is None, *(step.notes.hooks if step.notes else ())


def grad_state_of(tensor: Tensor) -> Hashable:
    """Return the same, less its type."""
    state = state_of(tensor)
    return state[1:] if type(state) is tuple else None


class Static(tuple[Any]):
    """Holds an argument named in `static_argnums`: one leaf, whatever is inside."""


def _constant_key(value: Any) -> Any:
    if type(value) is Static:
        leaves, structure = flatten(value[0])
        hash(tuple(leaf for leaf in leaves if type(leaf) is not slice))
        return structure, *map(_constant_key, leaves)
    # A slice can't be hashed before Python 3.12.
    if isinstance(value, FLOATS) or (type(value) is slice and is_value(value)):
        return type(value), repr(value)
    # Any other object is known by what the function reads of it, and isn't kept alive.
    return type(value), value if is_value(value) else None


def key_of(leaves: Sequence[Any], structure: Hashable) -> tuple[Hashable, ...]:
    key: list[Any] = [structure, grad_enabled.get(), dtypes.get_default_dtype()]
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            key.append(state_of(leaf))
        elif isinstance(leaf, np.ndarray):
            key.append((leaf.dtype, leaf.shape))
        else:
            key.append(type(leaf) if isinstance(leaf, (*ARRAYS, *FLOATS)) else _constant_key(leaf))
    return tuple(key)


def without_sizes(key: tuple[Any, ...], leaves: Sequence[Any]) -> tuple[Hashable, ...]:
    """Return what is left of a key when all its sizes may vary."""
    parts = list(key)
    for at, leaf in enumerate(leaves, len(key) - len(leaves)):
        if isinstance(leaf, np.ndarray):
            parts[at] = leaf.dtype, leaf.ndim
        elif isinstance(leaf, Tensor):
            parts[at] = Tensor, leaf.dtype, leaf.ndim, grad_state_of(leaf)
        elif type(leaf) is int:
            parts[at] = int
    return tuple(parts)


def difference(last: Any, key: tuple[Hashable, ...], structure: Structure) -> str:
    """Say how a call differs from the one with the key `last`, which may be `None`."""
    if last is None or last[0] != key[0] or len(last) != len(key):
        return "the structure of its arguments"
    for path, old, new in zip(structure.paths(), last[3:], key[3:], strict=True):
        if old != new:
            where = "".join(f"[{part!r}]" for part in path[2:])
            constant = type(new) is tuple and isinstance(new[0], type | Structure)
            return f"the {'value' if constant else 'shape or dtype'} of argument {path[1]}{where}"
    return "grad mode or the default dtype"
