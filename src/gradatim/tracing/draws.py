"""Notice random numbers that are drawn while tracing, which every later call would reuse."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.tracing.usage import is_users

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_ENDS = (Tensor, np.ndarray, np.generic, str, bytes, int, float, CodeType, random.SystemRandom)
# The search goes outward from the function, and what lies further than this is data.
_MOST_VISITED = 1024
_MOST_ENTRIES = 256


class Draws:
    """The states of the global generators, and of those that `roots` can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._global = _global_state()
        self._states = [(found, pickle.dumps(found)) for found in _generators(roots)]

    def from_global(self) -> bool:
        """Whether NumPy's or Python's global generator has been used since."""
        return bool(_global_state() != self._global)

    def from_object(self) -> bool:
        """Whether a generator object has been used since."""
        return any(pickle.dumps(generator) != state for generator, state in self._states)


class DrawsNumbers(RuntimeError):
    """The function drew from a generator of the user's. The arguments name both."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} draws from {self.args[1]}, so every compiled call would reuse the "
            "numbers of the first. Use gd.random, or pass them as arguments."
        )


def _global_state() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _generators(roots: Iterable[Any]) -> Iterator[Any]:
    found = _onward(roots)
    seen = set(map(id, found))
    #: The attributes that the code found so far names. Only those of a module are followed.
    named: set[str] = set()
    for value in found:
        if issubclass(type(value), _GENERATORS):
            yield value
        elif len(found) < _MOST_VISITED:
            new = {id(x): x for x in _onward(_inside(value, named)) if id(x) not in seen}
            seen.update(new)
            found += new.values()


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
        return dict.values(value) if dict.__len__(value) <= _MOST_ENTRIES else ()
    if str(type(value).__module__).startswith("gradatim") and not isinstance(value, Stateful):
        # A compiled function or an operator, of which only the function inside is the user's.
        return filter(callable, getattr(value, "__dict__", {}).values())
    inside = gc.get_referents(value)
    return inside if len(inside) <= _MOST_ENTRIES else ()


def _with_nested(code: CodeType) -> list[CodeType]:
    found = [code]
    for outer in found:
        found += [inner for inner in outer.co_consts if isinstance(inner, CodeType)]
    return found


def _is_users(module: str) -> bool:
    """Whether to search a module and its classes. An installed package would use up the search."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = module in sys.builtin_module_names or "-packages" in path
    return not installed and is_users(path, str(module))
