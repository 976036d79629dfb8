"""The domains that sample inputs are drawn from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Input:
    #: From a generator and a shape to an array. It is differentiated if it is floating-point.
    draw: Callable
    shape: tuple = ()
    #: Turns any direction into one that stays in the domain.
    project: Callable = np.asarray
    #: A floating-point input that has no gradient, such as a running mean.
    frozen: bool = False


def between(low, high, shape=()):
    return Input(lambda rng, shape: rng.uniform(low, high, shape), shape)


def positive(shape=()):
    return between(0.5, 2, shape)


def _reals(rng, shape):
    return rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


def _complexes(rng, shape):
    return _reals(rng, shape) + 1j * _reals(rng, shape)


def reals(shape=()):
    """Numbers of either sign that keep away from zero, where there may be a kink or a pole."""
    return Input(_reals, shape)


def complexes(shape=()):
    """Complex numbers that keep away from both axes, where the branch cuts lie."""
    return Input(_complexes, shape)


def integers(low, high, shape=(), dtype="int64"):
    """Integers from `low` up to but not including `high`."""
    return Input(lambda rng, shape: rng.integers(low, high, shape, dtype), shape)


def booleans(shape=()):
    return Input(lambda rng, shape: rng.random(shape) < 0.5, shape)


def given(values, dtype=None, frozen=False):
    """These very values. Frozen ones may lie on a kink, or be infinite or NaN."""
    array = np.array(values, dtype)
    return Input(lambda rng, shape: np.resize(array, shape), array.shape, frozen=frozen)


def _hermitian(matrix):
    return (matrix + np.conj(matrix.mT)) / 2


def _around(diagonal, shape, complex, project):
    """Matrices near a diagonal one, so that their eigenvalues or singular values are apart."""

    def draw(rng, shape):
        noise = (_complexes if complex else _reals)(rng, shape) / (2 * max(*shape[-2:], 1))
        return project(noise + np.eye(*shape[-2:]) * diagonal(np.arange(shape[-1])))

    return Input(draw, shape, project)


def invertible(shape, complex=False):
    """Well-conditioned matrices, which need not be square."""
    return _around(lambda k: (1.5 + k) * (-1) ** k, shape, complex, np.asarray)


def symmetric(shape, complex=False):
    """Symmetric or Hermitian matrices. They are only moved in directions that keep them so."""
    return _around(lambda k: (1.5 + k) * (-1) ** k, shape, complex, _hermitian)


def positive_definite(shape, complex=False):
    return _around(lambda k: 1.5 + 1.5 * k, shape, complex, _hermitian)
