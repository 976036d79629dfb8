"""Notice state that a function advances by assignment, which a compiled call won't repeat."""

import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

from gradatim.core.tensor import Tensor
from gradatim.tracing.names import names_in


def _assignable(frame: FrameType) -> dict[str, Any]:
    """Return, by label, what is in each place outside the frame that its code may assign to."""
    code = frame.f_code
    names = names_in(code)
    places = {name: frame.f_globals.get(name) for name in names.assigned_globals}
    for name in names.assigned_cells.intersection(code.co_freevars):
        places[name] = frame.f_locals.get(name)
    if names.assigned_attributes:
        holders = {name: frame.f_globals.get(name) for name in names.globals} | dict(frame.f_locals)
        for name, holder in holders.items():
            inside = holder if type(holder) is dict else getattr(holder, "__dict__", {})
            keys = [key for key in names.attributes if key in inside]
            form = "{}[{!r}]" if inside is holder else "{}.{}"
            places.update((form.format(name, key), inside[key]) for key in keys)
    return places


class Rebindings:
    """The tensors from outside a trace that the user's code replaced by traced ones."""

    def __init__(self) -> None:
        self._entered: dict[int, dict[str, Any]] = {}
        self._replaced: list[tuple[Tensor, str, str, int]] = []

    def enter(self, frame: FrameType) -> None:
        self._entered[id(frame)] = _assignable(frame)

    def leave(self, frame: FrameType) -> None:
        before = self._entered.pop(id(frame), {})
        for label, new in _assignable(frame).items() if before else ():
            old = before.get(label)
            if isinstance(old, Tensor) and isinstance(new, Tensor) and new._home and not old._home:
                code = frame.f_code
                self._replaced.append((old, label, code.co_filename, code.co_firstlineno))

    def warn(self, name: str, read: Iterable[Tensor | None]) -> None:
        """Warn of those that the trace also read: each call will read the old tensor again."""
        read_ids = set(map(id, read))
        for old, label, filename, line in self._replaced:
            if id(old) in read_ids:
                read_ids.remove(id(old))
                warnings.warn_explicit(
                    f"{name} reads {label} and assigns a new tensor to it. Assignment happens only "
                    "while tracing, so every call will start from the old value. Write "
                    f"{label}.copy_(value) instead.",
                    UserWarning,
                    filename,
                    line,
                )
