"""Calls that compiled code would get wrong, and that therefore run without it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim.core.context import no_grad
from gradatim.core.conversion import from_array
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, View
from gradatim.eager.walk import Walk
from gradatim.ir import Array
from gradatim.tracing.trace import Trace


class Refusal(RuntimeError):
    """This call needs more than its trace has."""


def check_history(trace: Trace, outer: dict[Any, Any]) -> None:
    """Raise if a gradient runs through history from before the call.

    `outer` has the step outside for each local step that stands for one.
    """
    asked = [step for local, step in outer.items() if local in trace.asked]
    computed: dict[Any, Step] = {local: s for local, s in outer.items() if s and s.rule}
    behind = [parent for step in computed.values() for parent in step.parents if parent]
    if not trace.swept.isdisjoint(computed) or (asked and Walk(behind, asked).targets):
        raise Refusal(
            f"{trace.name} takes a gradient through history that a tensor had before the call. "
            "Compute that tensor inside the function, or detach it."
        )


@no_grad
def check_views(name: str, written: Sequence[Tensor], reached: Sequence[Tensor]) -> None:
    """Raise unless the `written` arguments, which are views, can go to their bases afterwards.

    The trace took each for a tensor of its own. That holds if it reaches no base, if none has
    changed since its view was taken, and if no two views overlap.
    """
    ids = set(map(id, reached))
    by_root: dict[Tensor, list[list[View]]] = defaultdict(list)
    apart = True
    for tensor in written:
        views = _views_behind(tensor)
        by_root[views[0].base].append(views)
        apart &= ids.isdisjoint(id(view.base) for view in views)
        apart &= np.array_equal(_read(views, views[0].base), tensor._value, equal_nan=True)
    if not apart or any(len(ways) > 1 and _overlap(root, ways) for root, ways in by_root.items()):
        raise Refusal(
            f"{name} writes to an argument that is a view of a tensor which is also used or "
            "written in another way. Pass that tensor and index it inside, or pass a copy."
        )


def _views_behind(tensor: Tensor) -> list[View]:
    views = []
    while view := tensor._view:
        views.append(view)
        tensor = view.base
    return views[::-1]


def _read(views: Sequence[View], root: Tensor) -> Array:
    for view in views:
        root = view.read(root)
    array: Array = root._value
    return array


def _overlap(root: Tensor, ways: Sequence[Sequence[View]]) -> bool:
    # Each real number of the root gets a number of its own.
    kind = np.dtype(complex if root.dtype.kind == "c" else float)
    places = np.arange(root.size * kind.itemsize // 8, dtype=float).view(kind).reshape(root.shape)
    parts = [np.ravel(_read(views, from_array(places))).view(float) for views in ways]
    return bool(np.bincount(np.concatenate(parts).astype(np.intp)).max(initial=0) > 1)
