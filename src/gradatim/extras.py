"""Optional dependencies."""

import importlib
from typing import Any


def import_extra(name: str, user: str, extra: str | None = None) -> Any:
    """Import the module `name` for `user`, or raise, naming the extra that installs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        command = f"pip install 'gradatim[{extra or name}]'"
        raise ModuleNotFoundError(
            f"{user} needs {name} ({error}). Install it with: {command}", name=name
        ) from error
