"""`cg` and `gmres`: linear systems that are known only by their products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Function, check_count
from gradatim.func.closures import Algorithm, Closure, checked, closure_of, implicit
from gradatim.solvers._vectors import (
    Map,
    Packing,
    eps,
    largest,
    length,
    select,
    setting,
    step_limit,
    with_args,
)

#: The steps of GMRES between restarts. A long cycle is cut to fit its basis in so many entries.
_SHORT_CYCLE, _LONG_CYCLE, _BASIS_ENTRIES = 30, 512, 2**20


def cg(
    matvec: Function,
    b: Any,
    x0: Any = None,
    rtol: Any = 1e-10,
    max_steps: int | None = None,
    preconditioner: Function | None = None,
) -> Any:
    """Return the `x` with `matvec(x) = b`, for a Hermitian positive definite `matvec`.

    The residual falls to `rtol` of `b`. `preconditioner(r)` approximates the solution for `r`.

    >>> gd.solvers.cg(lambda x: np.array([1.0, 2.0]) * x, np.ones(2)).numpy().round(9).tolist()
    [1.0, 0.5]
    """
    return _solved("cg", None, matvec, b, x0, rtol, max_steps, preconditioner)


def gmres(
    matvec: Function,
    b: Any,
    x0: Any = None,
    rtol: Any = 1e-10,
    max_steps: int | None = None,
    preconditioner: Function | None = None,
    restart: int | None = None,
) -> Any:
    """Do what `cg` does for any invertible `matvec`. It starts afresh every `restart` steps.

    >>> a = np.array([[0.0, 2.0], [1.0, 0.0]])
    >>> gd.solvers.gmres(lambda x: a @ x, np.ones(2)).numpy().round(9).tolist()
    [1.0, 0.5]
    """
    if restart is not None:
        restart = int(restart)
        check_count("gmres", "restart", restart, 1)
    return _solved("gmres", restart, matvec, b, x0, rtol, max_steps, preconditioner)


def _solved(
    name: str,
    restart: int | None,
    matvec: Function,
    b: Any,
    x0: Any,
    rtol: Any,
    max_steps: int | None,
    preconditioner: Function | None,
) -> Any:
    layout = Packing(name, "b", b)
    maps = {"matvec": matvec, "preconditioner": preconditioner or (lambda r: r)}

    def products(v: Tensor) -> list[Tensor]:
        return [
            layout.pack(with_args(name, f, ())(layout.unpack(v)), f"the result of {what}")
            for what, f in maps.items()
        ]

    right = layout.pack(b)
    guess = gd.zeros_like(right) if x0 is None else layout.pack(x0, "x0").detach()
    limit = step_limit(name, usual_steps(right) if max_steps is None else max_steps)
    operands = [right, guess, setting(name, "rtol", rtol, layout.dtype), limit]
    programs = [
        Algorithm(_solution, (name, restart)),
        Algorithm(_residual),
        *[Algorithm(_derivative, (name, restart, transposed)) for transposed in (False, True)],
    ]
    return layout.unpack(
        implicit(name, programs, closure_of(name, products, [layout.type]), operands)
    )


def usual_steps(b: Tensor) -> int:
    return 100 + 10 * b.size


def _solution(
    name: str, restart: int | None, f: Closure, b: Tensor, x0: Tensor, rtol: Tensor, limit: Tensor
) -> list[Tensor]:
    solver = Krylov(name, f.result(0), f.result(1), restart)
    x, outcome = solver.solve(b, rtol, limit, x0)
    return [outcome.required(x, f"{name}: it", _remedy(name))]


def _residual(f: Closure, b: Tensor, *others: Tensor) -> list[Tensor]:
    return [f(others[-1])[0] - b]


def _derivative(
    name: str, restart: int | None, transposed: bool, f: Closure, *operands: Tensor
) -> list[Tensor]:
    """It has neither the user's guess, nor a limit that only the guess made enough."""
    *_, rtol, limit, _, b = operands
    matvec, precondition = f.result(0), f.result(1)
    if transposed:
        matvec = transpose_of(matvec, b)
        # `cg`'s preconditioner is symmetric. A callback has no transpose, so it serves as it is.
        if name == "gmres" and not f.calls_back(1):
            precondition = transpose_of(precondition, b)
    solver = Krylov(name, matvec, precondition, restart)
    x, outcome = solver.solve(b, rtol, gd.maximum(limit, usual_steps(b)))
    return [outcome.for_a_derivative(b).required(x, f"{name}: a derivative", _remedy(name))]


