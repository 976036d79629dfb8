"""What `gd.jit` makes of a module."""

from typing import Any

from gradatim.core.recorder import Stateful


class CompiledModule(Stateful):
    """Calls are compiled. Every other attribute, to read or to set, is the module's own."""

    __slots__ = ("_compiled",)
    _compiled: Any

    def __init__(self, compiled: Any) -> None:
        object.__setattr__(self, "_compiled", compiled)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        own = name in ("explain", "profile", "program", "__wrapped__")
        return getattr(self._compiled if own else self._compiled._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._compiled._function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._compiled._function, name)

    def __reduce__(self) -> Any:
        return CompiledModule, (self._compiled,)

    def __repr__(self) -> str:
        return f"jit({self._compiled._function!r})"

    def _compiled_as(self, compiled: Any) -> Any:
        return CompiledModule(compiled)


def uncompiled(value: Any) -> Any:
    """Return the module behind `gd.jit(module)`, which keeps its parameters and their names."""
    while type(value) is CompiledModule:
        value = value._compiled._function
    return value
