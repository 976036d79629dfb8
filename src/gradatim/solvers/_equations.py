"""What `root`, `fixed_point` and `minimize` share: an equation g(x) = 0, and its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Function
from gradatim.func.closures import Algorithm, Closure, checked, closure_of, implicit
from gradatim.solvers._krylov import Krylov, transpose_of, usual_steps
from gradatim.solvers._vectors import (
    Map,
    Packing,
    eps,
    finite,
    generic,
    largest,
    step_limit,
    tiny,
    with_args,
)

_SHORTEST = 2.0**-60


class Tolerance(NamedTuple):
    rtol: Tensor
    atol: Tensor

    def scale(self, x: Tensor) -> Tensor:
        return self.atol + gd.maximum(self.rtol, 4 * eps(x)) * abs(x) + tiny(x)

    def loose_scale(self, x: Tensor) -> Tensor:
        """Return the most that rounding may be blamed for."""
        floor = 1000 * gd.maximum(self.atol, eps(x) * gd.maximum(largest(x), 1))
        return floor + gd.maximum(self.rtol, eps(x) ** (1 / 3)) * abs(x)


class Equation(NamedTuple):
    """One kind of equation."""

    name: str
    #: Gives g from the user's function.
    residual: Callable[[Closure], Map]
    #: The solver. It takes this equation, the function, the start, the tolerance and the limit.
    search: Callable[[Equation, Closure, Tensor, Tolerance, Tensor], Tensor]
    #: Up to this many unknowns, the Jacobian is formed. Past that, this Krylov method solves.
    most_dense: int
    krylov: str

    def inverse(self, f: Closure, x: Tensor, transposed: bool = False) -> Map:
        """Return the function that solves with the Jacobian at `x`. It gives NaN if it can't."""
        g = self.residual(f)
        if x.size <= self.most_dense:
            jacobian = (func.jacfwd if f.has_forward_mode else func.jacrev)(g)(x)
            # An infinite slope would make any residual look small.
            jacobian = gd.where(gd.isfinite(jacobian), jacobian, gd.nan)
            return lambda b: gd.linalg.solve(jacobian.T if transposed else jacobian, b)
        matvec = func.linearize(g, x)[1]
        solver = Krylov(self.krylov, transpose_of(matvec, x) if transposed else matvec)

        def solve(b: Tensor) -> Tensor:
            v, outcome = solver.solve(b, 1e-12, usual_steps(b))
            return gd.where(outcome.converged, v, gd.nan)

        return solve

    def solved(
        self,
        layout: Packing,
        function: Map,
        x0: Any,
        args: Sequence[Any],
        settings: tuple[Any, Any, int],
        solver: Function | None,
    ) -> Any:
        """Return the solution, nested as `x0`. `function` is the user's, on vectors."""
        name, (rtol, atol, max_steps) = self.name, settings
        closure, start = closure_of(name, lambda x: [function(x)], [layout.type]), layout.pack(x0)
        operands = [start.detach(), layout.tolerance("rtol", rtol), layout.tolerance("atol", atol)]
        if solver is None:
            first, last = Algorithm(_search, (self,)), step_limit(name, max_steps)
        else:
            plain = gd.tree.map(lambda x: x.detach() if isinstance(x, Tensor) else x, args)
            with gd.no_grad():
                found = with_args(name, solver, plain)(layout.unpack(operands[0]))
            first = Algorithm(_verified, (self,))
            last = layout.pack(found, "the result of solver").detach()
        programs = [
            first,
            Algorithm(_residual, (self,)),
            *[Algorithm(_derivative, (self, transposed)) for transposed in (False, True)],
        ]
        return layout.unpack(implicit(name, programs, closure, [*operands, last]))


def _search(
    equation: Equation, f: Closure, x0: Tensor, rtol: Tensor, atol: Tensor, limit: Tensor
) -> list[Tensor]:
    return [equation.search(equation, f, x0, Tolerance(rtol, atol), limit)]


