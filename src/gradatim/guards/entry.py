"""The first frame that a watcher follows, so that it sees the call of the function itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def enter(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)
