"""Under `detect_anomaly`, a derivative that depends on the slope at a kink raises."""

import inspect
import math

import numpy as np
import pytest

import gradatim as gd
from gradatim import func
from gradatim.nn.functional import relu


def matern(r):
    s = math.sqrt(5) * r
    return (1 + s + s * s / 3) * gd.exp(-s)


def by_horner(r):
    s = math.sqrt(5) * r
    return (1 + s * (1 + s / 3)) * gd.exp(-s)


@gd.operator
def kernel(t):
    return matern(abs(t))


def on_the_tape(f, order):
    def derivative(point):
        t = gd.variable(point)
        y = f(t)
        for left in reversed(range(order)):
            (y,) = gd.grad(y, t, create_graph=left > 0)
        return y

    return derivative


def nested(f, order):
    return nested(func.grad(f), order - 1) if order else f


WAYS = {
    "tape": on_the_tape,
    "compiled": lambda f, order: gd.jit(on_the_tape(f, order)),
    "taylor": func.derivative,
    "rows": lambda f, order: lambda t: func.derivative(f, order)(np.array([1.0, t]))[1],
    "mapped": lambda f, order: lambda t: func.vmap(nested(f, order))(np.array([1.0, t]))[1],
}

#: A function and the order of a derivative at zero.
AT_A_KINK = {
    "matern": (lambda t: matern(abs(t)), 2),
    "horner": (lambda t: by_horner(abs(t)), 2),
    "in an operator": (kernel, 2),
    "by sign": (lambda t: t * gd.sign(t), 2),
    "by relu": (lambda t: relu(t) - relu(-t), 1),
    "by maximum": (lambda t: matern(gd.maximum(t, -t)), 2),
    "by max": (lambda t: matern(gd.max(gd.stack([t, -t]))), 2),
    "softplus": (lambda t: gd.maximum(t, 0) + gd.log1p(gd.exp(-abs(t))), 2),
    "touching": (lambda t: abs(t * t), 2),
    "fourth power": (lambda t: abs(t) ** 3 * abs(t), 4),
    "both signs": (lambda t: gd.sum(abs(gd.stack([t, -t]))), 1),
    "clip": (lambda t: gd.clip(t, 0, 1), 1),
    "norm": (lambda t: gd.linalg.norm(gd.stack([t, 2 * t])), 1),
    "complex": (lambda t: abs(t * 1j), 1),
}


def pairs(t):
    x = t + np.array([0.0, 1.0, 3.0]) * (1 + t)
    return gd.sum(abs(x[:, None] - x) ** 3)


#: A function, an order, and the derivative at zero.
SOUND = {
    "one side": (lambda t: matern(gd.where(t < 0, -t, t)), 2, -5 / 3),
    "beside the kink": (lambda t: abs(t - 1) ** 3, 2, 6),
    "constant": (lambda t: t * t + t * abs(gd.zeros(())), 2, 2),
    "flat side": (lambda t: t * t + abs(relu(relu(t - 1))), 2, 2),
    "flat ties": (lambda t: t * t + gd.max(relu(gd.stack([t - 1, t - 2]))), 2, 2),
    "not taken": (lambda t: gd.where(t > 1, abs(t), t * t), 2, 2),
    "distance to itself": (pairs, 2, 2 * 6 * (1 + 8 + 27)),
    "even": (lambda t: gd.cos(2 * abs(t)), 4, 16),
    "squared norm": (lambda t: gd.linalg.norm(gd.stack([t, 2 * t])) ** 2, 2, 10),
    "equal logits": (lambda t: gd.special.softmax(gd.stack([t, -t]))[0], 1, 1 / 2),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", AT_A_KINK)
def test_a_derivative_at_a_kink_raises(name, way):
    f, order = AT_A_KINK[name]
    match = r"kink of \w+ at .*test_kinks.py:\d+.*gd.where"
    with gd.detect_anomaly(), pytest.raises(FloatingPointError, match=match):
        WAYS[way](f, order)(0.0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", SOUND)
def test_a_derivative_that_needs_no_convention_is_given(name, way):
    f, order, expected = SOUND[name]
    with gd.detect_anomaly():
        assert WAYS[way](f, order)(0.0).item() == pytest.approx(expected, rel=1e-12)


def test_the_error_names_the_line_at_fault_and_changes_no_gradient():
    t = gd.variable(0.0)
    with gd.detect_anomaly():
        still = abs(relu(t - 1))
        moving, line = abs(t), inspect.currentframe().f_lineno
        with pytest.raises(FloatingPointError, match=rf"kink of abs at \S+:{line}\. "):
            (still + moving).backward()
    assert t.grad is None
    (still + moving).backward()
    assert t.grad.item() == 0


def test_hooks_fire_once_though_a_kink_is_probed():
    t, seen = gd.variable(0.0), []
    t.register_hook(lambda gradient: seen.append(1) or 2 * gradient)
    with gd.detect_anomaly():
        (abs(relu(t - 1)) + t).backward()
    assert (t.grad.item(), seen) == (2, [1])
