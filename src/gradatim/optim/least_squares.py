"""Levenberg–Marquardt, for losses that are sums of squares."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradatim.core.interrupts import undisturbed
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.optim import runs, saved
from gradatim.optim.curvature import dot
from gradatim.optim.evaluation import UserFunction
from gradatim.optim.groups import in_range
from gradatim.optim.parts import count
from gradatim.optim.quasi_newton import LBFGS, SSBroyden
from gradatim.optim.residuals import Residuals
from gradatim.optim.runs import Descent, Minimizer, Ranks, Result

if TYPE_CHECKING:
    from gradatim.optim.damped import Solver

#: λ, relative to the squared norm of a typical column of J.
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 10.0, 1e-30, 1e30
#: A step must gain this much of its prediction. A long one that gains less, by luck, can
#: saturate a network's units for good. So can too little damping at the start.
_LEAST_RATIO = 0.25
_MOST_CORRECTIONS, _MOST_MISSES, _LEAST_GAIN = 24, 3, 0.03
#: How much of a column's norm is remembered after an iteration. An unknown that drifts to where it
#: has no effect would otherwise lose its damping, and run off to infinity.
_FADING = 0.9
#: Up to this many unknowns are a fit, not a network. A fit that gains less tries other scales too.
_FEW_UNKNOWNS, _GOOD_GAIN = 32, 0.5
_LEAST_EFFECT = 1e-3
#: On a plateau the residuals' own curvature, which J doesn't show, keeps the damping high and the
#: gains small. After so many such iterations, quasi-Newton steps go on until the loss is a tenth.
#: They aren't used from the start, since they make the weights larger, which costs digits later.
_PATIENCE, _PLATEAU_DAMPING, _MOST_ESCAPE_STEPS, _MOST_FOR_BROYDEN = 10, 1e-2, 400, 6000


class _State(NamedTuple):
    """What an iteration passes on to the next."""

    #: The norms of J's columns.
    norms: Array
    #: λ for the scales from those, and for the scales from the unknowns' sizes.
    damping: float = _FIRST_DAMPING
    relative_damping: float = _FIRST_DAMPING
    #: In how many directions J stands out above the damping, as far as that was last seen.
    rank: float = 0.0
    #: How many iterations have been on a plateau since the last escape.
    stalls: int = 0


class _Trial(NamedTuple):
    x: Array
    residual: Array
    loss: float
    aux: Any


class _Steps(Descent):
    """The best point so far, and the damped Gauss–Newton steps that lead on from it."""

    def __init__(
        self, optimizer: LevenbergMarquardt, residuals: Residuals, args: Sequence[Any], ranks: Ranks
    ) -> None:
        self._optimizer, self._residuals, self._args = optimizer, residuals, args
        self._ranks, self.unknowns, self.evaluator = ranks, residuals.unknowns, residuals.evaluator
        self.evaluations = 0
        self.x, self._residual, self.loss, self.aux = self._evaluate(self.unknowns.position())
        if not ranks.any(bool(len(self._residual)))[0]:
            raise ValueError("LevenbergMarquardt: the function returned no residuals.")
        self.finite = math.isfinite(self.loss)
        #: Whether the shortest step that was tried gave a loss that is not finite.
        self._blocked = False

    def _evaluate(self, x: Array) -> _Trial:
        self.evaluations += 1
        residual, aux = self._residuals.values(self._args, self.unknowns.rounded(x))
        loss = self._ranks.mean(np.array([dot(residual, residual)]))[0]
        return _Trial(x, residual, float(loss), aux)

    def loss_now(self) -> float:
        return self._evaluate(self.x).loss

    @np.errstate(all="ignore")
    def iterate(self, tolerance_grad: float) -> str:
        state = self._optimizer._state
        if state.stalls >= _PATIENCE:
            trial, state = self._escape(), state._replace(stalls=0)
            if trial.loss < self.loss:
                undisturbed(lambda: self._accept(trial, state))
                return ""
        return self._gauss_newton(state, tolerance_grad)

    def _escape(self) -> _Trial:
        """Return where quasi-Newton steps lead."""
        method = SSBroyden if len(self.x) <= _MOST_FOR_BROYDEN else LBFGS
        objective = self._residuals.objective
        searches = method(self.unknowns.params)._new_descent(objective, self._args, self._ranks)
        for _ in range(_MOST_ESCAPE_STEPS):
            if not searches.finite or searches.iterate(0) or searches.loss < self.loss / 10:
                break
        self.evaluations += searches.evaluations
        self.unknowns.move_to(self.x)
        return self._evaluate(searches.x[: len(self.x)])

    def _gauss_newton(self, state: _State, tolerance_grad: float) -> str:
        # SciPy's LAPACK is slow to import.
        from gradatim.optim.damped import solver_for
        from gradatim.optim.linearization import Linearization

        jacobian = Linearization(self._residuals, self._args, self.x, self._ranks)
        norms, gradient = jacobian.column_norms(), jacobian.transposed(self._residual)
        if not (np.isfinite(norms).all() and np.isfinite(gradient).all()):
            return runs.BAD_JACOBIAN
        if tolerance_grad and 2 * np.abs(gradient).max() <= tolerance_grad:
            return runs.SMALL_GRADIENT
        if not gradient.any():
            return runs.NO_PROGRESS
        remembered = np.maximum(norms, _FADING * state.norms)
        scales = _scales(remembered, self.x, self.loss)
        solver, relative = solver_for(jacobian, norms, gradient, state.rank), state.relative_damping
        best, own = self._search(solver, state.damping, gradient, scales)
        few = len(norms) <= _FEW_UNKNOWNS
        if few and best.loss > (1 - _GOOD_GAIN) * self.loss:
            # Where the residuals stay large, J's columns say little of the loss's curvature.
            other, relative = self._search(solver, relative, gradient, _relative(scales, self.x))
            best = other if other.loss < best.loss else best
        if not best.loss < self.loss:
            # Damping or a subspace can hide a small gain, so try without them before giving up.
            if solver.rank() < len(norms):
                solver = solver_for(jacobian, norms, gradient, len(norms))
            best, own = self._search(solver, _LEAST_DAMPING, gradient, scales)
        if not best.loss < self.loss:
            return runs.NOT_FINITE if self._blocked else runs.NO_PROGRESS
        stalled = own > _PLATEAU_DAMPING and best.loss > (1 - _LEAST_GAIN) * self.loss
        # With a J too large to hold, hundreds of gradients would make one iteration far too long.
        counts = stalled and not few and not self._ranks.any(not jacobian.is_held)[0]
        state = _State(remembered, own, relative, solver.rank(), state.stalls + counts)
        undisturbed(lambda: self._accept(best, state))
        return ""

    def _search(
        self, solver: Solver, damping: float, gradient: Array, scales: Array
    ) -> tuple[_Trial, float]:
        """Raise the damping until a step lowers the loss. Return it, and the next damping."""
        damping = max(damping, self._least_damping(scales))
        fallback, growth = (_Trial(self.x, self._residual, self.loss, self.aux), damping), 4
        while damping < _MOST_DAMPING:
            damping = solver.factor(damping, scales)
            step = solver.correction(self._residual, np.zeros(len(self.x)))
            predicted = damping * dot(scales * step, scales * step) - dot(gradient, step)
            if 0 <= predicted < math.ulp(self.loss) / 4:
                break
            best = plain = self._evaluate(self.x + step)
            if np.array_equal(plain.x, self.x):
                break
            self._blocked = not math.isfinite(plain.loss)
            if solver.is_direct and not self._blocked:
                best = self._corrected(solver, plain, step, scales)
            if self.loss - best.loss > max(_LEAST_RATIO * predicted, 0):
                ratios = [np.divide(self.loss - trial.loss, predicted) for trial in (plain, best)]
                return best, max(damping * _change_of_damping(*ratios), _LEAST_DAMPING)
            if best.loss < fallback[0].loss:
                fallback = best, damping
            damping, growth = damping * growth, 2 * growth
        return fallback

    def _least_damping(self, scales: Array) -> float:
        """Return the λ at which rounding in Jᵀr moves x by 1% along what J can't see."""
        rounding = max(float(np.finfo(parameter.dtype).eps) for parameter in self.unknowns.params)
        size = dot(scales * self.x, scales * self.x)
        return 100 * rounding * math.sqrt(self.loss / max(size, self.loss, math.ulp(0)))

    def _corrected(self, solver: Solver, trial: _Trial, step: Array, scales: Array) -> _Trial:
        """Return the best of a plain step and of the corrections that bend it along the valley.

        The first is geodesic acceleration. All share one factorisation, so each costs little more
        than the residuals, and Anderson mixing speeds up their convergence.
        """
        best, misses, images, changes = trial, 0, [step], [scales * step]
        for _ in range(_MOST_CORRECTIONS):
            if len(trial.residual) != len(self._residual):
                raise ValueError(
                    "LevenbergMarquardt: the number of residuals depends on the parameters. Set "
                    "those that don't count to zero, with gd.where."
                )
            change = solver.correction(trial.residual, step)
            images.append(step + change)
            changes.append(scales * change)
            step = _mixed(images, changes)
            trial, last = self._evaluate(self.x + step), best
            best, misses = (trial, 0) if trial.loss < best.loss else (best, misses + 1)
            settled = abs(trial.loss - last.loss) < _LEAST_GAIN * min(
                last.loss, self.loss - last.loss
            )
            if settled or misses == _MOST_MISSES or not math.isfinite(trial.loss):
                break
        return best

    def _accept(self, trial: _Trial, state: _State) -> None:
        self.x, self._residual, self.loss, self.aux = trial
        self.unknowns.move_to(self.x)
        self._optimizer._state = state


