"""Check a call of a primitive that comes from outside: from the user, or from a file.

The type rules trust the library to give the right number of arguments and kind of parameters.
Their annotations say what those are.
"""

import functools
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.ir.bodies import Body
from gradatim.ir.limits import check_shape
from gradatim.ir.sizes import Size

#: The integer parameters that are never sizes, and so are never symbolic.
_NOT_SIZES = frozenset(
    {"along", "axis", "axes", "consts", "depth", "left", "right", "order", "wrt"}
)
_KINDS: dict[Any, tuple[Any, str]] = {
    int: (int | np.integer, "an integer"),
    bool: (bool | np.bool_, "True or False"),
    float: (float | int | np.floating, "a number"),
    str: (str, "a string"),
}


@functools.cache
def _signature(primitive: p.Primitive) -> tuple[int, bool, dict[str, Any]]:
    """Return the number of operands, whether more will do, and each parameter's annotation."""
    declared = inspect.signature(primitive.result_type, eval_str=True).parameters.values()
    keywords = {item.name: item.annotation for item in declared if item.kind is item.KEYWORD_ONLY}
    arity = sum(item.kind is item.POSITIONAL_OR_KEYWORD for item in declared)
    if not arity and isinstance(primitive, p.Elementwise):
        arity = getattr(primitive.function, "nin", len(primitive.partials) or 1)
    elif any(item.kind is item.VAR_POSITIONAL for item in declared):
        return max(arity, 1), True, keywords
    return arity, False, keywords


def checked_params(primitive: p.Primitive, count: int, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` as `primitive` takes them, for a call with `count` arguments."""
    arity, more, keywords = _signature(primitive)
    arity = max(count, arity) if more else arity
    if count != arity or set(params) != set(keywords):
        raise TypeError(
            f"{primitive.name} takes {arity} operands and the keywords {list(keywords)}, got "
            f"{count} and {list(params)}."
        )
    checked = {
        key: _checked(f"{primitive.name}: {key}", params[key], kind, key not in _NOT_SIZES)
        for key, kind in keywords.items()
    }
    if any(type(size) is int and size < 0 for size in checked.get("shape", ())):
        raise ValueError(f"{primitive.name}: the shape {checked['shape']} has a negative size.")
    for key in checked.keys() & {"examples", "length", "order", "size"}:
        if type(checked[key]) is int and checked[key] < 0:
            raise ValueError(f"{primitive.name}: {key} must not be negative, got {checked[key]}.")
    # A size that no result has, such as that of an indexed axis, meets the limit nowhere else.
    check_shape([checked.get("size")])
    return checked


def _checked(what: str, value: Any, kind: Any, sizes: bool) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is np.dtype:
        return dtypes.as_dtype(value)
    if origin is types.UnionType:
        return None if value is None else _checked(what, value, parts[0], sizes)
    if origin is tuple:
        expected = "a sequence" if ... in parts else f"a sequence of {len(parts)}"
        if isinstance(value, list | tuple) and (... in parts or len(value) == len(parts)):
            kinds = parts[:1] * len(value) if ... in parts else parts
            return tuple(_checked(what, *pair, sizes) for pair in zip(value, kinds, strict=True))
    elif kind is Body:
        expected = "a graph"
        if isinstance(value, Body):
            return value
    elif origin is typing.Literal:
        expected = f"one of {parts}"
        if value in parts:
            return value
    else:
        accepted, expected = _KINDS[kind]
        if isinstance(value, accepted):
            return kind(value)
        if kind is int and sizes and isinstance(value, Size):
            return value
    raise TypeError(f"{what} needs {expected} where it has {value!r}.")
