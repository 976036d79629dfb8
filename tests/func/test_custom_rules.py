"""A custom rule is carried in the graph where it can be, and by the tape where it can't."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import func

X = np.array([0.3, -0.8, 1.1])


def custom(f, tangent):
    wrapped = func.custom_jvp(f)
    wrapped.defjvp(lambda xs, ts: (wrapped(*xs), tangent(*xs, *ts)))
    return wrapped


tanh = custom(gd.tanh, lambda x, t: (1 - tanh(x) ** 2) * t)
sine = custom(gd.sin, lambda x, t: cosine(x) * t)
cosine = custom(gd.cos, lambda x, t: -sine(x) * t)
# Its rule is not its derivative, so the rule shows.
identity = custom(lambda x: x, lambda x, t: x**3 * t)


def nested(f, x, order):
    x = gd.to_tensor(x, stop_gradient=False)
    y = f(x)
    for _ in range(order):
        (y,) = gd.grad(y.sum(), x, create_graph=True)
    return y


def test_a_high_order_matches_mpmath():
    with mpmath.workdps(40):
        exact = [float(mpmath.diff(lambda t: mpmath.tanh(mpmath.sin(t)), x, 12)) for x in X]
    assert_allclose(func.derivative(lambda t: tanh(sine(t)), 12)(X).numpy(), exact, rtol=1e-9)


def test_the_cost_is_polynomial_in_the_order():
    net = gd.nn.MLP([1, 4, 4, 1], activation=tanh)
    compiled = gd.jit(lambda x, order: nested(net, x, order), strict=True)
    four, eight = (len(compiled.program(X[:, None], order).ops) for order in (4, 8))
    assert eight <= 6 * four
    assert "reverse" not in compiled.explain(X[:, None], 4)


def test_a_rule_that_mixes_rows_only_at_second_order_is_followed(mode):
    scaled = custom(lambda x: x, lambda x, t: (x**2).sum() * t)
    assert_allclose(mode(lambda x: nested(scaled, x, 2).detach())(X).numpy(), 6 * X)


def test_a_rule_may_read_from_outside(mode):
    scale = np.array(2.0)
    f = custom(lambda x: x, lambda x, t: scale * x * t)
    compiled = mode(lambda x: func.jvp(f, (x,), (x,))[1])
    assert_allclose(compiled(X).numpy(), 2 * X**2)
    scale[...] = 5
    assert_allclose(compiled(X).numpy(), 5 * X**2)


def test_rules_that_read_from_outside_keep_taylor_mode():
    rate, gain = np.array([1.0, 2.0, 3.0]), gd.to_tensor(2.0)
    wave = custom(lambda x: gd.sin(rate * x), lambda x, t: rate * lead(x) * t / gain)
    lead = custom(
        lambda x: gain * gd.cos(rate * x), lambda x, t: -gain * np.array(rate) * wave(x) * t
    )
    compiled = gd.jit(lambda x, order: nested(wave, x, order).detach(), "numpy")
    for _ in range(2):
        expected = rate**8 * np.sin(rate * X)
        assert_allclose(compiled(X, 8).numpy(), expected)
        assert_allclose(func.taylor(wave, X, 20)[-1].numpy(), rate**12 * expected)
        rate += 0.5
        gain += 1
    assert "reverse" not in compiled.explain(X, 4)
    with pytest.raises(TypeError, match="inside an operator"):
        nested(gd.operator(lambda x: custom(gd.sin, lambda x, t: gain * t)(x)), X, 1)


def test_a_rule_may_close_over_an_example(mode):
    def growth(k):
        f = custom(lambda x: gd.exp(k * x), lambda x, t: k * f(x) * t)
        return f

    def through_a_transform(k):
        return custom(gd.exp, lambda x, t: func.jvp(growth(k), (x,), (t,))[1])

    for make in (growth, through_a_transform):
        third = func.vmap(lambda k, x, make=make: func.derivative(make(k), 3)(x))
        assert_allclose(mode(third)(X, 2 * X).numpy(), X**3 * np.exp(2 * X**2))


@pytest.mark.parametrize(
    "first",
    [func.grad, func.jacfwd, func.derivative, lambda f: lambda x: func.vjp(f, x)[1](1.0)[0]],
)
def test_a_derivative_depends_on_a_parameter_that_only_the_rule_reads(mode, first):
    def slope(k):
        return first(custom(gd.sign, lambda x, t: k**2 * x * t))(3.0)

    assert mode(func.grad(slope))(np.array(0.5)).item() == 3
    assert not slope(gd.to_tensor(0.5)).requires_grad


def test_a_rule_may_use_transforms_and_go_on_making_rules(mode):
    def power(n):
        return custom(lambda x: x**n, lambda x, t: n * power(n - 1)(x) * t)

    by_jvp = custom(gd.exp, lambda x, t: func.jvp(sine, (x,), (t,))[1])
    both = mode(lambda x: [func.derivative(f, 2)(x) for f in (power(3), by_jvp)])(X)
    assert_allclose([y.numpy() for y in both], [6 * X, -np.sin(X)])


def test_the_rule_of_a_linear_function_may_be_the_function(mode):
    flip = custom(lambda x: 2 * x[::-1], lambda x, t: flip(t))
    assert_allclose(
        mode(lambda x: nested(lambda x: flip(x) ** 3, x, 2).detach())(X).numpy(), 48 * X
    )
    hidden = custom(lambda x: 2 * x.numpy(), lambda x, t: hidden(t))
    with pytest.raises(TypeError, match="calls it on a tangent"):
        nested(hidden, X, 1)


def test_a_rule_under_vmap_with_a_shared_argument(mode):
    product = custom(gd.multiply, lambda a, b, da, db: 2 * product(a, b) * da + a * db)
    mapped = func.vmap(product, (0, None))
    da, db = mode(func.grad(lambda a, b: mapped(a, b).sum(), (0, 1)))(X, np.array(2.0))
    assert_allclose(da.numpy(), 4 * X)
    assert_allclose(db.numpy(), X.sum())


def test_a_rule_counts_inside_an_operator(mode):
    doubled = gd.operator(lambda x: 2 * identity(x))
    assert_allclose(mode(lambda x: nested(doubled, x, 2).detach())(X).numpy(), 6 * X**2)
    with pytest.raises(TypeError, match="closes over"):
        gd.operator(lambda x: custom(lambda y: x * y, lambda y, t: x * t)(x))(X)


@pytest.mark.parametrize("switch", [gd.prim.enable_prim, gd.prim.disable_prim])
@pytest.mark.parametrize("f", [identity, gd.operator(lambda x: identity(x))])
def test_a_static_program_has_both_modes_and_can_be_saved(switch, f, tmp_path):
    switch()
    with gd.static.program_guard(gd.static.Program()) as program:
        x = gd.static.data("x", [None])
        x.stop_gradient = False
        y = f(x)
        found = [y, *gd.static.gradients(gd.static.gradients(y, x), x)]
        found += gd.static.forward_grad(gd.static.forward_grad(y, x), x)
    gd.prim.enable_prim()
    gd.static.save(program, tmp_path / "program", found)
    for runnable, fetches in [(program, found), gd.static.load(tmp_path / "program")]:
        values = gd.static.Executor("numpy").run(runnable, {"x": X}, fetches)
        assert_allclose(values, [X, 3 * X**2, 3 * X**2])
