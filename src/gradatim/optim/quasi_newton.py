"""Quasi-Newton methods, for smooth losses that must get very small."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradatim.core.interrupts import undisturbed
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.optim import runs, saved
from gradatim.optim.curvature import Curvature, Dense, History, dot
from gradatim.optim.evaluation import UserFunction
from gradatim.optim.line_search import Trial, strong_wolfe
from gradatim.optim.objective import Objective
from gradatim.optim.runs import Descent, Minimizer, Ranks, Result


class _LineSearches(Descent):
    """The best point so far, and the searches that lead on from it."""

    def __init__(
        self, optimizer: QuasiNewton, objective: Objective, args: Sequence[Any], ranks: Ranks
    ) -> None:
        self._optimizer, self._objective, self._args = optimizer, objective, args
        self._ranks, self.unknowns, self.evaluator = ranks, objective.unknowns, objective.evaluator
        self.evaluations = 0
        self.x = self.unknowns.position(objective.length)
        self.loss, self._gradient, self.aux = self._evaluate()
        self.finite = math.isfinite(self.loss) and bool(np.isfinite(self._gradient).all())
        self._direction: Array | None = None
        #: Whether the latest trial that changed the loss at all was not finite.
        self._blocked = False

    def _evaluate(self) -> tuple[float, Array, Any]:
        self.evaluations += 1
        self.evaluator.watches = self._ranks.have_callback
        return self._objective(self._args, self._ranks)

    def loss_now(self) -> float:
        return self._evaluate()[0]

    def is_current(self) -> bool:
        return self.evaluator.would_repeat(*self._args)

    def iterate(self, tolerance_grad: float) -> str:
        if tolerance_grad and np.abs(self._gradient).max() <= tolerance_grad:
            return runs.SMALL_GRADIENT
        curvature = self._optimizer._curvature
        assert curvature
        if self._direction is None:
            with np.errstate(all="ignore"):
                self._direction = -curvature.times(self._gradient)
        if self._advance(self._direction, curvature):
            return ""
        # The curvature may be at fault, so try steepest descent before giving up.
        if not curvature.is_new and self._advance(
            -self._gradient, self._optimizer._new_curvature(self.unknowns.size)
        ):
            return ""
        return runs.NOT_FINITE if self._blocked else runs.NO_PROGRESS

    def _move(self, direction: Array, step: float) -> Array:
        with np.errstate(all="ignore"):
            return self.unknowns.move_to(self.x + step * direction)

    def _advance(self, direction: Array, curvature: Curvature) -> bool:
        """Go to a lower point along `direction`, and return whether there is one."""
        if curvature.is_new:
            # The gradient's square may be out of range. A power of two changes no digit.
            direction = np.ldexp(direction, -math.frexp(np.abs(direction).max())[1])

        def evaluate(step: float) -> Trial:
            self._move(direction, step)
            loss, gradient, aux = self._evaluate()
            trial = Trial(step, loss, dot(gradient, direction), gradient, aux)
            if loss != self.loss:
                self._blocked = not trial.finite
            return trial

        slope = dot(self._gradient, direction)
        if not -math.inf < slope < 0:
            return False
        # This is dᵀH⁻¹d. With no curvature to go by, the first trial has length one.
        d_b_d = dot(direction, direction) if curvature.is_new else -slope
        first = 1 / math.sqrt(d_b_d) if curvature.is_new else 1
        found = strong_wolfe(evaluate, Trial(0, self.loss, slope, self._gradient), first)
        if found is not None:
            undisturbed(lambda: self._accept(found, direction, d_b_d, curvature))
        return found is not None

    def _accept(self, found: Trial, direction: Array, d_b_d: float, curvature: Curvature) -> None:
        with np.errstate(all="ignore"):
            s, y = found.step * direction, found.gradient - self._gradient
            product = curvature.update(s, y, found.step * found.step * d_b_d, found.gradient)
        # The point is kept as the parameters round it, which is where a later run starts.
        self.x = self._move(direction, found.step)
        self.loss, self._gradient, self._direction = found.loss, found.gradient, -product
        self.aux, self._optimizer._curvature = found.aux, curvature


class QuasiNewton(Minimizer[Objective]):
    """Searches along the direction that an estimate of the curvature gives, and improves that."""

    _curvature: Curvature | None = None

    def _new_curvature(self, size: int) -> Curvature:
        raise NotImplementedError

    def _reset(self, free: list[Tensor]) -> None:
        self._curvature = None

    def _new_problem(self, function: UserFunction, free: list[Tensor]) -> Objective:
        return Objective(self._kind, function, free)

    def _new_descent(self, problem: Objective, args: Sequence[Any], ranks: Ranks) -> Descent:
        self._curvature = self._curvature or self._new_curvature(problem.unknowns.size)
        return _LineSearches(self, problem, args, ranks)

    def run(
        self,
        loss_fn: Callable[..., Any],
        *args: Any,
        max_iter: int = 1000,
        callback: Callable[[Result], Any] | None = None,
        tolerance_grad: float = 0.0,
        tolerance_change: float = 0.0,
        has_aux: bool = False,
    ) -> Result:
        """Minimise `loss_fn(*args)`, and keep the curvature for the next run.

        `callback` gets a `Result` after each iteration, and may change the parameters or the loss.
        However the run ends, the parameters are those of the last iteration that was completed.
        With `has_aux`, the function returns a pair, whose second part becomes the result's `aux`.
        """
        target = UserFunction(loss_fn, has_aux)
        return self._run(target, args, max_iter, callback, tolerance_grad, tolerance_change)

    def state_dict(self) -> dict[str, Any]:
        """Return the curvature, and which parameters it is for."""
        return self._heading() | {"curvature": self._curvature.state() if self._curvature else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take saved curvature. If any of it doesn't fit, nothing changes."""
        state = saved.upgraded(self._kind, state)
        ordered, size = self._checked_order(state, {"curvature": None})
        curvature = None
        if size and state["curvature"] is not None:
            curvature = self._new_curvature(size)
            curvature.restore(state["curvature"])

        def take() -> None:
            self._take_order(ordered, state["moving"])
            self._curvature = curvature

        undisturbed(take)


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
