"""What a gradient is when threads share a parameter, or an operator drops its argument."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradatim as gd


def test_threads_lose_no_term_of_a_shared_gradient(mode):
    w = gd.variable(np.ones(1000))
    backward = mode(lambda: (2 * w).sum().backward())

    def work(_):
        for _ in range(100):
            backward()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert set(w.grad.tolist()) == {800}


def overwritten(a):
    b = 2 * a
    b[...] = 1
    return b


@pytest.mark.parametrize(
    "f",
    [
        lambda a: gd.tril(a, k=-1),
        lambda a: gd.triu(a, k=1),
        lambda a: gd.trace(a, offset=3),
        lambda a: gd.linalg.matrix_power(a, 0),
        lambda a: gd.diag(a, 2).sum(),
        gd.operator(lambda a: gd.exp(gd.tril(gd.sin(a), -1))),
        overwritten,
    ],
)
def test_an_argument_of_which_nothing_is_left_has_a_gradient_of_zero(mode, f):
    def two_orders(a):
        a = gd.variable(a)
        (first,) = gd.grad(f(a), a, create_graph=True)
        return gd.stack([first, *gd.grad(first, a)]).detach()

    assert mode(two_orders)(np.ones((1, 1))).tolist() == [[[0]], [[0]]]


def test_an_argument_that_gives_only_its_shape_is_not_used():
    assert gd.zeros_like(gd.variable(1.0)).stop_gradient


@pytest.mark.parametrize("context", [gd.enable_grad, gd.no_grad])
def test_a_frozen_tensor_that_is_overwritten_loses_its_history(mode, context):
    w = gd.variable(2.0)
    h = 3 * w
    h.stop_gradient = True
    mode(context()(lambda: h.copy_(5.0).detach()))()
    h.stop_gradient = False
    (slope,) = gd.grad(h * h, w, allow_unused=True)
    assert slope is None if context is gd.enable_grad else slope.item() == 30
