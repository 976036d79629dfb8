"""`minimize`, by Newton's method with conjugate gradients, a trust region and a line search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Function
from gradatim.func.closures import Closure
from gradatim.solvers._equations import (
    Equation,
    Tolerance,
    backtracked,
    has_converged,
    iterated,
    required,
)
from gradatim.solvers._krylov import usual_steps
from gradatim.solvers._vectors import (
    Map,
    Packing,
    eps,
    finite,
    generic,
    largest,
    real_number,
    tiny,
    with_args,
)


def minimize(
    f: Function,
    x0: Any,
    args: Sequence[Any] = (),
    rtol: Any = 1e-10,
    atol: Any = 1e-12,
    max_steps: int = 100,
    solver: Function | None = None,
) -> Any:
    """Return an `x` at which the scalar `f(x, *args)` has a local minimum.

    The arguments are those of `root`. The derivatives follow from the gradient being zero.

    >>> def best(a):
    ...     return gd.solvers.minimize(lambda x: gd.exp(x) - a * x, 0.0)
    >>> [round(x.item(), 6) for x in gd.func.value_and_grad(best)(2.0)]
    [0.693147, 0.5]
    """
    layout, given = Packing("minimize", "x0", x0), with_args("minimize", f, args)

    def function(x: Tensor) -> Tensor:
        return real_number("minimize", "f", given(layout.unpack(x)), "Sum it, or use vmap.")

    return _MINIMUM.solved(layout, function, x0, args, (rtol, atol, max_steps), solver)


def _gradient(f: Closure) -> Map:
    return func.grad(f.result())


class _Carry(NamedTuple):
    x: Tensor
    #: The bound on the next step, and the size of the last, relative to `x` or else to 1.
    radius: Tensor
    previous: Tensor


def _descent(
    equation: Equation, f: Closure, x0: Tensor, tolerance: Tolerance, limit: Tensor
) -> Tensor:
    g = equation.residual(f)

    def advance(carry: _Carry) -> tuple[_Carry, Tensor, Tensor]:
        x, radius, previous = carry
        (value,), (gradient, hessian) = f(x), func.linearize(g, x)
        model = _Model(hessian, x, is_scaled=x.size <= equation.most_dense)
        scale = gd.maximum(abs(x), 1)
        step, is_newton, _, _ = model.solve(-gradient, radius * scale)
        is_settled = has_converged(g, lambda b: model.solve(b, gd.inf).step, x, step, tolerance)
        is_settled = is_newton & is_settled
        # Along a flat direction, the rounding of the gradient makes steps that never shrink.
        is_noise = gd.all(abs(gradient) <= model.rounding) & (largest(step / scale) > previous / 2)
        is_stationary = is_settled | is_noise | gd.all(gradient == 0)
        step = gd.where(is_stationary & ~is_settled, 0, step)

        def escape() -> tuple[Tensor, Tensor]:
            """By symmetry, the gradient may never have pointed off a saddle."""
            *_, direction, bend = model.solve(gd.asarray(generic(x)) / model.units, gd.inf)
            is_saddle = bend < -(eps(x) ** 0.5)
            return gd.where(is_saddle, direction / largest(direction / scale), step), is_saddle

        step, is_saddle = func.cond(is_stationary, escape, lambda: (step, gd.asarray(False)))
        descent, rounding = gd.sum(step * gradient), 16 * eps(x) * abs(value)
        # Where the values can't tell, the gradient will.
        is_close = is_newton & (largest(step / tolerance.loose_scale(x)) <= 1)

        def accepts(fraction: Tensor) -> Tensor:
            gain = value - f(x + fraction * step)[0]
            is_enough = is_close | (gain >= -1e-4 * fraction * descent - rounding)
            return gd.logical_and(gd.isfinite(gain), gd.where(is_saddle, gain > 0, is_enough))

        converged = is_stationary & ~is_saddle & gd.isfinite(value)
        fraction = backtracked(accepts, x, skip=converged)
        taken = fraction * largest(step / scale)
        radius = gd.where(fraction == 1, gd.maximum(radius, 4 * taken), 2 * taken)
        x = gd.where(fraction > 0, x + fraction * step, x)
        return _Carry(x, radius, taken), converged, fraction == 0

    one = gd.ones((), dtype=x0.dtype)
    search = iterated(advance, _Carry(x0, one, one), limit)
    search = search._replace(x=search.x.x)
    causes = "f may not be finite or smooth there, or it may have no minimum."
    return required(equation.name, search, "gradient", g(search.x), causes)


class _Truncated(NamedTuple):
    step: Tensor
    #: Whether neither the radius nor a negative curvature cut it short.
    is_whole: Tensor
    #: The last direction, and the curvature along it as a fraction of the largest.
    direction: Tensor
    bend: Tensor


class _Model:
    """The Hessian at a point. If it `is_scaled`, the units of the unknowns don't matter."""

    def __init__(self, hessian: Map, x: Tensor, is_scaled: bool) -> None:
        self._hessian, self.units = hessian, gd.ones_like(x)
        #: How much the gradient changes with the last bits of `x`.
        self.rounding = gd.zeros_like(x)
        if is_scaled:
            places = gd.arange(x.size)

            def row(_: None, index: Tensor) -> tuple[None, tuple[Tensor, Tensor]]:
                axis = (places == index).astype(x.dtype)
                sizes = abs(hessian(axis))
                return None, (gd.sum(sizes * axis), gd.sum(sizes * abs(x)))

            _, (diagonal, bound) = func.scan(row, None, places)
            units, self.rounding = gd.rsqrt(diagonal), 4 * eps(x) * finite(bound)
            self.units = gd.where(gd.isfinite(units) & (units > 0), units, 1)

    def solve(self, b: Tensor, radius: Any) -> _Truncated:
        """Take conjugate gradients, as far as the curvature is positive and the radius allows."""
        b = self.units * b
        size = largest(b) + tiny(b)
        b, radius = b / size, radius / self.units / size
        target, flat = gd.sum(b * b) * eps(b) ** 1.25, 16 * eps(b)

        def step(carry: Any) -> Any:
            x, r, direction, square, most, _, _, steps = carry
            product = self.units * self._hessian(self.units * direction)
            bend = gd.sum(direction * product)
            curvature = bend / gd.sum(direction * direction)
            most = gd.maximum(most, abs(curvature))
            # If it is negative, Newton's step leads uphill. One as long leads off the saddle.
            is_flat = (abs(curvature) <= flat * most) & (steps > 0)
            wanted = gd.where(is_flat, 0, square / abs(bend))
            room = gd.min((radius - gd.sign(direction) * x) / abs(direction))
            is_whole = is_flat | ((curvature > 0) & (wanted <= room))
            fraction = gd.minimum(wanted, room)
            r = r - fraction * product
            new = gd.where(is_whole & ~is_flat, gd.sum(r * r), 0)
            following = gd.where(new > 0, r + new / square * direction, direction)
            x = x + fraction * direction
            return x, r, following, new, most, curvature, is_whole, steps + 1

        zero, yes = gd.zeros_like(size), gd.asarray(True)
        x, _, direction, _, most, curvature, is_whole, _ = func.while_loop(
            lambda carry: (carry[3] > target) & (carry[-1] < usual_steps(b)),
            step,
            (gd.zeros_like(b), b, b, gd.sum(b * b), zero, zero, yes, gd.asarray(0)),
        )
        return _Truncated(x * size * self.units, is_whole, direction * self.units, curvature / most)


_MINIMUM = Equation("minimize", _gradient, _descent, most_dense=1024, krylov="cg")
