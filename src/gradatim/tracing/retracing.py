"""Tell the user, once, why a compiled function keeps being traced."""

from __future__ import annotations

from collections import Counter

from gradatim.core.context import warn_user
from gradatim.tracing.call import Obstacle, TracedCall

_TRACES_BEFORE_WARNING = 8
#: A flag or a layer that is made on first use may spoil a trace or two, and no more.
_SPOILED_BEFORE_WARNING = 3


class Retraces:
    """Counts the traces of one function. With `strict`, a lasting obstacle raises."""

    def __init__(self, name: str, strict: bool) -> None:
        self._name, self._strict = name, strict
        #: How many traces in a row could serve no second call.
        self.spoiled = 0
        self._causes: Counter[str] = Counter()
        self._warned = False

    def report_obstacle(self, new: TracedCall, last: TracedCall | None, cause: str) -> bool:
        """Say whether `new` has a lasting obstacle, and warn of it.

        `cause` is what has changed since the `last` trace.
        """
        obstacle = new.obstacle
        if not obstacle and last and cause in last.advances and cause in new.advances:
            remedy = "Keep that in a tensor and update it with +=, or advance it outside."
            obstacle = Obstacle(new.advances[cause], f"reads and changes {cause}", remedy, True)
            self.spoiled = self.spoiled or 1
        self.spoiled = self.spoiled + 1 if obstacle else 0
        if not obstacle or (obstacle.may_pass and self.spoiled < _SPOILED_BEFORE_WARNING):
            return False
        if self._strict:
            raise RuntimeError(self.describe(obstacle))
        self._warn(self.describe(obstacle))
        return True

    def count(self, cause: str) -> None:
        """Note a trace that was needed because `cause` changed."""
        self._causes[cause] += 1
        if self._causes.total() == _TRACES_BEFORE_WARNING:
            self._warn(
                f"{self._name} has been traced {_TRACES_BEFORE_WARNING} times, which is slow. What "
                f"keeps changing is {self._causes.most_common(1)[0][0]}. Pass changing numbers as "
                "floats or arrays, and use changing sizes only in arithmetic and in gd's functions."
            )

    def describe(self, obstacle: Obstacle) -> str:
        return (
            f"{obstacle.line}: {self._name} {obstacle.reason}, so its Python runs on every call, "
            f"which is slow. {obstacle.remedy}"
        )

    def _warn(self, message: str) -> None:
        if not self._warned:
            warn_user(message)
            self._warned = True
