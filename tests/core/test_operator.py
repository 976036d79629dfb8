from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

X = np.array([0.5, -1.25, 2.0])


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


@gd.operator
def wave(x, *, frequency=1):
    """Return a wave."""
    return x * gd.sin(frequency * x)


def test_an_operator_has_derivatives_of_any_order(mode):
    def f(x):
        x = leaf(x)
        y = wave(x, frequency=2.0)
        for _ in range(4):
            (y,) = gd.grad(y, x, create_graph=True)
        return y.detach()

    assert_allclose(mode(f)(X), 16 * X * np.sin(2 * X) - 32 * np.cos(2 * X))
    assert (wave.__name__, wave.__doc__) == ("wave", "Return a wave.")


def test_the_body_is_recorded_once_for_each_signature():
    recorded = []

    @gd.operator
    def scaled(x, factor):
        recorded.append(factor)
        return x * factor

    counts = np.arange(3)
    for _ in range(2):
        for factor in (1, 1.0, True, 0.0, -0.0, np.nan):
            assert repr(scaled(counts, factor).tolist()) == repr((counts * factor).tolist())
    assert len(recorded) == 6


def test_signatures_tell_structures_and_keywords_apart():
    @gd.operator
    def weigh(a=(), b=(), c=()):
        return sum(a) + 10 * sum(b) + 100 * sum(c)

    x = gd.ones(())
    found = [
        weigh([x], [x]),
        weigh([x, x], []),
        weigh([x], c=[x]),
        weigh([x], b=[x]),
        weigh(c=[x], b=[x]),
    ]
    assert [y.item() for y in found] == [11, 2, 101, 11, 110]


class Pair(NamedTuple):
    low: gd.Tensor
    high: gd.Tensor


def test_operands_and_results_may_be_in_tuples(mode):
    @gd.operator
    def ordered(pair):
        swap = pair.low > pair.high
        return Pair(gd.where(swap, pair.high, pair.low), gd.where(swap, pair.low, pair.high))

    def f(x):
        x = leaf(x)
        return gd.grad(ordered(Pair(x, x * x)).high, x)[0]

    assert_allclose(mode(f)(X), [1, -2.5, 4])


def test_results_may_repeat_be_constant_or_be_operands(mode):
    @gd.operator
    def odd(x, y):
        e = gd.exp(x)
        return e, e, x, gd.ones(2), x > 0, y.detach()

    def f(x):
        x, y = leaf(x), leaf(x)
        a, b, same, *rest = odd(x, y)
        assert all(result.stop_gradient for result in rest)
        (first,) = gd.grad(a * b + same, x, create_graph=True)
        return first.detach(), gd.grad(first, x)[0]

    assert_allclose(mode(f)(X), [2 * np.exp(2 * X) + 1, 4 * np.exp(2 * X)])


def test_a_body_that_cannot_be_recorded_says_why():
    outside = leaf(X)
    for body, message in [
        (lambda x: x * outside, "Pass it as an argument"),
        (lambda x: x + gd.random.normal(0, 1, 3), "random"),
        (lambda x: x if x.sum() > 0 else -x, r"gd\.where"),
        (lambda x: leaf(x), "gradients"),
        (lambda x: setattr(x, "stop_gradient", True), "detach"),
    ]:
        with pytest.raises(TypeError, match=message):
            gd.operator(body)(X)
    with pytest.raises(TypeError, match=r"wave.*hashable"):
        wave(X, frequency={})
    assert_allclose(wave(X), X * np.sin(X))


def test_a_body_cannot_bypass_a_written_backward_or_a_hook():
    class Reverse(gd.PyLayer):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: -g)

    with pytest.raises(TypeError, match="PyLayer"):
        gd.operator(lambda x: Reverse.apply(x))(leaf(X))
    with pytest.raises(RuntimeError, match="register_hook"):
        gd.operator(lambda x: x.register_hook(print))(leaf(X))


@pytest.mark.parametrize("first_call", [gd.no_grad, gd.enable_grad])
def test_no_grad_in_a_body_cuts_the_gradient_whatever_the_first_call_was_in(mode, first_call):
    @gd.operator
    def product(x):
        with gd.no_grad():
            factor = gd.sin(x)
        return x * factor

    def f(x):
        x = leaf(x)
        with first_call():
            product(x)
        return gd.grad(product(x), x)[0]

    assert_allclose(mode(f)(X), np.sin(X))


def test_a_write_in_a_body_is_local_or_refused():
    @gd.operator
    def cleared(x):
        y = x * 2
        y[0] = 0
        return y

    x = leaf(X)
    assert_allclose(gd.grad(cleared(x), x)[0], [0, 2, 2])
    with pytest.raises(TypeError, match="write to an operand"):
        gd.operator(lambda x: x.copy_(0))(X)
