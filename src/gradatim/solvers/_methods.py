"""One step of each method for y′ = f(t, y), and the polynomial that interpolates it.

The coefficients are those of Dormand and Prince's pair, with Shampine's dense output, and of Hairer
and Wanner's RODAS.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.solvers._vectors import Map, combination, finite

Field: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Point(NamedTuple):
    y: Tensor
    #: f there. One step's last stage is the next one's first.
    slope: Tensor


class TrialStep(NamedTuple):
    point: Point
    #: Estimates of the error, each of which must meet the tolerance.
    errors: list[Tensor]
    #: The coefficients that `interpolate` takes.
    dense: list[Tensor]


class Method(NamedTuple):
    #: Takes f, the times of the two ends, and the first point.
    step: Callable[[Field, Tensor, Tensor, Point], TrialStep]
    #: The power of the step size with which the errors grow. Zero for fixed steps.
    power: int
    #: The number of coefficients in `TrialStep.dense`.
    terms: int
    is_stiff: bool = False


def interpolate(start: Tensor, end: Tensor, dense: Sequence[Tensor], s: Tensor) -> Tensor:
    """Return (1 − s) start + s (end + (1 − s) (d₀ + s (d₁ + (1 − s) d₂))), exact at both ends."""
    total = dense[-1]
    for index, term in reversed(list(enumerate(dense[:-1]))):
        total = term + (1 - s if index % 2 else s) * total
    return (1 - s) * start + s * (end + (1 - s) * total)


def _time(t: Tensor, end: Tensor, fraction: float) -> Tensor:
    """Rounding could take t + h past the end."""
    return end if fraction == 1 else t + fraction * (end - t)


def _runge_kutta(
    rows: Sequence[Sequence[float]], f: Field, t: Tensor, end: Tensor, point: Point
) -> tuple[Point, list[Tensor], list[Tensor]]:
    """Return the next point, the stages, and the coefficients of Hermite's cubic.

    The last row has the weights of the solution.
    """
    h, y, stages = (end - t).astype(point.y.dtype), point.y, [point.slope]
    for row in rows:
        y = point.y + (change := h * combination(row, stages))
        stages.append(f(_time(t, end, round(sum(row), 14)), y))
    first = h * stages[0] - change
    return Point(y, stages[-1]), stages, [first, change - h * stages[-1] - first]


RK4: list[list[float]] = [[1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]]


def _rk4(f: Field, t: Tensor, end: Tensor, point: Point) -> TrialStep:
    reached, _, cubic = _runge_kutta(RK4, f, t, end, point)
    return TrialStep(reached, [], cubic)


DOPRI5: list[list[float]] = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
DOPRI5_ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
DOPRI5_DENSE = [
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
]


def _dopri5(f: Field, t: Tensor, end: Tensor, point: Point) -> TrialStep:
    reached, stages, cubic = _runge_kutta(DOPRI5, f, t, end, point)
    h = (end - t).astype(point.y.dtype)
    error, quartic = (h * combination(row, stages) for row in (DOPRI5_ERROR, DOPRI5_DENSE))
    return TrialStep(reached, [error], [*cubic, quartic])


# Stage i solves (1 / (γ h) − J) uᵢ = f(t + cᵢ h, y + Σ aᵢⱼ uⱼ) + Σ Cᵢⱼ uⱼ / h + dᵢ h ∂f/∂t.
RODAS4_GAMMA = 0.25
RODAS4_TIMES = [0, 0.386, 0.21, 0.63, 1, 1]
RODAS4_DRIFTS = [0.25, -0.1043, 0.1035, -0.03620000000000023, 0, 0]
_FIFTH = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950]
#: The rows of a, and then the weights of the solution. The last stage is the error.
RODAS4 = [
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _FIFTH,
    [*_FIFTH, 1],
    [*_FIFTH, 1, 1],
]
RODAS4_COUPLINGS = [
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160],
    [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
     -6.058818238834054],
]  # fmt: skip
RODAS4_DENSE = [
    [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823,
     1.025137723295662],
    [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386,
     -6.594389125716872],
]  # fmt: skip


def resolvent(f: Field, t: Tensor, y: Tensor, h: Tensor) -> Map:
    """Return the function that applies (1 − h J)⁻¹, where J is the Jacobian of f."""
    # An infinite slope, as of a root at zero, then only costs order, which step control makes up.
    jacobian = finite(func.jacfwd(lambda y: f(t, y))(y))
    matrix = gd.eye(y.size, dtype=y.dtype) - h * jacobian
    return lambda b: gd.linalg.solve(matrix, b)


def _rodas4(f: Field, t: Tensor, end: Tensor, point: Point) -> TrialStep:
    (y, slope), h, gamma = point, (end - t).astype(point.y.dtype), RODAS4_GAMMA
    solve = resolvent(f, t, y, gamma * h)
    drift = h * h * finite(func.jvp(lambda t: f(t, y), (t,), (gd.ones_like(t),))[1])
    stages = [solve(gamma * (h * slope + RODAS4_DRIFTS[0] * drift))]
    rows = zip(RODAS4, RODAS4_COUPLINGS, RODAS4_TIMES[1:], RODAS4_DRIFTS[1:], strict=False)
    for row, couplings, fraction, weight in rows:
        stage = h * f(_time(t, end, fraction), y + combination(row, stages))
        stages.append(solve(gamma * combination([1, weight, *couplings], [stage, drift, *stages])))
    change = combination(RODAS4[-1], stages)
    reached, (first, second) = y + change, (combination(row, stages) for row in RODAS4_DENSE)
    # A stiff solution may be right at the end of a step that is far too long to interpolate.
    # So the cubic's defect inside the step is a second error.
    s = 0.3
    inside = y + s * (change + (1 - s) * (first + s * second))
    rise = change + (1 - 2 * s) * first + s * (2 - 3 * s) * second
    defect = solve(gamma * (h * f(_time(t, end, s), inside) - rise))
    return TrialStep(Point(reached, f(end, reached)), [stages[-1], defect], [first, second])


METHODS = {
    "dopri5": Method(_dopri5, power=5, terms=3),
    "rk4": Method(_rk4, power=0, terms=2),
    "rodas4": Method(_rodas4, power=4, terms=2, is_stiff=True),
}
