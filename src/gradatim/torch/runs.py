"""The settings of an `accelerate` block, and its account of what ran where."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Sequence

import torch

from gradatim.core.context import is_library_file

_PYTORCH = os.path.dirname(torch.__file__) + os.sep
#: After this many passes in a row on PyTorch, recording pauses for 1, 2, 4 and more of them.
_FAILURES = 3
_LONGEST_PAUSE = 256


def user_line() -> str:
    """Return the innermost line that is neither ours nor PyTorch's."""
    frame = sys._getframe(1)
    while frame.f_back and (
        is_library_file(path := frame.f_code.co_filename) or path.startswith(_PYTORCH)
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Run:
    """What happened in an `accelerate` block."""

    #: The calls of `backward`, and the other reads of a result, that ran on gradatim.
    compiled: int
    #: Those that ran on PyTorch.
    fallbacks: int

    def __init__(self) -> None:
        self.compiled = self.fallbacks = 0
        self._compiled: Counter[tuple[str, str]] = Counter()
        self._details: dict[tuple[str, str], Sequence[str]] = {}
        self._reasons: Counter[tuple[str, str]] = Counter()

    def report(self) -> str:
        """Return what was compiled, and what stayed on PyTorch, why, and at which line."""
        lines = [f"gradatim.torch: {self.compiled} compiled, {self.fallbacks} on PyTorch"]
        if self._compiled:
            lines.append("Compiled:")
        for (line, what), count in self._compiled.most_common():
            lines.append(f"  {line}: {what}{_times(count)}")
            lines += [f"    {detail}" for detail in self._details[line, what]]
        if self._reasons:
            lines.append("On PyTorch:")
        lines += [f"  {line}: {why}{_times(n)}" for (line, why), n in self._reasons.most_common()]
        return "\n".join(lines)


def _times(count: int) -> str:
    return f" ({count} times)" * (count > 1)


class Ledger:
    """Keeps a `Run` up to date, and decides from its failures when recording doesn't pay."""

    def __init__(self, backend: str | None = None, strict: bool = False) -> None:
        self.run, self.backend, self.strict = Run(), backend, strict
        #: How many new programs there have been lately.
        self.misses = 0.0
        #: For how many more passes nothing is recorded.
        self.paused = 0
        self.failures = 0
        self._failed_at = ""
        self._cause: tuple[str, str] | None = None

    def has_cause(self) -> bool:
        """Whether this step is already known to be on PyTorch."""
        return self._cause is not None and not self.strict

    def refuse(self, reason: str, excused: bool = False) -> None:
        """Note that work which needs a gradient goes to PyTorch. A step reports its first cause."""
        if self.strict and not excused:
            raise RuntimeError(
                f"{user_line()}: this would run on PyTorch, because {reason}. Rewrite that part, "
                "or accelerate without strict=True."
            )
        if self._cause is None:
            self._cause = user_line(), reason
            self.run._reasons[self._cause] += 1

    def count_compiled(self, what: str, details: Sequence[str]) -> None:
        self.run.compiled += 1
        key = user_line(), what
        self.run._compiled[key] += 1
        self.run._details[key] = details

    def end_pass(self, compiled: bool) -> None:
        """Note that a backward pass has ended."""
        if compiled:
            self.failures = 0
        else:
            self.run.fallbacks += 1
            line = user_line()
            if line != self._failed_at:
                self._failed_at, self.failures, self.paused = line, 0, 0
            if self.paused:
                self.paused -= 1
                if self._cause:
                    self.run._reasons[self._cause] += 1
            else:
                self.failures += 1
                if self.failures >= _FAILURES and not self.strict:
                    self.paused = min(2 ** min(self.failures - _FAILURES, 16), _LONGEST_PAUSE)
        if not self.paused:
            self._cause = None


#: The open blocks, innermost last, after one that stands in outside them.
ledgers = [Ledger()]


def current() -> Ledger:
    return ledgers[-1]