def _change_of_damping(plain: float, corrected: float) -> float:
    """Return the factor for λ, from each step's ratio of actual to predicted reduction."""
    if abs(plain - 1) < 0.01:
        return 1 / 20
    return 1 / 5 if corrected > 0.9 else 1 / 3 if corrected > 0.4 else 1.5


def _mixed(images: Sequence[Array], changes: Sequence[Array]) -> Array:
    """Return the mean of a fixed-point map's `images` for which that of its `changes` is least."""
    # NumPy has a BLAS of its own, whose threads would spin against those of SciPy's.
    from scipy.linalg import lstsq

    differences = np.diff(changes, axis=0)
    if not np.isfinite(differences).all():
        return images[-1]
    weights = lstsq(differences.T, changes[-1], 1e-12, check_finite=False, lapack_driver="gelsy")[0]
    mixed: Array = images[-1] - np.einsum("k,ki", weights, np.diff(images, axis=0))
    return mixed


def _scales(norms: Array, x: Array, loss: float) -> Array:
    """Return D: the norms of J's columns, which makes the steps of a fit independent of its units.

    A network does far better with one scale, so among many unknowns those near the median take it.
    """
    typical = np.median(norms[norms > 0])
    scales = np.where(norms > 0, norms, typical)
    if len(norms) > _FEW_UNKNOWNS:
        decades = np.log10(scales / typical)
        scales = typical * 10 ** (
            np.sign(decades) * np.clip(1.5 * (abs(decades) - 1), 0, abs(decades))
        )
    # An unknown with next to no effect would otherwise take a step of any length.
    floored: Array = np.maximum(scales, _LEAST_EFFECT * math.sqrt(loss) / np.maximum(abs(x), 1))
    return floored


