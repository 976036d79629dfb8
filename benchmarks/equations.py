"""The training problems that the benchmarks share, written once for every array library."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    """A tanh network of these `sizes`, and a residual whose mean square is the loss.

    The residual is given `u(*axes, out=0)`: a partial derivative of one output, for each row.
    """

    sizes: list[int]
    rows: int
    residual: Callable
    is_poisson: bool = False

    def data(self, dtype):
        rng = np.random.default_rng(1)
        weights = []
        for n_in, n_out in itertools.pairwise(self.sizes):
            weights.append(rng.normal(0, np.sqrt(2 / (n_in + n_out)), (n_in, n_out)).astype(dtype))
            weights.append(rng.normal(0, 0.1, n_out).astype(dtype))
        return weights, rng.uniform(-1, 1, (self.rows, self.sizes[0])).astype(dtype)


def network(xp, weights, x):
    for index in range(0, len(weights), 2):
        x = (xp.tanh(x) if index else x) @ weights[index] + weights[index + 1]
    return x


def poisson(sizes, rows):
    return Problem(sizes, rows, lambda xp, u: sum(u(i, i) for i in range(sizes[0])) - 1, True)


def navier_stokes(xp, u):
    """In x, y and t, for a stream function and a pressure."""

    def momentum(velocity, axis):
        convection = u(1) * velocity(0) - u(0) * velocity(1)
        return velocity(2) + convection + u(axis, out=1) - 0.01 * (velocity(0, 0) + velocity(1, 1))

    along_x, along_y = lambda *axes: u(*sorted((1, *axes))), lambda *axes: -u(0, *axes)
    return xp.stack([momentum(along_x, 0), momentum(along_y, 1)])


PROBLEMS = {
    "burgers": Problem(
        [2, *[20] * 8, 1], 10_000, lambda xp, u: u(1) + u() * u(0) - 0.01 / np.pi * u(0, 0)
    ),
    "poisson": poisson([2, 64, 64, 64, 1], 4096),
    "plate": Problem(
        [2, *[32] * 4, 1], 4096, lambda xp, u: u(0, 0, 0, 0) + 2 * u(0, 0, 1, 1) + u(1, 1, 1, 1) - 1
    ),
    "flame": Problem(
        [2, *[32] * 4, 1], 4096, lambda xp, u: u(1) + u() * u(0) + u(0, 0) + u(0, 0, 0, 0)
    ),
    "navier": Problem([3, *[20] * 8, 2], 5000, navier_stokes),
    "laplace32": poisson([32, 64, 64, 64, 1], 1024),
    "beam": Problem([1, 20, 20, 20, 1], 100, lambda xp, u: u(0, 0, 0, 0) + 1),
    "wide": poisson([2, 256, 256, 256, 1], 4096),
}
