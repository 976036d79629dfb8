"""Arrays that are written part by part: the values of NumPy, at a cost that grows linearly."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.compiler.rewrite.writes import split_written_arrays
from gradatim.compiler.views import VIEWS
from gradatim.ir import graph_of, toposort


def rows(xp, start, n):
    u = xp.zeros((n, len(start)), dtype=start.dtype)
    u[0] = start
    for i in range(1, n):
        u[i] = xp.sin(u[i - 1]) + start
    return u


def interior(xp, start, n):
    u = xp.ones((n, len(start)), dtype=start.dtype) * start
    for i in range(2, n):
        u[i, 1:-1] = xp.tanh(u[i - 1, 2:] - u[i - 2, :-2])
        u[i, 0] = u[0, 0]
    return u


def columns_backward(xp, start, n):
    u = xp.ones((len(start), n), dtype=start.dtype)
    for i in reversed(range(n - 1)):
        u[:, i] += xp.cos(u[:, i + 1] * start)
    return u.T


def blocks(xp, start, n):
    u = xp.ones((2 * n + 3, len(start)), dtype=start.dtype)
    for i in range(n):
        u[2 * i + 1 : 2 * i + 4] = xp.sin(u[2 * i : 2 * i + 3][::-1] * start)
    return u


def whole_history(xp, start, n):
    u = xp.zeros((n, len(start)), dtype=start.dtype)
    for i in range(n):
        u[i] = xp.cos(start + xp.sum(u, axis=0) / n + xp.sum(u[: i + 1 : 2], axis=0) / n)
    return u


LINEAR = [rows, interior, columns_backward, blocks]


def with_gradients(fill, start, n):
    start = gd.variable(start)
    u = fill(gd, start, n)
    return u, gd.grad(gd.sum(u * u), start, retain_graph=True)[0], gd.grad(gd.sum(u[-1]), start)[0]


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("fill", [*LINEAR, whole_history])
def test_values_and_gradients_match_numpy(fill, backend, rng):
    start, n = rng.uniform(-1, 1, 5), 13
    u, of_all, of_last = gd.jit(lambda x: with_gradients(fill, x, n), backend=backend)(start)
    np.testing.assert_allclose(u, fill(np, start, n), atol=1e-13)
    # A complex step gives each derivative to the last digits.
    nudged = [fill(np, start + 1e-30j * direction, n) for direction in np.eye(5)]
    np.testing.assert_allclose(of_all, [np.sum(v * v).imag * 1e30 for v in nudged], atol=1e-11)
    np.testing.assert_allclose(of_last, [np.sum(v[-1]).imag * 1e30 for v in nudged], atol=1e-11)


@pytest.mark.parametrize("fill", LINEAR)
def test_three_times_the_steps_touch_three_times_the_entries(fill):
    def entries(n):
        program = gd.jit(lambda x: with_gradients(fill, x, n)).program(np.ones(7))
        nodes = toposort(split_written_arrays(graph_of(program)).outputs)
        return sum(node.type.size for node in nodes if node.args and node.op not in VIEWS)

    assert entries(48) < 3.6 * entries(16)
