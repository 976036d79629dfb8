"""Calls that compiled code would get wrong, and that therefore run without it."""

from typing import Any

from gradatim.core.tape import Step
from gradatim.eager.walk import Walk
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
