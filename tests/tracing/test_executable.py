"""Eager gradients through a compiled function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd


def leaf(value):
    return gd.to_tensor(value, stop_gradient=False)


def derivatives(y, x, count):
    found = []
    for _ in range(count):
        (y,) = gd.grad(y, x, create_graph=True)
        found.append(y.item())
    return found


class Square(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.detach() ** 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensor()[0] * gradient


def test_three_orders_through_a_function_that_takes_a_gradient_itself(compiled):
    slope = compiled(lambda x: gd.grad(gd.sin(2 * x), x, create_graph=True)[0])
    x = leaf(0.3)
    sine, cosine = np.sin(0.6), np.cos(0.6)
    assert_allclose(derivatives(slope(x), x, 3), [-4 * sine, -8 * cosine, 16 * sine], rtol=1e-13)


def test_history_before_and_after_the_call(compiled):
    w, x = leaf(2.0), leaf(3.0)
    function = compiled(lambda a: (a * a * w, a + 1, w * 5))
    first, second, third = function(x * x)
    (first * second).backward()
    # x⁴ w (x² + 1)
    assert (x.grad.item(), w.grad.item()) == (2 * (6 * 3**5 + 4 * 3**3), 810)
    assert gd.grad(third, x, allow_unused=True) == [None]


def test_a_pylayer_inside_keeps_its_rule(compiled):
    x = leaf(3.0)
    assert derivatives(compiled(lambda x: Square.apply(Square.apply(x)))(x), x, 2) == [108, 108]


@pytest.mark.parametrize("inside", [False, True])
def test_hooks_run_as_they_do_eagerly_to_second_order(compiled, inside):
    def function(x):
        h = x * x
        h.register_hook(lambda g: 3 * g)
        y = gd.sin(h) * h
        return gd.grad(y, x, create_graph=True)[0] if inside else y

    x = leaf(0.7)
    x.register_hook(lambda g: 2 * g)
    expected = derivatives(function(x), x, 2)
    assert_allclose(derivatives(compiled(function)(x), x, 2), expected, rtol=1e-13)


def test_what_a_hook_reads_is_never_stale(compiled):
    factor, tensor, array = 2.0, gd.to_tensor(1.0), np.array(1.0)

    @compiled
    def function(x):
        h = x * 1
        h.register_hook(lambda g: g * factor * tensor * array)
        return h * 5

    x = leaf(1.0)
    assert gd.grad(function(x), x)[0].item() == 10
    tensor.copy_(3.0)
    array[...] = 7
    assert gd.grad(function(x), x)[0].item() == 210
    factor = 4.0
    assert gd.grad(function(x), x)[0].item() == 420


def test_a_hook_whose_write_would_be_lost_raises():
    seen, x = gd.to_tensor(0.0), leaf(1.0)

    def function(x):
        h = x * 1
        h.register_hook(lambda g: seen.copy_(g.detach()))
        return h * 5

    with pytest.raises(RuntimeError, match="writes to a tensor"):
        gd.jit(function)(x).backward()


def test_backward_uses_the_values_of_its_own_call(compiled):
    c, w, x = np.array(3.0), gd.to_tensor(2.0), leaf(1.0)
    function = compiled(lambda x, k: x * c * w * k * gd.random.uniform(1, 2, ()))
    k = np.array(5.0)
    first = function(x, k)
    c[...], k[...] = 7, 11
    w.copy_(13.0)
    second = function(x, k)
    for y in (first, second):
        assert_allclose(gd.grad(y, x)[0].item(), y.item(), rtol=1e-14)
    assert 30 <= first.item() <= 60


def test_the_branch_not_taken_stays_out_of_an_outer_gradient(compiled):
    x = leaf([-1.0, 4.0])
    y = gd.where(x > 0, compiled(gd.sqrt)(x), x * x)
    assert gd.grad(y, x)[0].tolist() == [-2, 0.25]
    y = compiled(lambda root, x: gd.where(x > 0, root, x * x))(gd.sqrt(x), x)
    (slope,) = gd.grad(y, x, create_graph=True)
    assert slope.tolist() == [-2, 0.25]
    assert gd.grad(slope, x)[0].tolist() == [2, -1 / 32]


def test_a_second_pass_needs_retain_graph():
    x = leaf(2.0)
    y = gd.jit(gd.exp)(x)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_a_gradient_through_earlier_history_falls_back():
    x = leaf(3.0)

    def function(y):
        return gd.grad(y * y, x)[0] if y.requires_grad else y

    with pytest.warns(UserWarning, match="without compiling"):
        assert gd.jit(lambda y: function(y + 0 * x))(x * x).item() == 108
    with pytest.warns(UserWarning, match="without compiling"):
        assert gd.jit(function)(x * x).item() == 108
    with pytest.raises(RuntimeError, match="before the call"):
        gd.jit(function, strict=True)(x * x)


def test_backward_reaches_earlier_history_after_a_write():
    def function(y):
        y *= 2
        y.backward()

    x = leaf(3.0)
    with pytest.warns(UserWarning, match="without compiling"):
        gd.jit(function)(x * x)
    assert x.grad.item() == 12
