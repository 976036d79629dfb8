"""The names of a namespace that gathers the `__all__` of several files."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any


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
