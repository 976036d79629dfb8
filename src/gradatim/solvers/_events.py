"""`odeint_event`: step until a function of the state changes its sign."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Function
from gradatim.func.closures import Algorithm, Closure, Derivative, per_order
from gradatim.solvers._methods import METHODS
from gradatim.solvers._problem import Problem
from gradatim.solvers._stepping import State, Stepper
from gradatim.solvers._vectors import eps, real_number, select, tiny, with_args

#: The event function is looked at this often in each step, so that it can't cross twice unseen.
_SAMPLES = 4


def odeint_event(
    f: Function,
    y0: Any,
    t0: Any,
    t1: Any,
    event: Function,
    args: Sequence[Any] = (),
    method: str = "dopri5",
    rtol: Any = 1e-6,
    atol: Any = 1e-9,
    step_size: Any = None,
    max_steps: int = 100_000,
) -> tuple[Tensor, Any]:
    """Return `(time, state)` at the first change of sign of `event(t, y, *args)`, or else at `t1`.

    A zero at `t0` doesn't count. The other arguments are those of `odeint`.

    >>> def landing(height):
    ...     fall = lambda t, y: (y[1], -1.0)
    ...     return gd.solvers.odeint_event(fall, (height, 0.0), 0.0, 10.0, lambda t, y: y[0])[0]
    >>> [round(x.item(), 6) for x in gd.func.taylor(landing, 2.0, 2)]
    [2.0, 0.5, -0.125]
    """
    name = "odeint_event"
    problem, level = Problem(name, y0, method, t0, t1), with_args(name, event, args)
    if any(t.ndim for t in problem.times):
        raise ValueError(f"{name}: t0 and t1 must be one time each. For several, use vmap.")
    if not METHODS[method].power and step_size is None:
        raise ValueError(f"{name}: method={method!r} takes fixed steps, so it needs a step_size.")

    def scalar(t: Tensor, y: Any) -> Tensor:
        remedy = "It must change its sign: write a - b for a < b, and take gd.min of several."
        return real_number(name, "event", level(t, y), remedy).astype(t.dtype)

    closure = problem.closure(with_args(name, f, args), scalar)
    operands = [problem.y0, *problem.times, *problem.settings(rtol, atol, step_size, max_steps)]
    types = [problem.times[0]._type, problem.layout.type]
    time, y = per_order(name, Algorithm(_until_event, (method,)), closure, operands, types)
    return time, problem.layout.unpack(y)


class _Watch(NamedTuple):
    #: That of the event function so far, or zero while it has had none.
    sign: Tensor
    found: Tensor
    #: The times between which it changes, once it is found.
    low: Tensor
    high: Tensor


def _until_event(
    method: str,
    derivative: Derivative,
    f: Closure,
    y0: Tensor,
    t0: Tensor,
    t1: Tensor,
    *settings: Tensor,
) -> list[Tensor]:
    stepper = Stepper(method, derivative, derivative.order, f, y0, t0, t1, settings)

    def level(state: State, t: Tensor) -> Tensor:
        return f(t, state.at(t))[1].detach()

    def advance(carry: tuple[State, _Watch]) -> tuple[State, _Watch]:
        tried, ratio = stepper.attempt(carry[0])
        watch, roughness = _sampled(carry[1], tried, level)
        # A jump looks rough however short the step.
        elapsed = gd.maximum(abs(tried.end), abs(tried.end - stepper.t0))
        is_short = abs(tried.end - tried.start) <= eps(t0) ** 0.5 * elapsed
        roughness = gd.where(is_short & ~gd.isnan(roughness), 0, roughness)
        state = stepper.judged(tried, gd.maximum(ratio, roughness * roughness))
        return state, select(state.accepted, watch, carry[1])

    first = stepper.first()
    # A restart from an event is within rounding of it, on either side. So look just past the start.
    nudge = gd.minimum(32 * eps(t0) * abs(stepper.t0), abs(stepper.t1 - stepper.t0) / 2)
    (y, slope), nudge = first.before[0], stepper.direction * nudge
    sign = gd.sign(f(stepper.t0 + nudge, y + nudge.astype(y.dtype) * slope)[1]).detach()
    state, watch = func.while_loop(
        lambda carry: stepper.goes_on(carry[0], stepper.t1) & ~carry[1].found,
        advance,
        (first, _Watch(sign, gd.asarray(False), stepper.t0, stepper.t0)),
    )
    done = watch.found | (state.reached == stepper.t1)
    time = _bisected(watch, lambda t: level(state, t))
    time = gd.where(watch.found, time, state.reached)

    near = stepper.around(state, time)
    shift = _shift(
        lambda delta: f(time + delta, near(delta))[1], watch.found, time, derivative.order
    )
    shift = gd.where(watch.found, shift, t1 - gd.where(watch.found, 0, stepper.t1))
    return [stepper.finished("odeint_event", x, state, done) for x in (time + shift, near(shift))]


def _sampled(
    watch: _Watch, step: State, level: Callable[[State, Tensor], Tensor]
) -> tuple[_Watch, Tensor]:
    """Look for a change of sign in a step. Also return how rough the samples are before it.

    A parabola through three samples leaves their range by at most an eighth of their second
    difference. At a roughness of 1, that is half of the distance to zero.
    """
    span = step.end - step.start
    times = [*[step.start + index / _SAMPLES * span for index in range(_SAMPLES)], step.end]
    values, roughness = [level(step, t) for t in times], gd.zeros_like(span)
    for index, (low, high) in enumerate(itertools.pairwise(times), 1):
        value = values[index]
        crosses = (watch.sign != 0) & (watch.sign * value <= 0)
        roughness = gd.where(~watch.found & gd.isnan(value), gd.nan, roughness)
        if index > 1:
            a, b = values[index - 2 : index]
            room = gd.minimum(gd.minimum(watch.sign * a, watch.sign * b), watch.sign * value)
            rough = abs(a - 2 * b + value) / (4 * room + tiny(room))
            roughness = gd.maximum(roughness, gd.where(~watch.found & (room > 0), rough, 0))
        sign = gd.where(watch.sign == 0, gd.sign(value), watch.sign)
        watch = select(watch.found, watch, _Watch(sign, crosses, low, high))
    return watch, roughness


def _bisected(watch: _Watch, level: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the last time, to the last bit, at which the event function has its old sign."""

    def middle(ends: tuple[Tensor, Tensor]) -> Tensor:
        return ends[0] + (ends[1] - ends[0]) / 2

    def halve(ends: tuple[Tensor, Tensor]) -> Any:
        t = middle(ends)
        return select(watch.sign * level(t) > 0, (t, ends[1]), (ends[0], t))

    def is_wide(ends: tuple[Tensor, Tensor]) -> Tensor:
        return watch.found & (middle(ends) != ends[0]) & (middle(ends) != ends[1])

    low: Tensor = func.while_loop(is_wide, halve, (watch.low, watch.high))[0]
    return low.detach()


def _shift(level: Callable[[Tensor], Tensor], found: Tensor, like: Tensor, order: int) -> Tensor:
    """Return a zero with the derivatives of the shift in time that keeps `level` unchanged.

    Each step of the chord method makes one more order right.
    """
    shift = gd.zeros_like(like)
    if order:
        value, rate = func.stop_gradient(func.jvp(level, (shift,), (gd.ones_like(shift),)))
        for _ in range(order):
            shift = gd.where(found, shift - (level(shift) - value) / rate, 0)
    return shift
