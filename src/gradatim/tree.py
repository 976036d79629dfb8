"""Nested lists, tuples, dictionaries and dataclasses of tensors."""

import itertools
from collections.abc import Callable
from typing import Any

from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ops.creation import zeros
from gradatim.ops.joining import concat
from gradatim.tracing.trees import flatten

__all__ = ["leaves", "map", "ravel"]


def leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree`, in order. `None` is not one."""
    return flatten(tree)[0]


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Return `tree` with `f` applied to each leaf, and to what the `rest` hold in its place."""
    first, structure = flatten(tree)
    try:
        others = [structure.flatten_up_to(other) for other in rest]
    except ValueError as error:
        raise ValueError(f"tree.map: the trees must have one structure. {error}") from None
    return structure.unflatten([f(*group) for group in zip(first, *others, strict=True)])


def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """Return all the entries of `tree` as one vector, and the function that turns one back."""
    given, structure = flatten(tree)
    tensors = [as_tensor(leaf) for leaf in given]
    types = [tensor._type for tensor in tensors]
    ends = list(itertools.accumulate(type.size for type in types))
    flat = concat([tensor.reshape(tensor.size) for tensor in tensors]) if tensors else zeros(0)
    shape = flat.shape

    def unravel(vector: Any) -> Any:
        vector = as_tensor(vector)
        if vector.shape != shape:
            raise ValueError(f"unravel: expected the shape {shape}, got {vector.shape}.")
        return structure.unflatten(
            vector[end - type.size : end].reshape(type.shape).astype(type.dtype)
            for end, type in zip(ends, types, strict=True)
        )

    return flat, unravel
