"""Whether a traced graph tells the whole of a derivative, or only its tape does."""

from gradatim.core.recorder import Recorder
from gradatim.eager.walk import Walk


def shows_more_than_the_graph(walk: Walk, trace: Recorder) -> bool:
    """Whether the tape has a cut, a hook or a rule of its own on the way of `walk`."""
    return bool(walk.cuts) or any(
        (step.rule and step.rule.opaque)
        or step in trace.opaque
        or (step.notes and step.notes.hooks)
        for step, wanted in walk.order.items()
        if wanted
    )
