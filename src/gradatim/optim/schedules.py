"""Learning-rate schedules: functions from the number of steps taken to a factor for `lr`.

They compute with tensors, so they are part of a compiled step.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from gradatim.core.tensor import Tensor
from gradatim.ops.comparison import where
from gradatim.ops.creation import ones_like
from gradatim.ops.rounding import floor
from gradatim.optim.groups import in_range

__all__ = ["cosine", "exponential", "linear", "milestones", "staircase", "warmup"]

Schedule: TypeAlias = Callable[[Tensor], Tensor]


def _duration(name: str, argument: str, steps: float) -> float:
    if not in_range(name, argument, steps):
        raise ValueError(f"{name}: {argument} must be above 0.")
    return float(steps)


def _progress(taken: Tensor, steps: float) -> Tensor:
    return where(taken < steps, taken / steps, 1)


# Partials of these, unlike closures, can be pickled with their optimiser.
def _exponential(factor: float, every: float, taken: Tensor) -> Tensor:
    return factor ** (taken / every)


def _staircase(factor: float, every: float, taken: Tensor) -> Tensor:
    return factor ** floor(taken / every)


def _milestones(factor: float, steps: tuple[float, ...], taken: Tensor) -> Tensor:
    result = ones_like(taken)
    for step in steps:
        result = where(taken < step, result, result * factor)
    return result


def _linear(steps: float, final: float, taken: Tensor) -> Tensor:
    return 1 + (final - 1) * _progress(taken, steps)


def _cosine(steps: float, final: float, taken: Tensor) -> Tensor:
    return final + (1 - final) * (1 + (math.pi * _progress(taken, steps)).cos()) / 2


def _warmup(steps: float, then: Schedule | None, taken: Tensor) -> Tensor:
    return where(taken < steps, (taken + 1) / steps, then(taken - steps) if then else 1)


def exponential(factor: float, every: float = 1) -> Schedule:
    """Shrink the rate smoothly, by `factor` over each `every` steps."""
    factor = in_range("exponential", "factor", factor)
    return functools.partial(_exponential, factor, _duration("exponential", "every", every))


def staircase(factor: float, every: int) -> Schedule:
    """Multiply the rate by `factor` after each `every` steps."""
    factor = in_range("staircase", "factor", factor)
    return functools.partial(_staircase, factor, _duration("staircase", "every", every))


def milestones(factor: float, steps: Iterable[int]) -> Schedule:
    """Multiply the rate by `factor` once each of these numbers of steps has been taken."""
    counts = tuple(in_range("milestones", "each of steps", step) for step in steps)
    return functools.partial(_milestones, in_range("milestones", "factor", factor), counts)


def linear(steps: int, final: float = 0.0) -> Schedule:
    """Go in a straight line to `final` times the rate over `steps`, and stay there."""
    final = in_range("linear", "final", final)
    return functools.partial(_linear, _duration("linear", "steps", steps), final)


def cosine(steps: int, final: float = 0.0) -> Schedule:
    """Go along half a cosine to `final` times the rate over `steps`, and stay there."""
    final = in_range("cosine", "final", final)
    return functools.partial(_cosine, _duration("cosine", "steps", steps), final)


def warmup(steps: int, then: Schedule | None = None) -> Schedule:
    """Rise evenly to the full rate over the first `steps`, and `then` start another schedule."""
    if then is not None and not callable(then):
        raise TypeError(f"warmup: then must be a schedule, got {then!r}.")
    return functools.partial(_warmup, _duration("warmup", "steps", steps), then)
