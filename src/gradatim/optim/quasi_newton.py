"""Quasi-Newton methods, for smooth losses that must get very small."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.foreign import lacks
from gradatim.core.interrupts import undisturbed
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.optim import saved
from gradatim.optim.curvature import Curvature, Dense, History, dot
from gradatim.optim.groups import checked_parameters, in_range
from gradatim.optim.line_search import Trial, strong_wolfe
from gradatim.optim.objective import Objective
from gradatim.optim.parts import count
from gradatim.optim.peers import HasPeers, Peers

_MAX_ITER = "It reached max_iter."
_BAD_START = "The loss or its gradient is not finite (NaN or infinite) at the start."
_NOT_FINITE = (
    "The loss or its gradient is not finite (NaN or infinite) however short the step. "
    "The parameters are the last good ones."
)
_NO_PROGRESS = "Rounding prevents further progress."
_SMALL_GRADIENT = "No entry of the gradient is above tolerance_grad."
_SMALL_CHANGE = "The loss fell by less than tolerance_change."


@dataclass(frozen=True)
class Result:
    """Where a run has got to. `message` says why it stopped, and is empty while it goes on."""

    loss: float
    iterations: int
    evaluations: int
    message: str = ""


class _Descent:
    """One run: the best point so far, and the searches that lead on from it."""

    def __init__(
        self,
        objective: Objective,
        args: Sequence[Any],
        peers: Peers | None,
        keep: Callable[[Curvature], None],
    ) -> None:
        self._objective, self._args, self._peers, self._keep = objective, args, peers, keep
        self.x = objective.position()
        self.loss, self.gradient = objective(args, peers)
        self.iterations, self.evaluations = 0, 1
        #: Whether the latest trial that changed the loss at all was not finite.
        self.blocked = False

    def result(self, message: str = "") -> Result:
        return Result(self.loss, self.iterations, self.evaluations, message)

    def _move(self, direction: Array, step: float) -> Array:
        with np.errstate(all="ignore"):
            return self._objective.move_to(self.x + step * direction)

    def advance(self, direction: Array, curvature: Curvature) -> Array | None:
        """Go to a lower point along `direction`, if there is one, and return the next direction."""
        if curvature.is_new:
            # The gradient's square may be out of range. A power of two changes no digit.
            direction = np.ldexp(direction, -math.frexp(np.abs(direction).max())[1])

        def evaluate(step: float) -> Trial:
            self._move(direction, step)
            loss, gradient = self._objective(self._args, self._peers)
            self.evaluations += 1
            trial = Trial(step, loss, dot(gradient, direction), gradient)
            if loss != self.loss:
                self.blocked = not trial.finite
            return trial

        slope = dot(self.gradient, direction)
        if not -math.inf < slope < 0:
            return None
        # This is dᵀH⁻¹d. With no curvature to go by, the first trial has length one.
        d_b_d = dot(direction, direction) if curvature.is_new else -slope
        first = 1 / math.sqrt(d_b_d) if curvature.is_new else 1
        found = strong_wolfe(evaluate, Trial(0, self.loss, slope, self.gradient), first)
        if found is None:
            return None
        return undisturbed(lambda: self._accept(found, direction, d_b_d, curvature))

    def _accept(self, found: Trial, direction: Array, d_b_d: float, curvature: Curvature) -> Array:
        with np.errstate(all="ignore"):
            s, y = found.step * direction, found.gradient - self.gradient
            product = curvature.update(s, y, found.step * found.step * d_b_d, found.gradient)
        # The point is kept as the parameters round it, which is where a later run starts.
        self.x = self._move(direction, found.step)
        self.loss, self.gradient = found.loss, found.gradient
        self.iterations += 1
        self._keep(curvature)
        return -product


@lacks(
    {
        "clear_grad minimize step zero_grad": (
            "Use run(loss_fn, max_iter=...), with a function that only returns the loss."
        )
    }
)
class QuasiNewton(HasPeers):
    """Searches along the direction that an estimate of the curvature gives, and improves that."""

    _kind: ClassVar[str]

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = checked_parameters(self._kind, params)
        #: The positions of the parameters that the curvature is for.
        self._free: list[int] = []
        self._curvature: Curvature | None = None
        self._objective: Objective | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_objective": None}

    def _new_curvature(self, size: int) -> Curvature:
        raise NotImplementedError

    def _curvature_for(self, free: Sequence[int]) -> Curvature:
        return self._new_curvature(sum(count(self.params[index]) for index in free))

    def run(
        self,
        loss_fn: Callable[..., Tensor],
        *args: Any,
        max_iter: int = 1000,
        callback: Callable[[Result], Any] | None = None,
        tolerance_grad: float = 0.0,
        tolerance_change: float = 0.0,
    ) -> Result:
        """Minimise `loss_fn(*args)`, which is compiled, and keep the curvature for the next run.

        `callback` gets a `Result` after each iteration. However the run ends, the parameters
        are those of the last iteration that was completed.
        """
        name = self._kind
        if recorder.get():
            raise RuntimeError(f"{name}.run compiles the loss itself. Call it outside gd.jit.")
        if not max_iter >= 0:
            raise ValueError(f"{name}: max_iter must be at least 0, got {max_iter}.")
        in_range(name, "tolerance_grad", tolerance_grad)
        in_range(name, "tolerance_change", tolerance_change)
        objective, curvature = self._prepare(loss_fn)
        descent = _Descent(objective, args, self._peers, self._keep)
        if not (math.isfinite(descent.loss) and np.isfinite(descent.gradient).all()):
            return descent.result(_BAD_START)

        def iterate(curvature: Curvature) -> Result:
            with np.errstate(all="ignore"):
                direction = -curvature.times(descent.gradient)
            while descent.iterations < max_iter:
                if tolerance_grad and np.abs(descent.gradient).max() <= tolerance_grad:
                    return descent.result(_SMALL_GRADIENT)
                before, following = descent.loss, descent.advance(direction, curvature)
                if following is None:
                    if curvature.is_new:
                        return descent.result(_NOT_FINITE if descent.blocked else _NO_PROGRESS)
                    # The curvature may be what is at fault, so steepest descent has the last word.
                    direction, curvature = -descent.gradient, self._curvature_for(self._free)
                    continue
                direction = following
                if callback:
                    callback(descent.result())
                if before - descent.loss < tolerance_change:
                    return descent.result(_SMALL_CHANGE)
            return descent.result(_MAX_ITER)

        # Not `finally`, which Ctrl-C could interrupt.
        try:
            result = iterate(curvature)
            objective.move_to(descent.x)
        except BaseException:
            objective.move_to(descent.x)
            raise
        return result

    def _keep(self, curvature: Curvature) -> None:
        self._curvature = curvature

    def _prepare(self, loss_fn: Callable[..., Tensor]) -> tuple[Objective, Curvature]:
        free = [index for index, parameter in enumerate(self.params) if parameter.requires_grad]
        if not any(self.params[index].size for index in free):
            raise ValueError(
                f"{self._kind}: every parameter has stop_gradient=True, so none can move."
            )
        if self._curvature is None or free != self._free:
            self._free, self._curvature, self._objective = free, self._curvature_for(free), None
        if self._objective is None or self._objective.loss_fn != loss_fn:
            self._objective = Objective(self._kind, loss_fn, [self.params[i] for i in free])
        return self._objective, self._curvature

    def state_dict(self) -> dict[str, Any]:
        """Return the curvature, and the shapes of the parameters that it is for."""
        return saved.heading(self._kind) | {
            "shapes": [parameter.shape for parameter in self.params],
            "moving": [index in self._free for index in range(len(self.params))],
            "curvature": self._curvature.state() if self._curvature else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take saved curvature. If any of it doesn't fit, nothing changes."""
        kind, blanks = self._kind, [None] * len(self.params)
        saved.check_heading(kind, state)
        layout = saved.heading(kind) | {"shapes": blanks, "moving": blanks, "curvature": None}
        saved.check_layout(kind, state, layout)
        if problems := [
            f"parameter {index} has the shape {shape}, not {parameter.shape}"
            for index, parameter in enumerate(self.params)
            if (shape := state["shapes"][index]) not in (parameter.shape, list(parameter.shape))
        ]:
            raise saved.refusal(kind, *problems)
        free, curvature = [index for index, moves in enumerate(state["moving"]) if moves], None
        if free and state["curvature"] is not None:
            curvature = self._curvature_for(free)
            curvature.restore(state["curvature"])
        if free != self._free:
            self._objective = None
        self._free, self._curvature = free, curvature


class LBFGS(QuasiNewton):
    """Limited-memory BFGS, which keeps the latest `history_size` steps."""

    _kind = "LBFGS"

    def __init__(self, params: Iterable[Tensor], history_size: int = 100) -> None:
        if operator.index(history_size) < 1:
            raise ValueError(f"LBFGS: history_size must be at least 1, got {history_size}.")
        super().__init__(params)
        self._history_size = int(history_size)

    def _new_curvature(self, size: int) -> Curvature:
        return History(size, self._history_size)


class SSBroyden(QuasiNewton):
    """The self-scaled Broyden method, whose memory grows as the parameter count squared."""

    _kind = "SSBroyden"

    def _new_curvature(self, size: int) -> Curvature:
        return Dense(size)