def _relative(scales: Array, x: Array) -> Array:
    """Return a D under which each unknown changes by a like fraction of its size."""
    effects = scales * abs(x)
    return scales * np.clip(effects.max() / effects, 1, 1e6) if effects.any() else scales


class LevenbergMarquardt(Minimizer[Residuals]):
    """Minimises a sum of squares by damped Gauss–Newton steps.

    >>> rate, t = gd.nn.Parameter(0.0), np.arange(5.0)
    >>> result = gd.optim.LevenbergMarquardt([rate]).run(lambda: gd.exp(-rate * t) - 0.5**t)
    >>> round(rate.item(), 12)
    0.69314718056
    """

    _kind = "LevenbergMarquardt"
    _state = _State(np.zeros(0))

    def _reset(self, free: list[Tensor]) -> None:
        self._state = _State(np.zeros(sum(map(count, free))))

    def _new_problem(self, function: UserFunction, free: list[Tensor]) -> Residuals:
        return Residuals(function, free)

    def _new_descent(self, problem: Residuals, args: Sequence[Any], ranks: Ranks) -> Descent:
        return _Steps(self, problem, args, ranks)

    def run(
        self,
        residual_fn: Callable[..., Any],
        *args: Any,
        max_iter: int = 100,
        callback: Callable[[Result], Any] | None = None,
        tolerance_grad: float = 0.0,
        tolerance_change: float = 0.0,
        has_aux: bool = False,
    ) -> Result:
        """Minimise the sum of the squares of all entries of the nested `residual_fn(*args)`.

        The damping is kept for the next run, which may have other points. `callback` gets a
        `Result` after each iteration, and may change the parameters or the residuals. However the
        run ends, the parameters are those of the last iteration that was completed.
        With `has_aux`, the function returns a pair, whose second part becomes the result's `aux`.
        """
        target = UserFunction(residual_fn, has_aux)
        return self._run(target, args, max_iter, callback, tolerance_grad, tolerance_change)

    def state_dict(self) -> dict[str, Any]:
        """Return the damping and the scales, and which parameters they are for."""
        return self._heading() | self._state._asdict() | {"norms": self._state.norms.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a saved state. If any of it doesn't fit, nothing changes."""
        name, state = "load_state_dict", saved.upgraded(self._kind, state)
        ordered, size = self._checked_order(state, dict.fromkeys(_State._fields))
        saved.check_layout(self._kind, {"norms": state["norms"]}, {"norms": np.zeros(size)})
        norms = np.array(saved.numbers(state["norms"]))
        if not np.isfinite(norms).all():
            raise saved.refusal(self._kind, "norms is not finite")
        own, relative = (
            in_range(name, key, state[key], 2 * _MOST_DAMPING, _LEAST_DAMPING)
            for key in ("damping", "relative_damping")
        )
        rank, stalls = (in_range(name, key, state[key]) for key in ("rank", "stalls"))

        def take() -> None:
            self._take_order(ordered, state["moving"])
            self._state = _State(norms, own, relative, rank, int(stalls))

        undisturbed(take)
