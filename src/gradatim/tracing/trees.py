"""Nested lists, tuples, dictionaries and dataclasses."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import optree

from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.core.views import Stale

Structure: TypeAlias = optree.PyTreeSpec

PLAIN_LEAVES = {Tensor, Stale, np.ndarray, float, int, bool, str}
NAMESPACE = "gradatim"
# A function may depend on the order of a dictionary, so that is part of the structure. optree has
# one switch for each namespace, shared by all threads, so ours is turned on once and left on.
_keeping_order = optree.dict_insertion_ordered(True, namespace=NAMESPACE)
_keeping_order.__enter__()


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree`, and its structure."""
    if is_leaf:
        stops = functools.partial(_stops_or_registers, is_leaf)
        return optree.tree_flatten(tree, stops, namespace=NAMESPACE)
    leaves, structure = optree.tree_flatten(tree, namespace=NAMESPACE)
    while not PLAIN_LEAVES.issuperset(map(type, leaves)):
        new = [kind for kind in set(map(type, leaves)) if _is_record(kind)]
        if not new:
            break
        for kind in new:
            _register(kind)
        leaves, structure = optree.tree_flatten(tree, namespace=NAMESPACE)
    return leaves, structure


def _stops_or_registers(is_leaf: Callable[[Any], bool], part: Any) -> bool:
    """Register dataclasses on the way down, since what lies in a leaf may be huge or cyclic."""
    if is_leaf(part):
        return True
    if _is_record(type(part)) and optree.tree_is_leaf(part, namespace=NAMESPACE):
        _register(type(part))
    return False


def flatten_shallow(args: Sequence[Any]) -> tuple[Sequence[Any], Hashable] | None:
    """Return the leaves and a key for the structure, if `args` nest no more than lists of leaves.

    Most calls are such, and this takes a tenth of the time of building and hashing a structure.
    """
    if PLAIN_LEAVES.issuperset(map(type, args)):
        return args, None
    leaves: list[Any] = []
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in PLAIN_LEAVES:
            leaves.append(arg)
        elif (kind is list or kind is tuple) and PLAIN_LEAVES.issuperset(map(type, arg)):
            leaves += arg
        else:
            return None
        key += kind if kind not in PLAIN_LEAVES else None, len(leaves)
    return leaves, tuple(key)


def _is_record(kind: type) -> bool:
    return hasattr(kind, "__dataclass_fields__") and not issubclass(kind, Stateful)


def _register(kind: type[Any]) -> None:
    fields = [field.name for field in dataclasses.fields(kind)]

    def parts(record: Any) -> tuple[list[Any], tuple[str, ...]]:
        # `__post_init__` may have added attributes, or left a field unset.
        present = [name for name in fields if hasattr(record, name)]
        names = tuple(dict.fromkeys([*present, *getattr(record, "__dict__", ())]))
        return [getattr(record, name) for name in names], names

    def assemble(names: Any, values: Iterable[Any]) -> Any:
        # Not through __init__, which may check or convert values that are now traced.
        record = object.__new__(kind)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(record, name, value)
        return record

    # Another thread may have registered it meanwhile.
    with contextlib.suppress(ValueError):
        optree.register_pytree_node(kind, parts, assemble, namespace=NAMESPACE)
