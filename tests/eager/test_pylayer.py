import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

X = np.array([0.5, -1.25, 2.0])


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


def layer(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (gd.PyLayer,), methods).apply


class Exp(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        y = gd.exp(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensor()[0]


class Cube(gd.PyLayer):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return factor * x**3

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensor()
        return 3 * ctx.factor * g * x * x


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: Exp.apply(2 * x), 8 * np.exp(2 * X)), (lambda x: Cube.apply(x, 2), 12)],
)
def test_saved_inputs_and_outputs_keep_their_history(mode, function, expected):
    def f(x):
        x = leaf(x)
        y = function(x)
        for _ in range(3):
            (y,) = gd.grad(y, x, create_graph=True)
        return y

    assert_allclose(mode(f)(X).numpy(), expected)


def test_the_written_backward_is_used_and_not_the_true_one(mode):
    reverse = layer(lambda ctx, x: x, lambda ctx, g: -g)
    x = leaf(X)
    y = mode(lambda x: gd.sin(reverse(x)))(x)
    assert_allclose(gd.grad(y, x)[0], -np.cos(X))


def test_a_saved_output_is_no_use_of_the_tensor_that_was_returned(mode):
    def f(x):
        x = leaf(x)
        h = Exp.apply(x)
        (g,) = gd.grad(h * h, x, create_graph=True)
        return gd.grad(g, h)[0]

    assert_allclose(mode(f)(X), 2 * np.exp(X))


def test_needs_input_grad_is_for_this_very_pass(mode):
    seen = []

    def backward(ctx, g):
        seen.append(ctx.needs_input_grad)
        return g, None, g, g

    total = layer(lambda ctx, a, n, b, c: a + b + c, backward)

    def f(x):
        a, b = leaf(x), leaf(x)
        y = total(a, 1, b, x)
        return [gd.grad(y, inputs, retain_graph=True) for inputs in (a, b, [a, b])]

    mode(f)(X)
    assert seen == [(a, False, b, False) for a, b in [(1, 0), (0, 1), (1, 1)]]


@pytest.mark.parametrize("materialize", [None, True, False])
def test_a_missing_gradient_arrives_as_zeros_or_none(mode, materialize):
    def forward(ctx, x):
        if materialize is not None:
            ctx.set_materialize_grads(materialize)
        return x[:2], "label", 2 * x

    def backward(ctx, unused, g):
        assert (unused is None) == (materialize is False)
        return 2 * g + (0 if unused is None else gd.concat([unused, unused[:1]]))

    def f(x):
        x = leaf(x)
        _, label, y = layer(forward, backward)(x)
        assert label == "label"
        return gd.grad(y, x)[0]

    assert_allclose(mode(f)(X), 2)


def test_none_from_backward_is_a_zero(mode):
    def f(x):
        x = leaf(x)
        return gd.grad(layer(lambda ctx, x: x * 2, lambda ctx, g: None)(gd.sqrt(x)), x)[0]

    assert_allclose(mode(f)(X), 0)


def test_forward_and_backward_may_use_numpy_eagerly():
    def forward(ctx, x):
        ctx.x = x.numpy()
        return gd.to_tensor(np.arctan(ctx.x))

    x = leaf(X)
    layer(forward, lambda ctx, g: g.numpy() / (1 + ctx.x**2))(x).sum().backward()
    assert_allclose(x.grad, 1 / (1 + X * X))


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: g, ValueError, "Custom.backward must return 2 gradients.*got 1"),
        (lambda ctx, g: (g, g, g), ValueError, "Custom.backward must return 2 gradients.*got 3"),
        (lambda ctx, g: (g, g[:1]), ValueError, r"Custom.backward.*argument 1.*\(3,\).*\(1,\)"),
        (lambda ctx, g: ("g", g), TypeError, "Custom.backward.*argument 0.*str"),
    ],
)
def test_a_wrong_result_of_backward_is_named(mode, backward, error, message):
    a, b = leaf(X), leaf(X)
    with pytest.raises(error, match=message):
        mode(lambda: layer(lambda ctx, a, b: a * b, backward)(a, b).sum().backward())()
    assert a.grad is None and b.grad is None


def test_a_second_pass_needs_retain_graph(mode):
    def f(x):
        x = leaf(x)
        y = Exp.apply(x)
        y.backward()
        y.backward()

    with pytest.raises(RuntimeError, match=r"Exp.*retain_graph"):
        mode(f)(X)


def test_a_gradient_is_never_dropped_silently():
    with pytest.raises(TypeError, match="positional"):
        Exp.apply(x=leaf(X))
    for nested in ([leaf(X)], {"x": leaf(X)}, [[leaf(X)]]):
        with pytest.raises(TypeError, match="positional"):
            layer(lambda ctx, xs: gd.ones(3), None)(nested)
    with pytest.raises(TypeError, match=r"forward.*tensor"):
        layer(lambda ctx, x: x.numpy(), None)(leaf(X))


def keeping(slope_of, as_attribute=False, value_of=gd.sin):
    class Layer(gd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            if as_attribute:
                ctx.slope = slope_of(x)
            else:
                ctx.save_for_backward(slope_of(x))
            return value_of(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.slope if as_attribute else ctx.saved_tensor()[0])

    return Layer.apply


@pytest.mark.parametrize("as_attribute", [False, True])
def test_what_forward_computed_is_no_constant_at_higher_orders(mode, as_attribute):
    sine, x = keeping(gd.cos, as_attribute), np.array([0.5, 2.0])

    def third_orders(x):
        t = gd.variable(x)
        y = sine(2 * t)
        for _ in range(3):
            (y,) = gd.grad(y, t, create_graph=True)
        return gd.stack([y, gd.func.derivative(lambda t: sine(2 * t), 3)(x)]).detach()

    np.testing.assert_allclose(mode(third_orders)(x).numpy(), [-8 * np.cos(2 * x)] * 2)


def test_a_constant_that_forward_computed_stays_one(mode):
    layer = keeping(lambda x: (x > 0).astype(x.dtype) * 3)
    assert mode(gd.func.grad(gd.func.grad(lambda t: t * layer(t))))(np.array(1.0)).item() == 6


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (keeping(lambda x: x * gd.random.uniform(0, 1, ())), "another value"),
        (keeping(lambda x: gd.cos(x.numpy()), value_of=lambda x: gd.sin(x.numpy())), "leaves"),
    ],
)
def test_a_kept_value_whose_derivative_is_lost_raises_at_the_second_order(layer, reason):
    t = gd.variable(1.0)
    (first,) = gd.grad(layer(t), t, create_graph=True)
    with pytest.raises(RuntimeError, match=f"{reason}.*in backward"):
        gd.grad(first, t)


def test_a_backward_step_that_leaves_the_library_has_no_silent_second_derivative():
    class Sine(gd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return gd.to_tensor(np.sin(x.numpy()))

        @staticmethod
        def backward(ctx, grad):
            return grad * np.cos(ctx.saved_tensor()[0].numpy())

    x, weight = gd.variable(0.5), gd.variable(2.0)
    (slope,) = gd.grad(weight * Sine.apply(x), x, create_graph=True)
    assert gd.grad(slope, weight, retain_graph=True)[0].item() == np.cos(0.5)
    with pytest.raises(RuntimeError, match=r"Sine\.backward computes with numbers"):
        gd.grad(slope, x)
    with pytest.raises(RuntimeError, match=r"Sine\.backward computes with numbers"):
        gd.func.hessian(Sine.apply)(x)
