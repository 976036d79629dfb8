"""Warn of state that a function advances by assignment, which a compiled call won't repeat."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.context import warn_user
from gradatim.core.tensor import Tensor

_NUMBERS = (int, float, complex, np.number, np.ndarray)


class Rebinding(NamedTuple):
    """A variable, an attribute or an entry from before the trace, which the trace assigned to."""

    label: str
    old: Any
    new: Any
    #: Whether the code computes the new value from the old one, and uses either for more.
    counts: bool


def warn_of(name: str, rebindings: Iterable[Rebinding], read: Iterable[Tensor | None]) -> None:
    """Warn of each counter, and of each tensor among `read` that a traced one has replaced."""
    read_ids = {id(tensor) for tensor in read if tensor is not None}
    for label, old, new, counts in rebindings:
        if id(old) in read_ids and isinstance(new, Tensor) and new._home:
            read_ids.remove(id(old))
            warn_user(
                f"{name} reads {label} and assigns a new tensor to it. Assignment happens only "
                "while tracing, so every call will start from the old value. Write to it with "
                ".copy_(value) instead."
            )
        elif counts and isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS):
            warn_user(
                f"{name} uses {label} and advances it. Assignment happens only while tracing, so "
                "later calls won't advance it. Make it a tensor, which += does update, or advance "
                "it outside and pass it as a float."
            )
