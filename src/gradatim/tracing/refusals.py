"""Calls that compiled code would get wrong, and that therefore run without it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradatim.core.tape import Step
from gradatim.eager.walk import Walk

if TYPE_CHECKING:
    from gradatim.tracing.trace import Trace


class Refusal(RuntimeError):
    """This call needs more than its trace has."""

    #: Whether the user should hear of it.
    is_slow = True


class Aliased(Refusal):
    """The function must be given its arguments themselves, and no stand-ins."""


class Unseen(Refusal):
    """Python gives no tracing events. At a debugger's prompt that is temporary, and no warning."""

    def __init__(self, name: str, at_a_prompt: bool) -> None:
        super().__init__(
            f"{name} can't be traced at a debugger's prompt, or on this build of Python."
        )
        self.is_slow = not at_a_prompt


def check_history(name: str, tensors: Sequence[tuple[Step | None, bool, bool]]) -> None:
    """Raise if a gradient runs through history from before the call.

    Each tensor from outside has its step there, whether its gradient is asked for, and whether
    that is by a `backward` that names no inputs.
    """
    asked = [step for step, wanted, _ in tensors if step and wanted]
    computed = [(step, swept) for step, _, swept in tensors if step and step.rule]
    behind = [parent for step, _ in computed for parent in step.parents if parent]
    if any(swept for _, swept in computed) or (asked and Walk(behind, asked).targets):
        raise Refusal(
            f"{name} takes a gradient through history that a tensor had before the call. "
            "Compute that tensor inside the function, or detach it."
        )


def check_hooks(trace: "Trace") -> None:
    """Raise if the function leaves a tensor from outside with other hooks than it had."""
    for capture in trace.captures:
        outer, local = capture.tensor is not None and capture.tensor._step, capture.step
        if outer and local and outer.noted().hooks.keys() != local.noted().hooks.keys():
            raise Refusal(
                f"{trace.name} leaves a hook on a tensor from outside. Register it once, outside "
                "the function, or remove it before returning."
            )
