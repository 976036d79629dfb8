"""A check that raises `RuntimeError`, also from compiled code.

    fail_if(failed, *numbers; message) -> failed

It is kept only while something reads its result. Native code treats it as an index that may be out
of range: loops carry the flag and the numbers out, and the caller raises.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.ir import BOOL, Array, Type

_MOST_NAMED = 8


def _raise_if(failed: Array, *numbers: Array, message: str) -> Array:
    """Put the numbers in place of each `{}`. Any axes are those of `vmap`."""
    if not np.count_nonzero(failed):
        return failed
    failed, *arrays = np.broadcast_arrays(failed, *numbers)
    first, *others = places = np.argwhere(failed).tolist()
    for array in arrays:
        message = message.replace("{}", f"{array[tuple(first)]:.8g}", 1)
    if first:
        names = [str(at[0] if len(at) == 1 else tuple(at)) for at in places[:_MOST_NAMED]]
        message += f" This is example {names[0]} of vmap."
        more = ", ".join(names[1:] + ["and more"] * (len(places) > _MOST_NAMED))
        message += f" Others fail too: {more}." if others else ""
    raise RuntimeError(message)


@dataclass(frozen=True)
class Failure:
    """The test of a compiled `fail_if`, as `IndexChecks` calls it."""

    message: str

    def __call__(self, failed: Array, size: int, *numbers: Array) -> None:
        _raise_if(failed, *numbers, message=self.message)


class FailIf(p.Elementwise):
    def result_type(self, failed: Type, *numbers: Type, message: str) -> Type:
        if failed.dtype != BOOL or not numbers or any(x.shape != failed.shape for x in numbers):
            raise TypeError(f"{self.name}: expected a flag and numbers of its shape, got {failed}.")
        return failed

    def _folds(self, *args: Any) -> bool:
        # It may be in a branch that is never taken.
        return False


FAIL_IF = FailIf("fail_if", _raise_if)