def transpose_of(linear: Map, like: Tensor) -> Map:
    pull_back = func.vjp(linear, gd.zeros_like(like))[1]
    return lambda v: pull_back(v)[0]


def _remedy(name: str) -> str:
    if name == "cg":
        return (
            "Raise max_steps or rtol, or give a preconditioner. If matvec isn't symmetric and "
            "positive definite, use gmres."
        )
    return (
        "Raise max_steps, restart or rtol, or give a preconditioner. Check that matvec is linear "
        "and invertible."
    )


class Outcome(NamedTuple):
    converged: Tensor
    #: Relative to the right-hand side.
    residual: Tensor
    steps: Tensor

    def for_a_derivative(self, b: Tensor) -> Outcome:
        """A NaN among the tangents is passed on, as by any operator."""
        return self._replace(converged=self.converged | ~gd.all(gd.isfinite(b)))

    def required(self, x: Tensor, subject: str, remedy: str) -> Tensor:
        message = f"{subject} didn't converge. After {{}} steps the relative residual is {{}}. "
        remedy += " Or use float64." * (x.dtype == gd.float32)
        return checked(x, ~self.converged, message + remedy, self.steps, self.residual)


#: From a residual, a target for its length and a number of steps that may be taken: a correction,
#: the length of the residual by the method's own account, and the steps that it took.
_Cycle: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class _Iterate(NamedTuple):
    x: Tensor
    residual: Tensor
    steps: Tensor
    converged: Tensor


