"""Step control, dense output and the derivatives for times, for `odeint` and `odeint_event`.

No derivative passes through the choice of the steps, or through a time at which one is read. A
time that moves by δ gets its derivatives from the equation, as a Taylor series in δ.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.func.closures import Closure, Derivative, checked
from gradatim.solvers._methods import METHODS, Field, Point, TrialStep, interpolate, resolvent
from gradatim.solvers._probes import Probes
from gradatim.solvers._vectors import (
    eps,
    finite,
    generic,
    largest,
    select,
    tiny,
)

_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0

_SPENT = "max_steps = {} steps reached only t = {} of {}. Raise max_steps, or loosen rtol and atol."
_FIXED_SPENT = "max_steps = {} steps reached only t = {} of {}. Raise max_steps or step_size."
_STALLED = (
    "the step size fell to nothing at t = {}. The solution may blow up there, or f may not be "
    "finite. Check f, or stop earlier. In float32, try float64."
)
NOT_FINITE = (
    "the solution is no longer finite after t = {}. Check f, take shorter steps, or use "
    "method='dopri5', or 'rodas4' if the equation is stiff."
)


def change(f: Field, t: Tensor, y: Tensor, order: int) -> Callable[[Tensor], Tensor]:
    """Return the change in the solution through (t, y), as a series in the time since."""
    terms, term = [], f
    for index in range(order):
        # A solution such as t^1.5 has no second derivative at 0, which mustn't spoil the others.
        terms.append(finite(term(t, y)) if index else term(t, y))
        term = functools.partial(_along, f, term)

    def at(elapsed: Tensor) -> Tensor:
        elapsed, total = elapsed.astype(y.dtype), gd.zeros_like(y)
        for index, coefficient in reversed(list(enumerate(terms, 1))):
            total = elapsed / index * (coefficient + total)
        return total

    return at


def _along(f: Field, g: Field, t: Tensor, y: Tensor) -> Tensor:
    """Return the rate of change of `g` along the solutions of `f`."""
    rate: Tensor = func.jvp(g, (t, y), (gd.ones_like(t), f(t, y)))[1]
    return rate


class State(NamedTuple):
    """The latest attempt at a step, from `start` to `end`.

    The next one chooses where to begin. So the backward pass reads `accepted` as a stored value,
    and doesn't compute the probes again.
    """

    start: Tensor
    end: Tensor
    #: At either end: the point, and then its probes of each order.
    before: list[Point]
    after: list[Point]
    dense: list[Tensor]
    accepted: Tensor
    #: The size of the next attempt, and the number so far.
    size: Tensor
    count: Tensor  # type: ignore[assignment]

    @property
    def reached(self) -> Tensor:
        return gd.where(self.accepted, self.end, self.start)

    def at(self, t: Tensor) -> Tensor:
        """Return the solution at a time within the step."""
        span = self.end - self.start
        s = (t - self.start) / gd.where(span == 0, 1, span)
        y = self.before[0].y
        return interpolate(y, self.after[0].y, self.dense, s.astype(y.dtype))


class Stepper:
    """Steps from `t0` toward `t1`. The `derivative` flags what `f` captures, `y0` and `t0`.

    `time_order` is that of the derivatives for the times at which the solution is read.
    """

    def __init__(
        self,
        method: str,
        derivative: Derivative,
        time_order: int,
        f: Closure,
        y0: Tensor,
        t0: Tensor,
        t1: Tensor,
        settings: Sequence[Tensor],
    ) -> None:
        self._method, self._f, self._time_order = METHODS[method], f, time_order
        rtol, self._atol, self._longest, self._limit = (x.detach() for x in settings)
        self._rtol = gd.maximum(rtol, 4 * eps(y0))
        if self._method.is_stiff and time_order:
            # These come from a cubic, each of whose derivatives is less accurate by a power of h.
            power = 4 / (4 - min(time_order, 2))
            factor = gd.minimum(gd.maximum(self._rtol**power / 10, 1000 * eps(y0)) / self._rtol, 1)
            self._rtol, self._atol = factor * self._rtol, factor * self._atol
        self.t0, self.t1 = t0.detach(), t1.detach()
        self.direction = gd.where(self.t1 < self.t0, -1, gd.ones_like(self.t0))
        self._inputs = [*f.captured, y0, t0]
        self._start_order = derivative.order * derivative.moving[len(f.captured) + 1]
        order = derivative.order if self._method.power else 0
        if order and not f.has_forward_mode:
            raise TypeError(
                f"method={method!r} controls the error of a derivative in forward mode, which a "
                "custom_vjp in f doesn't have. Use gd.func.custom_jvp there, or method='rk4'."
            )
        room = f.copies_in_registers if order else 0
        self._probes = Probes(self._inputs, derivative.moving, order, room, self._response)

    def _response(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return f at the start, times the least time for which it acts before y adapts."""
        f, y0 = self.field(func.stop_gradient(self._inputs)), self._inputs[-2].detach()
        rate = largest(finite(func.jvp(lambda y: f(self.t0, y), (y0,), (generic(y0),))[1]))
        span = gd.minimum(abs(self.t1 - self.t0), 1).astype(y0.dtype)
        return self.field(inputs)(self.t0, y0) * gd.minimum(span, 1 / rate)

    def field(self, inputs: Sequence[Tensor] = ()) -> Field:
        return Closure(self._f.body, (inputs or self._inputs)[:-2]).result()

    def first(self) -> State:
        """Return a step of no length at the start."""

        def start(inputs: Sequence[Tensor], _: None) -> Point:
            f, (y0, t0) = self.field(inputs), inputs[-2:]
            y = y0
            # Find the state at the fixed time that flows to y0. Each round gains an order.
            for order in range(1, 1 + self._start_order):
                y = y0 - change(f, self.t0, y, order)(t0 - self.t0)
            return Point(y, f(self.t0, y))

        points = [start(self._inputs, None), *self._probes.derivatives(start)]
        dense = [gd.zeros_like(points[0].y)] * self._method.terms
        size = self._first_size(func.stop_gradient(points[0]))
        return State(self.t0, self.t0, points, points, dense, gd.asarray(True), size, gd.asarray(0))

    def _first_size(self, point: Point) -> Tensor:
        """Return a step in which the state changes by a hundredth, or else a very short one."""
        if not self._method.power:
            return self._longest
        scale = self._atol + self._rtol * abs(point.y) + tiny(point.y)
        height, rate = (largest(x / scale).astype(self.t0.dtype) for x in point)
        span = abs(self.t1 - self.t0)
        span = gd.where(gd.isfinite(span), span, 1)
        is_known = (height > 1e-5) & (rate > 0) & gd.isfinite(rate)
        size = gd.where(is_known, 0.01 * gd.minimum(height / rate, span), 1e-6 * span)
        return gd.minimum(gd.maximum(size, 100 * eps(size) * abs(self.t0)), self._longest)

    def is_before(self, a: Tensor, b: Tensor) -> Tensor:
        return gd.less(self.direction * a, self.direction * b)

    def goes_on(self, state: State, target: Tensor) -> Tensor:
        """Whether `target` is still ahead, and another step can be tried."""
        t = state.reached
        can_move = t + self.direction * state.size / 4 != t
        return gd.logical_and(self.is_before(t, target) & can_move, state.count < self._limit)

    def attempt(self, state: State) -> tuple[State, Tensor]:
        """Try a step. Return it, not yet `judged`, and its error over the tolerance."""
        t, before = state.reached, select(state.accepted, state.after, state.before)
        # Rounding must not leave a sliver for one more step.
        is_last = ~self.is_before(t + 1.001 * self.direction * state.size, self.t1)
        end = gd.where(is_last, self.t1, t + self.direction * state.size)

        def advance(inputs: Sequence[Tensor], point: Point) -> TrialStep:
            return self._method.step(self.field(inputs), t, end, point)

        steps = [advance(self._inputs, before[0]), *self._probes.derivatives(advance, before)]
        own, *probes = func.stop_gradient(list(zip(before, steps, strict=True)))
        # An error may be finite though the state has overflowed.
        ratio = gd.where(gd.all(gd.isfinite(own[1].point.y)), 0, gd.full_like(t, math.nan))
        for error in own[1].errors:
            ratio = gd.maximum(ratio, largest(error / self._scale(*own)))
        for point, step in probes:
            # An entry that should be zero has the rounding errors of the largest.
            noise = 10 * eps(point.y) * gd.max(abs(step.point.y), axis=-1, keepdims=True)
            for error in step.errors:
                # A derivative that doesn't exist is no reason to fail.
                relative = finite(error / (self._scale(point, step) + noise))
                ratio = gd.maximum(ratio, largest(relative))
        after = [step.point for step in steps]
        tried = State(
            t, end, before, after, steps[0].dense, state.accepted, state.size, state.count + 1
        )
        return tried, ratio

    def _scale(self, point: Point, step: TrialStep) -> Tensor:
        height = gd.maximum(abs(point.y), abs(step.point.y))
        return gd.add(self._atol + tiny(height), self._rtol * height)

    def judged(self, tried: State, ratio: Tensor) -> State:
        """Accept or reject an attempt, and choose the size of the next."""
        if not self._method.power:
            accepted = ~gd.isnan(ratio)
            return tried._replace(accepted=accepted, size=gd.where(accepted, tried.size, 0))
        factor = _SAFETY * gd.exp(gd.log(ratio + tiny(ratio)) * (-1 / self._method.power))
        factor = gd.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)
        # `accepted` is still that of the attempt before. A step doesn't grow after a rejection.
        factor = gd.minimum(factor, gd.where(tried.accepted, _MOST_FACTOR, gd.ones_like(factor)))
        # A step of a few bits may have been rounded up, and must shrink all the same.
        size = factor * gd.minimum(abs(tried.end - tried.start), tried.size)
        return tried._replace(accepted=ratio <= 1, size=gd.minimum(size, self._longest))

    def around(self, state: State, t: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the solution as a series in the time since `t`, which lies within the step."""
        f, y, order = self.field(), state.at(t), self._time_order
        if not order:
            return lambda _: y
        series = change(self._filtered(state, t, y) if self._method.is_stiff else f, t, y, order)
        return lambda elapsed: y + series(elapsed)

    def _filtered(self, state: State, t: Tensor, y: Tensor) -> Field:
        """Return f, but with the slope of the interpolant for the stiff components.

        f itself would multiply their errors by their rates.
        """
        f, fixed = self.field(), self.field(func.stop_gradient(self._inputs))
        solve = resolvent(fixed, t, y.detach(), (state.end - state.start).astype(y.dtype))

        def filtered(t: Tensor, y: Tensor) -> Tensor:
            slope = f(t, y)
            gap = func.jvp(state.at, (t,), (gd.ones_like(t),))[1] - slope
            for _ in range(self._time_order):
                gap = gap - solve(gap)
            return gd.add(slope, gap)

        return filtered

    def finished(self, name: str, value: Tensor, state: State, done: Tensor) -> Tensor:
        """Return `value`, or raise unless `done`."""
        t, is_spent = state.reached, state.count >= self._limit
        spent, stalled = (_SPENT, _STALLED) if self._method.power else (_FIXED_SPENT, NOT_FINITE)
        if self._method.power and not self._method.is_stiff:
            spent += " If the equation is stiff, use method='rodas4'."
        value = checked(value, ~done & is_spent, f"{name}: {spent}", self._limit, t, self.t1)
        return checked(value, ~done & ~is_spent, f"{name}: {stalled}", t)
