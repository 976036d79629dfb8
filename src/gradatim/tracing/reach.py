"""The Python objects that a function can reach, found before it runs."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.tracing.usage import is_installed, is_users

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_ENDS = (Tensor, np.ndarray, np.generic, str, bytes, int, float, CodeType, random.SystemRandom)
# The search goes outward from the function, and what lies further than this is data.
_MOST_VISITED = 2048
MOST_ENTRIES = 256


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Return `roots` and what they lead to, nearest first, but for arrays and numbers."""
    found = _onward(roots)
    seen = set(map(id, found))
    #: The attributes that the code found so far names. Only those of a module are followed.
    named: set[str] = set()
    for value in found:
        if len(found) < _MOST_VISITED and not issubclass(type(value), GENERATORS):
            new = {id(x): x for x in _onward(_inside(value, named)) if id(x) not in seen}
            seen.update(new)
            found += new.values()
    return found


def _onward(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if not issubclass(type(value), _ENDS)]


def _inside(value: Any, named: set[str]) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        inside = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if is_users(value.__code__.co_filename, str(value.__module__)):
            for code in _with_nested(value.__code__):
                named.update(code.co_names)
                inside += map(value.__globals__.get, code.co_names)
        return inside
    if isinstance(value, ModuleType):
        return list(map(vars(value).get, named)) if _is_users(value.__name__) else ()
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else ()
    if isinstance(value, dict):
        return dict.values(value) if dict.__len__(value) <= MOST_ENTRIES else ()
    if str(type(value).__module__).startswith("gradatim") and not isinstance(value, Stateful):
        # A compiled function or an operator, of which only the function inside is the user's.
        return filter(callable, getattr(value, "__dict__", {}).values())
    inside = gc.get_referents(value)
    return inside if len(inside) <= MOST_ENTRIES else ()


def _with_nested(code: CodeType) -> list[CodeType]:
    found = [code]
    for outer in found:
        found += [inner for inner in outer.co_consts if isinstance(inner, CodeType)]
    return found


def _is_users(module: str) -> bool:
    """Whether to search a module and its classes. An installed package would use up the search."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = module in sys.builtin_module_names or is_installed(path)
    return not installed and is_users(path, str(module))