class Krylov:
    """The method "cg" or "gmres", for one matrix."""

    def __init__(
        self, method: str, matvec: Map, precondition: Map = lambda r: r, restart: int | None = None
    ) -> None:
        self._method, self._restart = method, restart
        self._matvec, self._precondition = matvec, precondition

    def _phases(self, n: int) -> list[tuple[_Cycle, float]]:
        """Return each kind of cycle, and the factor by which it must gain to be used again."""
        if self._method == "cg":
            return [(self._cg, 1)]
        longest = min(n, self._restart or max(_SHORT_CYCLE, min(_LONG_CYCLE, _BASIS_ENTRIES // n)))
        last: list[tuple[_Cycle, float]] = [(functools.partial(self._gmres, longest), 1.0)]
        # Every step of a long cycle pays for its whole basis, and most systems need none.
        is_short = self._restart or longest <= 2 * _SHORT_CYCLE
        return last if is_short else [(functools.partial(self._gmres, _SHORT_CYCLE), 0.1), *last]

    def solve(
        self, b: Tensor, rtol: Any, limit: Any, x0: Tensor | None = None
    ) -> tuple[Tensor, Outcome]:
        """Run cycles of the method until the true residual, not the recurrence's, is small."""
        # With b of order one, no square overflows or underflows.
        unit = gd.where(largest(b) == 0, 1, largest(b))
        b = b / unit
        size, start = length(b), (gd.zeros_like(b), b)
        target = gd.maximum(gd.asarray(rtol, dtype=b.dtype), 10 * eps(b)) * size
        if x0 is not None:
            guess = x0 / unit, b - self._matvec(x0 / unit)
            start = select(length(guess[1]) < size, guess, start)

        def advance(cycle: _Cycle, factor: float, carry: tuple[_Iterate, Tensor]) -> Any:
            x, r, steps, _ = carry[0]
            change, claimed, taken = cycle(r, target, limit - steps)
            x, before = x + change, length(r)
            r = b - self._matvec(x)
            left = length(r)
            # If only rounding keeps it from the target, then another cycle gains nothing.
            is_floor = (claimed <= target) & (left > before / 2)
            converged = left <= gd.where(
                is_floor, gd.maximum(eps(b) ** (1 / 3) * size, target), target
            )
            return _Iterate(x, r, steps + taken, converged), left < factor * before

        last = _Iterate(*start, gd.asarray(0), length(start[1]) <= target)
        for cycle, factor in self._phases(int(b.size)):
            last, _ = func.while_loop(
                lambda carry: ~carry[0].converged & (carry[0].steps < limit) & carry[1],
                functools.partial(advance, cycle, factor),
                (last, gd.isfinite(length(last.residual))),
            )
        outcome = Outcome(last.converged, length(last.residual) / size, last.steps)
        return gd.where(gd.isfinite(size), last.x * unit, gd.nan), outcome

    def _cg(self, r: Tensor, target: Tensor, limit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def step(carry: Any) -> Any:
            x, r, direction, old, _, steps = carry
            z = self._precondition(r)
            new = gd.sum(r * z)
            direction = z + new / old * direction
            product = self._matvec(direction)
            size = new / gd.sum(direction * product)
            r = r - size * product
            return x + size * direction, r, direction, new, length(r), steps + 1

        zeros = gd.zeros_like(r)
        x, *_, left, steps = func.while_loop(
            lambda carry: (carry[4] > target) & (carry[5] < limit),
            step,
            (zeros, r, zeros, gd.ones_like(target), length(r), gd.asarray(0)),
        )
        return x, left, steps

    def _gmres(
        self, most: int, r: Tensor, target: Tensor, limit: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Arnoldi's process, with the QR factors of its Hessenberg matrix kept by rotations.

        What is not filled in yet is zero, so every step works on whole arrays.
        """
        places, size = gd.arange(most + 1), length(r)

        def unit(index: Tensor) -> Tensor:
            return (places == index).astype(r.dtype)

        def step(carry: Any) -> Any:
            v, basis, rotation, last, columns, _, index = carry
            here, next_ = unit(index), unit(index + 1)
            basis = basis + here[:, None] * v
            w, column = self._matvec(self._precondition(v)), gd.zeros_like(here)
            # Classical Gram-Schmidt is accurate if it is done twice.
            for _ in range(2):
                overlaps = basis @ w
                w, column = w - overlaps @ basis, column + overlaps
            # `rotation` has the finished rows of Qᵀ, and `last` the one that is still turned.
            above, below = gd.sum(last * column), length(w)
            pivot = gd.hypot(above, below)
            cosine, sine = above / pivot, below / pivot
            columns = columns + here[:, None] * (rotation @ column + pivot * here)
            rotation = rotation + here[:, None] * (cosine * last + sine * next_)
            last = cosine * next_ - sine * last
            v = w / gd.where(below == 0, 1, below)
            return v, basis, rotation, last, columns, size * abs(last[0]), index + 1

        basis, square = (gd.zeros((most + 1, n), dtype=r.dtype) for n in (r.size, most + 1))
        _, basis, rotation, _, columns, left, steps = func.while_loop(
            lambda carry: (carry[5] > target) & (carry[6] < gd.minimum(limit, most)),
            step,
            (r / size, basis, square, unit(gd.asarray(0)), square, size, gd.asarray(0)),
        )

        def substitute(y: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            column, index = given
            here = unit(index)
            weight = gd.where(index < steps, gd.sum(here * y) / gd.sum(here * column), 0)
            return y - weight * column, weight

        _, weights = func.scan(substitute, size * rotation[:, 0], (columns, places), reverse=True)
        return self._precondition(weights @ basis), left, steps
