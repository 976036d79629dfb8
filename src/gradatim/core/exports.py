"""The names of a namespace that gathers those of several files."""

import importlib
import sys
from collections.abc import Callable, Container, Mapping
from types import ModuleType
from typing import Any

from gradatim.core.foreign import absent


def exported(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that is in `namespace` but modules and private names.

    Set `__all__` from it only outside `TYPE_CHECKING`: type checkers take a computed list for an
    empty one, and follow the imports by themselves.
    """
    return {
        name: value
        for name, value in namespace.items()
        if name[0] != "_" and not isinstance(value, ModuleType)
    }


def lazy_imports(
    package: str,
    homes: Mapping[str, str],
    remedies: Mapping[str, str],
    subpackages: Container[str] = (),
) -> Callable[[str], object]:
    """Return the `__getattr__` of a package that imports each name from its home on first use."""

    def find(name: str) -> object:
        if name in subpackages:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise absent(f"module {package!r}", name, remedies)
        value = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return find
