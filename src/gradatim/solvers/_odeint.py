"""`odeint`: a scan over the output times, with a loop of steps inside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Function
from gradatim.func.closures import Algorithm, Closure, Derivative, checked, per_order
from gradatim.ir import array_type
from gradatim.solvers._methods import METHODS, Point
from gradatim.solvers._problem import Problem
from gradatim.solvers._stepping import NOT_FINITE, State, Stepper
from gradatim.solvers._vectors import with_args


def odeint(
    f: Function,
    y0: Any,
    t: Any,
    args: Sequence[Any] = (),
    method: str = "dopri5",
    rtol: Any = 1e-6,
    atol: Any = 1e-9,
    step_size: Any = None,
    max_steps: int = 100_000,
) -> Any:
    """Solve y′ = `f(t, y, *args)` from `y0` at `t[0]`, and stack the states at the times `t`.

    `method` is "dopri5", "rodas4" for a stiff equation, or "rk4" with fixed steps: `step_size`, or
    those of `t`. The other two take no step longer than `step_size`.

    >>> def final(k):
    ...     return gd.solvers.odeint(lambda t, y: -k * y, 1.0, [0.0, 1.0])[-1]
    >>> [round(x.item(), 5) for x in gd.func.value_and_grad(final)(1.0)]
    [0.36788, -0.36788]
    """
    problem = Problem("odeint", y0, method, t)
    (times,), layout = problem.times, problem.layout
    if times.ndim != 1 or times.shape[0] == 0:
        raise ValueError(
            f"odeint: t must be a vector of times, the first of which is the start. Got the shape "
            f"{times.shape}. For an end time alone, write [0, end]."
        )
    closure = problem.closure(with_args("odeint", f, args))
    settings = problem.settings(rtol, atol, step_size, max_steps)
    if times.shape[0] == 1:
        return layout.unpack(problem.y0[None])
    if method == "rk4" and step_size is None:
        later = _on_the_grid(closure, problem.y0, times)
    else:
        operands = [problem.y0, times[0], times[1:], *settings]
        type = array_type((times.shape[0] - 1, *layout.type.shape), layout.dtype)
        (later,) = per_order("odeint", Algorithm(_integrate, (method,)), closure, operands, [type])
    return layout.unpack(gd.concat([problem.y0[None], later]))


def _integrate(
    method: str,
    derivative: Derivative,
    f: Closure,
    y0: Tensor,
    t0: Tensor,
    times: Tensor,
    *settings: Tensor,
) -> list[Tensor]:
    time_order = derivative.order * derivative.moving[len(f.captured) + 2]
    stepper = Stepper(method, derivative, time_order, f, y0, t0, times[-1], settings)
    wrong, culprit = _disorder(gd.concat([t0[None], times]))

    def output(state: State, time: Tensor) -> tuple[State, Tensor]:
        target = time.detach()
        state = func.while_loop(
            lambda state: stepper.goes_on(state, target) & ~wrong,
            lambda state: stepper.judged(*stepper.attempt(state)),
            state,
        )
        # Even after a failure, f must not be called outside the interval.
        inside = gd.where(wrong, stepper.t0, target)
        return state, stepper.around(state, inside)(time - target)

    state, ys = func.scan(output, stepper.first(), times)
    ys = stepper.finished("odeint", ys, state, wrong | (state.reached == stepper.t1))
    return [checked(ys, wrong, _DISORDER, culprit)]


_DISORDER = "odeint: the times must be finite, and all rise or all fall. {} is out of place."


def _disorder(times: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether some time is out of order, and the least that is."""
    times = times.detach()
    gaps = (times[1:] - times[:-1]) * gd.where(times[-1] < times[0], -1, 1)
    wrong = ~((gaps >= 0) & gd.isfinite(gaps))
    return gd.any(wrong), gd.min(gd.where(wrong, times[1:], gd.inf))


def _on_the_grid(f: Closure, y0: Tensor, times: Tensor) -> Tensor:
    """Take one step of RK4 between each two times. The derivatives are those of these steps."""
    field = f.result()

    def step(y: Tensor, ends: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        y = METHODS["rk4"].step(field, *ends, Point(y, field(ends[0], y))).point.y
        return y, y

    _, ys = func.scan(step, y0, (times[:-1], times[1:]))
    # Each step adds to the state, so what is not finite stays so.
    good = gd.all(gd.isfinite(ys), axis=1)
    last = gd.max(gd.where(good, abs(times[1:] - times[0]), 0))
    last = times[0] + gd.sign(times[-1] - times[0]) * last
    wrong, culprit = _disorder(times)
    ys = checked(ys, ~good[-1] & ~wrong, f"odeint: {NOT_FINITE}", last)
    return checked(ys, wrong, _DISORDER, culprit)
