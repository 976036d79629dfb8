"""Solid harmonics, which describe directions to a model that respects rotations."""

import math
from collections.abc import Iterator

from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.ops.arguments import real_floats
from gradatim.ops.axes import integer, part
from gradatim.ops.creation import ones_like
from gradatim.ops.joining import concat
from gradatim.ops.operands import fitted

__all__ = ["solid_harmonics"]

# Each harmonic takes a few operations of the graph, and there are (l_max + 1)² of them.
_HIGHEST_DEGREE = 40


@operator
def solid_harmonics(l_max: int, vectors: Tensor) -> Tensor:
    """Return the real harmonics r^l Y_lm of `vectors`: (..., 3) gives (..., (l_max + 1)²).

    They are ordered by l, and then by m from -l to l, and are orthonormal on the unit sphere. There
    is no Condon-Shortley phase, so those of l = 1 are a multiple of (y, z, x). As polynomials,
    they are smooth at the origin and at the poles.

    >>> harmonics = gd.special.solid_harmonics(1, [1.0, 2.0, 3.0])
    >>> (harmonics[1:] / np.sqrt(3 / (4 * np.pi))).numpy().round(4).tolist()
    [2.0, 3.0, 1.0]
    """
    name = "solid_harmonics"
    l_max, vectors = integer(name, "l_max", l_max), real_floats(name, vectors)
    if not 0 <= l_max <= _HIGHEST_DEGREE:
        raise ValueError(f"{name}: l_max must be from 0 to {_HIGHEST_DEGREE}, got {l_max}.")
    if not vectors.ndim or not may_equal(vectors.shape[-1], 3):
        raise ValueError(f"{name}: the last axis must hold x, y and z, got {vectors.shape}.")
    vectors = fitted(vectors, (*vectors.shape[:-1], 3))
    x, y, z = (part(vectors, vectors.ndim - 1, axis) for axis in range(3))
    square = x * x + y * y + z * z
    columns: dict[int, Tensor] = {}
    # The real and imaginary parts of (x + iy)^m.
    cosine, sine = x, y
    for m in range(l_max + 1):
        if m > 1:
            cosine, sine = x * cosine - y * sine, x * sine + y * cosine
        for degree, factor in enumerate(_legendre(m, l_max, z, square), m):
            centre = degree * (degree + 1)
            if m:
                columns[centre + m], columns[centre - m] = factor * cosine, factor * sine
            else:
                columns[centre] = factor * ones_like(z)
    return concat([columns[index] for index in sorted(columns)], axis=-1)


def _legendre(m: int, l_max: int, z: Tensor, square: Tensor) -> Iterator[Tensor | float]:
    """Yield the factor of each harmonic that depends on z and r², for l from m to `l_max`."""
    # The recurrence is that of the normalised functions, whose terms have no large factorials.
    norm = math.prod((2 * k + 1) / (2 * k) for k in range(1, m + 1))
    current: Tensor | float = math.sqrt(norm / (2 * math.pi if m else 4 * math.pi))
    previous, last_step = current, 1.0
    yield current
    for degree in range(m + 1, l_max + 1):
        step = math.sqrt((4 * degree**2 - 1) / (degree**2 - m**2))
        following = z * (step * current)
        if degree > m + 1:
            following = following - square * (step / last_step * previous)
        previous, current, last_step = current, following, step
        yield current
