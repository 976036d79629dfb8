"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gradatim.ir import Array

_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.9
_MOST_TRIALS = 50


class Trial(NamedTuple):
    """The loss, its slope along the line and its gradient, `step` along the line."""

    step: float
    loss: float
    slope: float
    gradient: Array
    aux: Any = None

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.slope)


def strong_wolfe(
    evaluate: Callable[[float], Trial], start: Trial, first_step: float
) -> Trial | None:
    """Return an acceptable point on a line that descends from `start`.

    If rounding hides one, return the lowest point found, or `None` if none is lower than `start`.
    """
    low, high, step = start, None, first_step
    for _ in range(_MOST_TRIALS):
        trial = evaluate(step)
        enough = start.loss + _SUFFICIENT_DECREASE * step * start.slope
        if high is None and trial.loss == low.loss and trial.slope < _CURVATURE * start.slope:
            # The step is too short for the loss to show it, and the line goes on down.
            step *= 16
            continue
        if not trial.finite or trial.loss > enough or trial.loss >= low.loss:
            high = trial
        elif abs(trial.slope) <= -_CURVATURE * start.slope:
            return trial
        else:
            if trial.slope * (high.step - low.step if high else 1) >= 0:
                high = low
            low = trial
        step = _between(low, high) if high else 4 * step
        if high and (step in (low.step, high.step) or _lost_in_rounding(start, low, high)):
            break
    return None if low is start else low


def _lost_in_rounding(start: Trial, low: Trial, high: Trial) -> bool:
    """Whether the most that the loss could fall between two points is too little to show."""
    return high.finite and abs((high.step - low.step) * start.slope) < math.ulp(start.loss) / 4


def _between(low: Trial, high: Trial) -> float:
    """Return the minimum of the cubic through two points, kept well inside them."""
    width = high.step - low.step
    if not high.finite:
        return low.step + 0.1 * width
    bend = low.slope + high.slope - 3 * (high.loss - low.loss) / width
    root = math.copysign(math.sqrt(max(bend * bend - low.slope * high.slope, 0)), width)
    divisor = high.slope - low.slope + 2 * root
    fraction = 1 - (high.slope + root - bend) / divisor if divisor else math.nan
    return low.step + width * (min(max(fraction, 0.1), 0.9) if math.isfinite(fraction) else 0.5)
