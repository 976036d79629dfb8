"""`root` and `fixed_point`, by Newton's method with damping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
from gradatim.solvers._vectors import Map, Packing, largest, length, with_args

#: A fraction of Newton's step that is so small that another direction is tried too.
_POOR = 0.01


def root(
    f: Function,
    x0: Any,
    args: Sequence[Any] = (),
    rtol: Any = 1e-10,
    atol: Any = 1e-12,
    max_steps: int = 100,
    solver: Function | None = None,
) -> Any:
    """Return the `x` with `f(x, *args) = 0`, by damped Newton from `x0` or by `solver(x0, *args)`.

    The tolerances are on `x`. Its derivatives follow from the equation, whatever solved it.

    >>> def square_root(a):
    ...     return gd.solvers.root(lambda x: x * x - a, 2.0)
    >>> [x.item() for x in gd.func.taylor(square_root, 4.0, 2)]
    [2.0, 0.25, -0.03125]
    """
    layout, given = Packing("root", "x0", x0), with_args("root", f, args)

    def function(x: Tensor) -> Tensor:
        value = given(layout.unpack(x))
        own = Packing("root", "the result of f", value)
        if own.type.shape != x.shape:
            raise ValueError(
                f"root: f gives {own.type.size} real equations for {x.size} real unknowns. There "
                "must be as many. For least squares, use minimize."
            )
        return own.pack(value).astype(x.dtype)

    return _ROOT.solved(layout, function, x0, args, (rtol, atol, max_steps), solver)


def fixed_point(
    f: Function,
    x0: Any,
    args: Sequence[Any] = (),
    rtol: Any = 1e-10,
    atol: Any = 1e-12,
    max_steps: int = 100,
    solver: Function | None = None,
) -> Any:
    """Return the `x` with `f(x, *args) = x`. The arguments are those of `root`.

    It repeats `x = f(x)` up to `max_steps` times, and Newton's method finishes from there.

    >>> round(gd.solvers.fixed_point(gd.cos, 1.0).item(), 9)
    0.739085133
    """
    layout, given = Packing("fixed_point", "x0", x0), with_args("fixed_point", f, args)

    def function(x: Tensor) -> Tensor:
        return layout.pack(given(layout.unpack(x)), "the result of f")

    return _FIXED_POINT.solved(layout, function, x0, args, (rtol, atol, max_steps), solver)


def _newton(
    equation: Equation, f: Closure, x0: Tensor, tolerance: Tolerance, limit: Tensor
) -> Tensor:
    g = equation.residual(f)

    def advance(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        solve, residual = equation.inverse(f, x), g(x)
        is_exact = gd.all(residual == 0)
        step = gd.where(is_exact, 0, -solve(residual))
        converged = is_exact | has_converged(g, solve, x, step, tolerance)

        def accepts(fraction: Tensor) -> Tensor:
            """Deuflhard's test, which the scales of the equations don't change."""
            following, unit = solve(g(x + fraction * step)), largest(step)
            loose = tolerance.loose_scale(x)
            # Near the end, the rounding of large entries may hide the progress of small ones.
            is_finishing = largest(following / loose) < gd.minimum(largest(step / loose), 1)
            shrinks = length(following / unit) < (1 - fraction / 4) * length(step / unit)
            return shrinks | is_finishing

        is_usable = gd.all(gd.isfinite(step))
        fraction = backtracked(accepts, x, skip=converged | ~is_usable)
        fraction = gd.where(is_usable, fraction, 0)
        newton = gd.where(fraction > 0, x + fraction * step, x)
        # Newton's direction is of little use where the Jacobian is nearly singular.
        y = func.cond(fraction < _POOR, lambda: _better(g, x, newton), lambda: newton)
        return y, converged, (fraction == 0) & gd.all(y == x)

    search = iterated(advance, x0, limit)
    causes = "The Jacobian may be singular or not finite there, or there may be no solution nearby."
    return required(equation.name, search, "residual", g(search.x), causes)


def _better(g: Map, x: Tensor, newton: Tensor) -> Tensor:
    """Return a step down the gradient of the residual's length, if that beats `newton`."""
    unit = largest(g(x))
    residual, pull_back = func.vjp(lambda x: g(x) / unit, x)
    (slope,) = pull_back(residual)
    # The linear model would reach zero there.
    step, rival = -((length(residual) / length(slope)) ** 2) * slope, length(g(newton) / unit)
    fraction = backtracked(lambda s: length(g(x + s * step) / unit) < rival, x, gd.asarray(False))
    return gd.where(fraction > 0, x + fraction * step, newton)


def _iteration(
    equation: Equation, f: Closure, x0: Tensor, tolerance: Tolerance, limit: Tensor
) -> Tensor:
    """Plain iteration finds the fixed point that attracts `x0`, which Newton's method may not."""

    def advance(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (y,) = f(x)
        change = largest((y - x) / tolerance.scale(x))
        return y, change <= 1, gd.isnan(change)

    x, g = iterated(advance, x0, limit).x, equation.residual(f)
    start = gd.where(largest(g(x)) < largest(g(x0)), x, x0)
    return _newton(equation, f, start, tolerance, limit)


def _change(f: Closure) -> Map:
    return lambda x: f(x)[0] - x


_ROOT = Equation("root", Closure.result, _newton, most_dense=4096, krylov="gmres")
# GMRES does at least as well on a contraction as iterating does.
_FIXED_POINT = Equation("fixed_point", _change, _iteration, most_dense=256, krylov="gmres")
