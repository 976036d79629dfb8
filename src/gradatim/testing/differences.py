"""Derivatives from values alone, by interpolation, each with a bound on its error."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from gradatim.ir import Array

# An even count leaves out the centre, so a removable singularity there does no harm.
_NODES = chebyshev.chebpts1(14)
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_RADII = 0.1 / 3.0 ** np.arange(20)
_SAFETY = 8


class Estimate(NamedTuple):
    """Row n of each is about derivative n + 1 of every entry."""

    derivatives: Array
    errors: Array


@functools.cache
def _stencils(order: int) -> Array:
    """Return the weights of the values at the nodes in each derivative at the centre."""
    series = [chebyshev.chebder(_TO_COEFFICIENTS, n) for n in range(1, order + 1)]
    return np.array([chebyshev.chebval(0.0, coefficients) for coefficients in series])


def differentiate(function: Callable[[float], Array], order: int, eps: float) -> Estimate:
    """Differentiate, at 0, a function from a number to a vector that is rounded to `eps`.

    The interval shrinks until a polynomial fits to rounding, so a kink or a pole nearby does no
    harm. Each entry keeps its best estimate. One that is nowhere finite has an infinite error.
    """
    stencils, best = _stencils(order), None
    for radius in _RADII:
        with np.errstate(all="ignore"):
            values = np.array([function(float(radius * node)) for node in _NODES])
            rounding = eps * np.abs(values).max(axis=0)
            centred = values - values[len(values) // 2]
            misfit = np.abs(_TO_COEFFICIENTS[-3:] @ centred).max(axis=0)
            weights = stencils / radius ** np.arange(1, order + 1)[:, None]
            noise = np.where(np.isfinite(misfit), misfit + rounding, np.inf)
            errors = _SAFETY * np.abs(weights).sum(axis=1)[:, None] * noise
            found = Estimate(weights @ centred, errors)
        if best is not None:
            better = found.errors[-1] < best.errors[-1]
            found = Estimate(*[np.where(better, *pair) for pair in zip(found, best, strict=True)])
        best = found
        # An entry that comes from cancellation is as noisy as the largest one.
        floor = np.max(rounding, initial=0, where=np.isfinite(rounding))
        if np.all(misfit <= 16 * floor) or radius < 1000 * eps:
            break
    assert best is not None
    return best
