"""Write the function that checks, before each call, all that a trace has read.

It finds each object by the path on which the trace found it, so it keeps none of them alive:

    if not type(v0 := function) is c0: return "step"
    if not type(v1 := c1["config"]) is c2: return "config"
    if not ((t := v1["nu"]) is c3 or same(t, c3)): return "config['nu']"
    return [v1]
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from gradatim.core.tensor import Tensor
from gradatim.guards import places
from gradatim.guards.kinds import same
from gradatim.ir import Array

#: From a function and its arguments to the objects that a call needs, or the name of what changed.
Guard: TypeAlias = Callable[[Any, Sequence[Any]], list[Any] | str]


def memory_of(array: Array) -> Any:
    """Return what two arrays share just when they show the same memory in the same way."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def alike(x: Any, kind: type) -> bool:
    """Whether `x` is of a tensor class, or of a subclass that stands in for that for a while."""
    return isinstance(x, Tensor) and type(x).__name__ == kind.__name__


_HELPERS = {"same": same, "memory_of": memory_of, "alike": alike, **vars(places)}


class GuardWriter:
    """Collects conditions. Users' text and objects enter them as constants, never as source."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        #: By id, so that each is a global of the guard only once.
        self._constants: dict[int, tuple[str, Any]] = {}

    def constant(self, value: Any) -> str:
        """Return a name for `value`."""
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def require(self, condition: str, label: str) -> None:
        self._lines.append(f"if not ({condition}): return {self.constant(label)}")

    def finish(self, results: Iterable[str]) -> Guard:
        body = "\n  ".join([*self._lines, f"return [{', '.join(results)}]"])
        source = (
            f"def guard(function, arguments):\n try:\n  {body}\n"
            " except Exception: return 'a variable or an entry that is gone'"
        )
        scope = _HELPERS | dict(self._constants.values())
        exec(source, scope)
        guard: Guard = scope.pop("guard")
        return guard
