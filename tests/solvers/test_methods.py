"""The coefficients of each method, by the order conditions that they must meet."""

import itertools

import numpy as np
import pytest
from scipy.integrate import RK45

from gradatim.solvers import _methods as m


def trees(order):
    """Return the rooted trees with so many nodes, each as the sorted tuple of its subtrees."""
    if order == 1:
        return {()}
    return {
        tuple(sorted((*trunk, branch)))
        for size in range(1, order)
        for trunk, branch in itertools.product(trees(order - size), trees(size))
    }


def nodes(tree):
    return 1 + sum(map(nodes, tree))


def density(tree):
    return nodes(tree) * np.prod([density(branch) for branch in tree])


def order_of(weights, a, gamma=0, s=1.0):
    """Return the order of the solution at a fraction `s` of the step.

    In a Rosenbrock method, a node with one branch sees `a + gamma` in place of `a`.
    """

    def stages(tree):
        matrix = a + gamma if len(tree) == 1 else a
        return np.prod([np.ones(len(a)), *[matrix @ stages(branch) for branch in tree]], axis=0)

    for order in itertools.count(1):
        if any(abs(weights @ stages(t) - s**order / density(t)) > 1e-13 for t in trees(order)):
            return order - 1


def lower(rows, size):
    matrix = np.zeros((size, size))
    for index, row in enumerate(rows[: size - 1], 1):
        matrix[index, :index] = row
    return matrix


@pytest.mark.parametrize(("rows", "order"), [(m.RK4, 4), (m.DOPRI5, 5)])
def test_explicit_methods(rows, order):
    a = lower(rows, len(rows) + 1)
    (first, *_, last), weights = np.eye(len(a)), a[-1]
    dense = [first - weights, 2 * weights - first - last]
    assert order_of(weights, a) == order
    if rows is m.DOPRI5:
        assert order_of(weights - m.DOPRI5_ERROR, a) == 4
        dense.append(np.array(m.DOPRI5_DENSE))
    for s in (0.2, 0.7):
        assert order_of(m.interpolate(0, weights, dense, s), a, s=s) == order - 1


def test_dopri5_is_scipys():
    np.testing.assert_array_equal(lower(m.DOPRI5, 6)[:, :5], RK45.A)
    np.testing.assert_array_equal(m.DOPRI5_ERROR, -RK45.E)
    np.testing.assert_array_equal(m.DOPRI5_DENSE, RK45.P[:, 3])


def test_rodas4():
    gamma = np.linalg.inv(np.eye(6) / m.RODAS4_GAMMA - lower(m.RODAS4_COUPLINGS, 6))
    a, weights = lower(m.RODAS4, 6) @ gamma, m.RODAS4[-1] @ gamma
    assert order_of(weights, a, gamma) == 4
    assert order_of(weights - gamma[-1], a, gamma) == 3
    np.testing.assert_allclose(m.RODAS4_TIMES, a.sum(axis=1), atol=1e-14)
    np.testing.assert_allclose(m.RODAS4_DRIFTS, gamma.sum(axis=1), atol=1e-14)
    # L-stability: an infinitely stiff component is gone after one step.
    assert abs(1 - weights @ np.linalg.solve(a + gamma, np.ones(6))) < 1e-13
    dense = [np.append(row, 0) @ gamma for row in m.RODAS4_DENSE]
    for s in (0.2, 0.7):
        assert order_of(m.interpolate(0, weights, dense, s), a, gamma, s) == 3
