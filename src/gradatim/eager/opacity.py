"""Whether a traced graph tells the whole of a derivative, or only its tape does."""

from collections.abc import Container

from gradatim.core.recorder import Recorder
from gradatim.core.tape import Step
from gradatim.eager.walk import Walk


def runs_python(walk: Walk, trace: Recorder, muted: Container[Step] = ()) -> bool:
    """Whether a hook or a rule of its own lies on the path. A hook where it ends can run later."""
    return any(
        (step.rule and step.rule.opaque)
        or step in trace.opaque
        or (step.notes and step.notes.hooks and step not in muted)
        for step, wanted in walk.order.items()
        if wanted
    )


def shows_more_than_the_graph(walk: Walk, trace: Recorder) -> bool:
    """Whether the tape has a cut, a hook or a rule of its own on a path of `walk`."""
    return bool(walk.cuts) or runs_python(walk, trace)
