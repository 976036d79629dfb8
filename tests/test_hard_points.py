"""Small inputs on which libraries commonly give NaN or a wrong number, in every mode."""

import math

import numpy as np
import pytest
from operator_harness.executions import EXECUTIONS, MODES

import gradatim as gd


def matrix(rows):
    return gd.stack([gd.stack([gd.asarray(entry) for entry in row]) for row in rows])


def vector(*entries):
    return matrix([entries])[0]


def system(t):
    return matrix([[2 + t, 1.0], [1.0, 3 + t]])


def written_twice(t):
    z = gd.zeros(2)
    z[[0, 0]] = vector(2 * t, 3 * t)
    return z[0] ** 2


@gd.func.custom_jvp
def square(x):
    return x * x


square.defjvp(lambda xs, ts: (square(*xs), 2 * xs[0] * ts[0]))


def softplus(t):
    return gd.nn.functional.softplus(t)


def normalised(t):
    return gd.nn.functional.layer_norm(vector(t, 1.0, 3.0), (3,), eps=1e-5)[0]


def length(t):
    return gd.linalg.vector_norm(vector(t, 2 * t))


def relu(t):
    return gd.nn.functional.relu(t)


def misfit(t):
    return (t * np.array([1.0, 2, 3]) - np.array([2, math.nan, 1])) ** 2


def beside_a_pair(t):
    change = np.array([[0.3, 1, 0], [1, -0.2, 0.5], [0, 0.5, 0.4]])
    return gd.linalg.eigh(np.eye(3) + 1 + t * change)[1][0, 2] ** 2


def stand_in(t):
    return gd.linalg.eigh(gd.where(t > 0, system(t), np.eye(2)))[1][0, 0] + t * t


def missing_column(t):
    return ((vector(t, t * t) @ np.array([[1, math.nan], [2, math.nan]])) ** 2)[0]


#: A function of a scalar, a point, an order, and the derivative.
HARD = {
    "zero base and exponent": (lambda t: gd.sum(t ** np.array([0.0, 1.0, 2.0])), 0, 2, 2),
    "factorials": (lambda t: 1 / t, 4, 6, 45 / 1024),
    "NaN not selected": (lambda t: gd.where(t > 0, gd.sqrt(t), t * t), -1, 2, 2),
    "NaN below a floor": (lambda t: gd.maximum(gd.sqrt(t * t), 1e-10), 0, 1, 0),
    "sinc at zero": (lambda t: gd.sinc(t), 0, 2, -(math.pi**2) / 3),
    "sinc near zero": (lambda t: gd.sinc(t), 1e-7, 2, -(math.pi**2) / 3),
    "product of zeros": (lambda t: gd.prod(vector(2.0, 3.0, t, t)), 0, 2, 12),
    "product near zeros": (lambda t: gd.prod(vector(2.0, 3.0, t, t)), 1e-200, 2, 12),
    "singular": (lambda t: gd.linalg.det(matrix([[1 + t, 2.0], [2.0, 4 + t]])), 0, 1, 5),
    "nearly singular": (lambda t: gd.linalg.det(matrix([[1 + t, 2.0], [2.0, 4 + t]])), 1e-13, 2, 2),
    "softplus at zero": (softplus, 0, 2, 1 / 4),
    "softplus at zero, order 4": (softplus, 0, 4, -1 / 8),
    "tail of tanh": (gd.tanh, 20, 2, -3.3986834042332711e-17),
    "tail of softplus": (softplus, 40, 2, 4.248354255291589e-18),
    "tail of logaddexp": (lambda t: gd.logaddexp(t, 0.0), -800, 2, 0),
    "saved statistics": (normalised, 0.5, 3, 0.23032518258030562),
    "saved factors of slogdet": (lambda t: gd.linalg.slogdet(system(t))[1], 0, 2, -0.6),
    "saved factors of solve": (lambda t: gd.linalg.solve(system(t), gd.ones(2)).sum(), 0, 2, 0.16),
    "repeated indices": (written_twice, 1, 2, 18),
    "custom rule twice": (lambda t: square(square(t)), 3, 2, 108),
    "constant slope": (lambda t: 2 * t, 1, 2, 0),
    "squared magnitude": (lambda t: abs(t) ** 2, 0, 2, 2),
    "flat side of clip": (lambda t: t * t + gd.clip(t, 0, None) ** 1.5, -3, 2, 2),
    "flat side of relu": (lambda t: t**3 + gd.sqrt(gd.tanh(2 * relu(t))), -3, 3, 6),
    "flat side in a sum": (
        lambda t: t * t + gd.sqrt(gd.sum(relu(vector(t, 2 * t)) ** 2)),
        -3,
        2,
        2,
    ),
    "flat side in a product": (lambda t: t + gd.sqrt(relu(vector(t, t)) @ np.ones(2)), -3, 1, 1),
    "flat side of a bump": (lambda t: t * t + gd.exp(-((1 / relu(1 - t * t)) ** 2)), 3, 2, 2),
    "flat side of max": (lambda t: t * t + gd.acos(gd.max(vector(t, 1.0))), 0.5, 2, 2),
    "infinity selected": (lambda t: t * t + 1 / gd.where(t > 0, t, math.inf) ** 2, -3, 2, 2),
    "constant among others": (lambda t: gd.sum(gd.sqrt(vector(t, 0.0, 4 * t))), 1, 2, -3 / 4),
    "matrix that stands in": (stand_in, -1, 2, 2),
    "left out by a mask": (lambda t: gd.sum(misfit(t)[[True, False, True]]), 1, 1, 10),
    "left out by slices": (lambda t: misfit(t)[0] * misfit(t)[2], 1, 2, -22),
    "left out by a list": (lambda t: gd.sum(misfit(t)[[0, 0, 2]]), 1, 2, 22),
    "left out by a trace": (
        lambda t: gd.trace(gd.sqrt(t * np.array([[1, -1], [0, 4]]))),
        1,
        1,
        1.5,
    ),
    "left out of a product": (missing_column, 1, 2, 74),
    "eigenvector beside a pair": (beside_a_pair, 0, 1, 4 / 135),
    "squared norm": (lambda t: length(t) ** 2, 0, 2, 10),
    "squared complex magnitude": (lambda t: abs(t * (1 + 2j)) ** 2, 0, 2, 10),
    "never selected": (lambda t: gd.tril(matrix([[t]]), k=-1)[0, 0], 1, 1, 0),
    "scaled magnitude": (lambda t: gd.exp(-((abs(t) / 2) ** 2)), 0, 4, 3 / 4),
}

