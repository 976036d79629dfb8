"""What the optimisers that minimise a whole function in `run` share."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.foreign import lacks
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.optim import saved
from gradatim.optim.evaluation import Evaluator, UserFunction, differ
from gradatim.optim.groups import in_range, named_parameters
from gradatim.optim.parts import count
from gradatim.optim.peers import HasPeers, Peers
from gradatim.optim.unknowns import Unknowns

NOT_FINITE = (
    "The loss or its gradient is not finite (NaN or infinite) however short the step. "
    "The parameters are the last good ones."
)
NO_PROGRESS = "Rounding prevents further progress."
BAD_START = "The loss or its gradient is not finite (NaN or infinite) at the start."
BAD_JACOBIAN = "The Jacobian is not finite (NaN or infinite) at these parameters."
SMALL_GRADIENT = "No entry of the gradient is above tolerance_grad."
_MAX_ITER = "It reached max_iter."
_SPOILED = "The loss or its gradient is not finite (NaN or infinite) after the callback."
_UNSTEADY = "The loss changed while the parameters did not. Change it only in a callback."
_SMALL_CHANGE = "The loss fell by less than tolerance_change."
_STOPPED = "The callback raised StopIteration."

Problem = TypeVar("Problem")


@dataclass(frozen=True)
class Result:
    """Where a run has got to. `message` says why it stopped, and is empty while it goes on.

    With `has_aux`, `aux` is the function's extra value at the same parameters as `loss`.
    """

    loss: float
    iterations: int
    evaluations: int
    message: str = ""
    aux: Any = field(default=None, compare=False)


class Ranks:
    """The processes of one run, which may be this one alone."""

    def __init__(self, peers: Peers | None, has_callback: bool) -> None:
        self.peers = peers
        #: Whether any process has a callback. Those without one learn of it in `mean`.
        self.have_callback = has_callback

    def mean(self, values: Array) -> Array:
        """Return the mean of a vector over the processes, each weighted by its rows."""
        if self.peers is None:
            return values
        share = np.zeros(values.size + 1)
        # The mean of no rows is NaN, and must count for nothing.
        if self.peers.weight:
            np.multiply(values, self.peers.weight, out=share[:-1], dtype=float)
        share[-1] = self.have_callback
        totals = self.peers.total(share)
        self.have_callback = bool(totals[-1])
        return totals[:-1]

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether some process has it set."""
        counts = self.peers.total(np.array(flags, float)) if self.peers else flags
        return list(map(bool, counts))


class Descent:
    """The iterations on a function while nothing else changes it, or the parameters."""

    unknowns: Unknowns
    evaluator: Evaluator
    #: The last completed iteration.
    x: Array
    loss: float
    aux: Any
    #: Whether an iteration can start from there.
    finite: bool
    evaluations: int

    def iterate(self, tolerance_grad: float) -> str:
        """Go to a lower point, or say why not. The parameters may be left at a trial point."""
        raise NotImplementedError

    def loss_now(self) -> float:
        """Evaluate the loss at the parameters' present values."""
        raise NotImplementedError

    def is_current(self) -> bool:
        """Whether the function is known to be as it was at the last iteration."""
        return False