def _verified(
    equation: Equation, f: Closure, x0: Tensor, rtol: Tensor, atol: Tensor, x: Tensor
) -> list[Tensor]:
    """The user's solver has a tolerance of its own, so only a plain failure is refused."""
    g, slack = equation.residual(f), gd.maximum(largest(rtol), 100 * eps(x)) ** 0.5
    residual, change = func.jvp(g, (x,), ((slack * abs(x) + atol) * generic(x),))
    # Each of these may be infinite, as at the edge of a domain.
    allowed = slack * largest(finite(g(x0))) + largest(finite(change))
    message = (
        f"{equation.name}: the result of solver is no solution. Its residual is {{}}, where {{}} "
        "is allowed. Make solver more accurate, or raise rtol or atol."
    )
    return [checked(x, ~(largest(residual) <= allowed), message, largest(residual), allowed)]


def _residual(equation: Equation, f: Closure, *operands: Tensor) -> list[Tensor]:
    return [equation.residual(f)(operands[-1])]


def _derivative(
    equation: Equation, transposed: bool, f: Closure, *operands: Tensor
) -> list[Tensor]:
    x, b = operands[-2:]
    v = equation.inverse(f, x, transposed)(b)
    message = (
        f"{equation.name}: the solution has no derivative that can be found, since the equation's "
        "Jacobian there is singular, nearly so, or not finite. The solution's largest entry is {}. "
        "Remove any freedom that the equation leaves, or add a regularising term."
    )
    # A NaN among the tangents is passed on, as by any operator.
    return [checked(v, gd.all(gd.isfinite(b)) & ~gd.all(gd.isfinite(v)), message, largest(x))]


def has_converged(g: Map, solve: Map, x: Tensor, step: Tensor, tolerance: Tolerance) -> Tensor:
    """Whether `x + step` is the solution, where `step` is Newton's.

    A short step proves nothing by itself, as beside a pole. The next must be shorter still. If it
    isn't, though g is nearly linear over a far longer distance, then rounding allows no better.
    """
    loose = tolerance.loose_scale(x)
    size = largest(step / loose)

    def check() -> Tensor:
        far = 4 / size * step
        points = gd.stack([x + step, x + far])
        following, back = func.vmap(lambda point: -solve(g(point)))(points)
        shrinks = largest(following / loose) <= 0.4 * size
        is_linear = largest((back + far - step) / loose) <= 1
        return gd.where(shrinks, largest(step / tolerance.scale(x)) <= 1, is_linear)

    verdict: Tensor = func.cond(size <= 1, check, lambda: gd.asarray(False))
    return verdict


class Iteration(NamedTuple):
    """The state of an iteration."""

    #: The point, or a nest that holds it.
    x: Any
    steps: Tensor
    converged: Tensor
    #: Whether no step along the latest direction made any progress.
    stuck: Tensor


def iterated(
    advance: Callable[[Any], tuple[Any, Tensor, Tensor]], x0: Any, limit: Tensor
) -> Iteration:
    """Repeat `advance`, which gives the next point, and whether it has converged or is stuck."""

    def step(search: Iteration) -> Iteration:
        x, converged, stuck = advance(search.x)
        return Iteration(x, search.steps + 1, converged, stuck)

    no = gd.asarray(False)
    last: Iteration = func.while_loop(
        lambda s: ~s.converged & ~s.stuck & (s.steps < limit),
        step,
        Iteration(x0, gd.asarray(0), no, no),
    )
    return last


def backtracked(accepts: Callable[[Tensor], Tensor], like: Tensor, skip: Tensor) -> Tensor:
    """Return the first of 1, 1/2, 1/4, ... that it `accepts`, or else zero. With `skip`, one."""

    def halve(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return carry[0] / 2, accepts(carry[0] / 2)

    start = gd.where(skip, 1, gd.full((), 2, dtype=like.dtype)), skip
    fraction, accepted = func.while_loop(lambda c: ~c[1] & (c[0] > _SHORTEST), halve, start)
    return gd.where(accepted, fraction, 0)


def required(name: str, search: Iteration, what: str, residual: Tensor, causes: str) -> Tensor:
    """Return the solution, or raise with the size of `what` is left."""
    failed, numbers = ~search.converged, (search.steps, largest(residual))
    reached = f"after {{}} steps, where the {what} is {{}}"
    message = f"{name}: it is stuck {reached}. {causes} Try another x0, or give a solver."
    x = checked(search.x, failed & search.stuck, message, *numbers)
    message = f"{name}: it hasn't converged {reached}. Raise max_steps, or try another x0."
    return checked(x, failed & ~search.stuck, message, *numbers)