#: The whole is smooth, but a part has no derivative. NaN is honest, and no other number is.
RIGHT_OR_NAN = {
    "smooth in a norm": (lambda t: (1 + length(t)) * gd.exp(-length(t)), 0, 2, -5),
    "squared sum of magnitudes": (lambda t: gd.linalg.norm(vector(t, 2 * t), 1) ** 2, 0, 2, 18),
    "equal eigenvalues": (
        lambda t: gd.log(gd.linalg.eigvalsh(matrix([[1 + t, t], [t, 1.0]]))).sum(),
        0,
        2,
        -3,
    ),
}

#: First derivatives at a true kink, which are PyTorch's.
KINKS = {
    "abs": (gd.abs, 0, 1, 0),
    "relu": (lambda t: gd.nn.functional.relu(t), 0, 1, 0),
    "clip at its floor": (lambda t: gd.clip(t, 0.0, 1.0), 0, 1, 1),
    "clip at its ceiling": (lambda t: gd.clip(t, 0.0, 1.0), 1, 1, 1),
    "maximum": (lambda t: gd.maximum(t, 1.0), 1, 1, 1 / 2),
    "minimum": (lambda t: gd.minimum(t, 3 * t), 0, 1, 2),
    "max": (lambda t: gd.max(vector(t, 1.0, 1.0, 0.0)), 1, 1, 1 / 3),
}


def every_way(mode, f, point, order):
    """Return the derivative in reverse, forward and Taylor mode, and in Taylor mode on rows."""
    execution = EXECUTIONS[mode]

    def function(arrays):
        t = gd.to_tensor(arrays[0], stop_gradient=False)
        reverse = f(t)
        for _ in range(order):
            (reverse,) = execution.gradients([reverse], [t])
        (forward,) = execution.tangents(lambda t: [f(t)], [t], [[gd.ones_like(t)]] * order)[-1]
        series = gd.func.taylor(f, t, order)[-1]
        on_rows = gd.func.derivative(f, order)(arrays[1])[-1]
        return gd.func.stop_gradient([reverse, forward, series, on_rows])

    return np.array(execution.run(function, [np.full(n, float(point)) for n in ((), 9)]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", HARD | KINKS)
def test_the_derivative_is_right(name, mode):
    *problem, expected = (HARD | KINKS)[name]
    np.testing.assert_allclose(every_way(mode, *problem), expected, rtol=1e-9)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", RIGHT_OR_NAN)
def test_the_derivative_is_right_or_nan(name, mode):
    *problem, expected = RIGHT_OR_NAN[name]
    found = every_way(mode, *problem)
    assert np.all(np.isnan(found) | np.isclose(found, expected, rtol=1e-9, atol=0)), found


@pytest.mark.parametrize("mode", MODES)
def test_an_array_that_is_written_later_keeps_its_value_in_the_gradient(mode):
    def function(t):
        t, c = gd.to_tensor(t, stop_gradient=False), np.array(3.0)
        y = t * c
        c[...] = 7
        return EXECUTIONS[mode].gradients([y], [t])

    assert EXECUTIONS[mode].run(function, np.array(1.0)) == [3]


@pytest.mark.parametrize("mode", MODES)
def test_a_hook_on_an_input_changes_its_gradient(mode):
    def function(x):
        x = gd.to_tensor(x, stop_gradient=False)
        x.register_hook(lambda gradient: 2 * gradient)
        return EXECUTIONS[mode].gradients([5 * x], [x])

    assert EXECUTIONS[mode].run(function, np.array(1.0)) == [10]


def test_a_rebound_variable_is_read_on_the_next_call(mode):
    scale = 2.0
    slope = mode(gd.func.grad(lambda t: scale * t))
    assert slope(np.array(1.0)).item() == 2
    scale = 5.0
    assert slope(np.array(1.0)).item() == 5