@lacks(
    {
        "clear_grad minimize step zero_grad": (
            "Use run(loss_fn, max_iter=...), with a function that only returns the loss."
        )
    }
)
class Minimizer(HasPeers, Generic[Problem]):
    """Iterates on a function that it evaluates itself, and keeps what it learns for the next run.

    A `Problem` is that function, compiled for the parameters that can move.
    """

    _kind: ClassVar[str]

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._names = named_parameters(self._kind, params)
        self.params = list(self._names)
        #: The parameters in the order of the vectors, which is that of the state loaded last.
        self._ordered = list(self.params)
        #: Which of those the kept state is for.
        self._moving = [False] * len(self.params)
        self._problem: tuple[UserFunction, Problem] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_problem": None}

    def _reset(self, free: list[Tensor]) -> None:
        """Forget what was learnt, since other parameters move now."""
        raise NotImplementedError

    def _new_problem(self, function: UserFunction, free: list[Tensor]) -> Problem:
        raise NotImplementedError

    def _new_descent(self, problem: Problem, args: Sequence[Any], ranks: Ranks) -> Descent:
        raise NotImplementedError

    def _start(self, function: UserFunction, args: Sequence[Any], ranks: Ranks) -> Descent:
        free = [parameter for parameter in self._ordered if parameter.requires_grad]
        if not any(parameter.size for parameter in free):
            raise ValueError(
                f"{self._kind}: every parameter has stop_gradient=True, so none can move."
            )
        if (moving := self._may_move()) != self._moving:
            self._reset(free)
            self._moving, self._problem = moving, None
        if self._problem is None or self._problem[0] != function:
            self._problem = function, self._new_problem(function, free)
        return self._new_descent(self._problem[1], args, ranks)

    def _may_move(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._ordered]

    def _run(
        self,
        function: UserFunction,
        args: Sequence[Any],
        max_iter: int,
        callback: Callable[[Result], Any] | None,
        tolerance_grad: float,
        tolerance_change: float,
    ) -> Result:
        name = self._kind
        if recorder.get():
            raise RuntimeError(f"{name}.run compiles the loss itself. Call it outside gd.jit.")
        if not callable(function.call):
            got = type(function.call).__name__
            raise TypeError(f"{name}.run: expected the function to minimise, got {got}.")
        if not max_iter >= 0:
            raise ValueError(f"{name}: max_iter must be at least 0, got {max_iter}.")
        in_range(name, "tolerance_grad", tolerance_grad)
        in_range(name, "tolerance_change", tolerance_change)
        ranks = Ranks(self._peers, callback is not None)
        descent = self._start(function, args, ranks)
        loss, aux, iterations, earlier = descent.loss, descent.aux, 0, 0
        message = "" if descent.finite else BAD_START
        while not message and iterations < max_iter:
            before, message = loss, _iterate(descent, tolerance_grad)
            if message:
                break
            loss, aux, iterations = descent.loss, descent.aux, iterations + 1
            if before - loss < tolerance_change:
                message = _SMALL_CHANGE
            if not ranks.have_callback:
                continue
            progress = Result(loss, iterations, earlier + descent.evaluations, "", aux)
            stop, moved, changed = self._call_back(callback, progress, descent, ranks)
            if changed:
                earlier += descent.evaluations
                descent = self._start(function, args, ranks)
                if descent.finite or moved:
                    loss, aux = descent.loss, descent.aux
                message = message if descent.finite else _SPOILED
            message = _STOPPED if stop else message
        result = Result(loss, iterations, earlier + descent.evaluations, message or _MAX_ITER, aux)
        if obstacle := descent.evaluator.obstacle:
            return replace(result, message=f"{result.message} It ran uncompiled: {obstacle}")
        return result

    def _call_back(
        self,
        callback: Callable[[Result], Any] | None,
        progress: Result,
        descent: Descent,
        ranks: Ranks,
    ) -> list[bool]:
        """Return whether to stop, whether the parameters moved, and whether anything changed."""
        stop, problem = False, self._problem
        try:
            if callback:
                callback(progress)
        except StopIteration:
            stop = True
        moved = not np.array_equal(descent.unknowns.position(len(descent.x)), descent.x)
        changed = moved or self._problem is not problem or self._may_move() != self._moving
        return ranks.any(stop, moved, changed or not descent.is_current())

    def _heading(self) -> dict[str, Any]:
        """Return the part of a state that says what it is for."""
        return saved.heading(self._kind) | {
            "params": saved.identities({p: self._names[p] for p in self._ordered}),
            "shapes": [parameter.shape for parameter in self._ordered],
            "moving": list(self._moving),
        }

    def _checked_order(self, state: Any, rest: Mapping[str, Any]) -> tuple[list[Tensor], int]:
        """Return the parameters in the order of `state`, and the number of its unknowns.

        Beyond its heading, `state` must have the layout of `rest`.
        """
        kind, blanks = self._kind, [None] * len(self.params)
        layout = saved.heading(kind) | {"params": None, "shapes": blanks, "moving": blanks}
        saved.check_layout(kind, state, layout | dict(rest))
        ordered = saved.in_saved_order(kind, state["params"], self._names)
        if problems := [
            f"parameter {self._names[parameter] or index} has the shape {shape}, not "
            f"{parameter.shape}"
            for index, parameter in enumerate(ordered)
            if (shape := state["shapes"][index]) not in (parameter.shape, list(parameter.shape))
        ]:
            raise saved.refusal(kind, *problems)
        moving = itertools.compress(ordered, state["moving"])
        return ordered, sum(map(count, moving))

    def _take_order(self, ordered: list[Tensor], moving: Sequence[Any]) -> None:
        flags = [bool(flag) for flag in moving]
        same = flags == self._moving and all(map(operator.is_, ordered, self._ordered))
        # The tuple is a new object, which tells a run under way that its state was replaced.
        self._problem = (self._problem[0], self._problem[1]) if self._problem and same else None
        self._ordered, self._moving = ordered, flags


def _iterate(descent: Descent, tolerance_grad: float) -> str:
    """Take one iteration. However it ends, the parameters are those of a completed one."""
    # Not `finally`, which Ctrl-C could interrupt.
    try:
        message = descent.iterate(tolerance_grad)
        descent.unknowns.move_to(descent.x)
    except BaseException:
        descent.unknowns.move_to(descent.x)
        raise
    return (
        _UNSTEADY
        if message == NO_PROGRESS and differ(descent.loss, descent.loss_now())
        else message
    )
