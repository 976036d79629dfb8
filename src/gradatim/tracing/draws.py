"""Notice random numbers that are drawn while tracing, which every later call would reuse."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradatim.tracing.reach import GENERATORS


class Draws:
    """The states of the global generators, and of those among `objects`."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._global = _global_state()
        self._states = [(x, pickle.dumps(x)) for x in objects if issubclass(type(x), GENERATORS)]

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
