"""Check a call of a primitive that comes from outside: from the user, or from a file.

The type rules trust the library to give the right number of arguments and kind of parameters.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.ir.sizes import Size

#: How deeply each parameter nests its integers, and whether they are sizes.
_INTEGERS = {
    "axis": (0, False),
    "axes": (1, False),
    "left": (1, False),
    "right": (1, False),
    "size": (0, True),
    "shape": (1, True),
    "window": (2, True),
}


def checked_params(primitive: p.Primitive, count: int, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` as `primitive` takes them, for a call with `count` arguments."""
    declared = inspect.signature(primitive.result_type).parameters.values()
    keywords = [item.name for item in declared if item.kind is item.KEYWORD_ONLY]
    arity = sum(item.kind is item.POSITIONAL_OR_KEYWORD for item in declared)
    if not arity and isinstance(primitive, p.Elementwise):
        arity = getattr(primitive.function, "nin", len(primitive.partials) or 1)
    elif primitive is p.concat:
        arity = max(count, 1)
    if count != arity or set(params) != set(keywords):
        raise TypeError(
            f"{primitive.name} takes {arity} operands and the keywords {keywords}, got {count} "
            f"and {list(params)}."
        )
    checked: dict[str, Any] = {}
    for key in keywords:
        value = params[key]
        what = f"{primitive.name}: {key}"
        checked[key] = (
            dtypes.as_dtype(value) if key == "dtype" else _integers(what, value, *_INTEGERS[key])
        )
    if any(type(size) is int and size < 0 for size in checked.get("shape", ())):
        raise ValueError(f"{primitive.name}: the shape {checked['shape']} has a negative size.")
    return checked


def _integers(what: str, value: Any, depth: int, sizes: bool) -> Any:
    if depth and isinstance(value, list | tuple):
        return tuple(_integers(what, item, depth - 1, sizes) for item in value)
    if not depth and isinstance(value, int | np.integer):
        return int(value)
    if not depth and sizes and isinstance(value, Size):
        return value
    raise TypeError(
        f"{what} needs {'a sequence' if depth else 'an integer'} where it has {value!r}."
    )
