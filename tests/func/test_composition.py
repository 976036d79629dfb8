"""Every way to take a first derivative nests with every other."""

import functools
import itertools
import math

import mpmath
import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import func


def by_gd_grad(f):
    def derivative(t):
        t = +t if t.requires_grad else gd.to_tensor(t, stop_gradient=False)
        return gd.grad(f(t), t, create_graph=True)[0]

    return derivative


WAYS = {
    "grad": func.grad,
    "jvp": lambda f: lambda t: func.jvp(f, (t,), (1.0,))[1],
    "vjp": lambda f: lambda t: func.vjp(f, t)[1](1.0)[0],
    "linearize": lambda f: lambda t: func.linearize(f, t)[1](1.0),
    "jacfwd": func.jacfwd,
    "derivative": func.derivative,
    "vmap": lambda f: lambda t: func.vmap(func.jacrev(f))(gd.stack([2 * t, t]))[1],
    "gd.grad": by_gd_grad,
}
# Half the pairs run eagerly and half compiled, like the squares of a chessboard.
PAIRS = [
    (outer, inner, functools.partial(gd.jit, backend="numpy") if (i + j) % 2 else lambda f: f)
    for (i, outer), (j, inner) in itertools.product(enumerate(WAYS), repeat=2)
]
T = sympy.Symbol("t")


def point(value):
    return np.array(value, np.float64)


@func.custom_jvp
def square(x):
    return func.stop_gradient(x * x)


@square.defjvp
def _(primals, tangents):
    return square(*primals), 2 * primals[0] * tangents[0]


class Cube(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensor()[0] ** 2 * g


SECOND_DERIVATIVES = [
    (lambda t: gd.sum(t ** np.array([0.0, 1.0, 2.0])), 0.0, 2),
    (lambda t: gd.where(t > 0, gd.sqrt(t), t * t), -1.0, 2),
    (lambda t: gd.where(t > 0, square(gd.sqrt(t)), t * t), -1.0, 2),
    (gd.tanh, 20.0, -3.3986834042332711e-17),
    (lambda t: 2 * t, 1.0, 0),
    (lambda t: t * t * func.stop_gradient(t), 3.0, 6),
    (lambda t: square(square(t)), 3.0, 108),
    (lambda t: gd.sin(Cube.apply(t)), 1.0, 6 * math.cos(1) - 9 * math.sin(1)),
]


@pytest.mark.parametrize(("outer", "inner", "compile"), PAIRS)
class TestPairs:
    def test_hard_second_derivatives(self, outer, inner, compile):
        for index, (f, at, expected) in enumerate(SECOND_DERIVATIVES):
            result = compile(WAYS[outer](WAYS[inner](f)))(gd.to_tensor(at))
            assert_allclose(result.item(), expected, rtol=1e-9, err_msg=f"case {index}")

    def test_a_closure_is_not_confused_with_the_argument(self, outer, inner, compile):
        def slope(x):
            return WAYS[inner](lambda y: y * (x - y))(x)

        assert compile(WAYS[outer](slope))(gd.to_tensor(1.5)).item() == -1


def test_random_nestings_match_sympy(mode, rng):
    expected = float(sympy.diff(sympy.exp(sympy.sin(T)) / T + T**4, T, 4).subs(T, 0.7))
    for quartic in [lambda t: t**4, lambda t: square(t) ** 2, lambda t: t**4]:

        def f(t, quartic=quartic):
            return gd.exp(gd.sin(t)) / t + quartic(t)

        ways = rng.choice(list(WAYS), 4)
        for way in ways:
            f = WAYS[way](f)
        assert_allclose(mode(f)(point(0.7)).item(), expected, rtol=1e-10, err_msg=str(ways))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "vmap"])
def test_python_may_branch_on_values_outside_jit(way):
    def root(a):
        x = a
        while abs(x * x - a) > 1e-14:
            x = x - (x * x - a) / func.grad(lambda y: y * y)(x)
        return x

    second = WAYS[way](WAYS[way](root))(gd.to_tensor(2.0))
    assert_allclose(second.item(), -(2**-1.5) / 4, rtol=1e-9)


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_descent_can_be_differentiated(way):
    def descend(rate):
        x = gd.to_tensor(1.0)
        for _ in range(5):
            x -= rate * func.grad(lambda y: y * y)(x)
        return x

    assert_allclose(WAYS[way](descend)(gd.to_tensor(0.1)).item(), -10 * 0.8**4)


@pytest.mark.parametrize("way", WAYS)
def test_backward_reaches_what_the_function_closes_over(way, mode):
    w = gd.to_tensor(0.5, stop_gradient=False)
    mode(lambda t: WAYS[way](lambda y: gd.sin(w * y))(t).backward())(point(2.0))
    assert_allclose(w.grad.item(), math.cos(1) - math.sin(1))


@pytest.mark.parametrize("way", WAYS)
def test_transforms_go_through_a_compiled_function(way):
    f = gd.jit(lambda t: t**3, backend="numpy")
    assert_allclose(WAYS[way](WAYS[way](f))(gd.to_tensor(2.0)).item(), 12)


@pytest.mark.parametrize("way", [way for way in WAYS if way != "gd.grad"])
def test_results_keep_float32_and_no_needless_history(way):
    result = WAYS[way](WAYS[way](lambda t: 0.5 * gd.sin(t)))(gd.to_tensor(1, "float32"))
    assert np.asarray(result).dtype == np.float32
    w = gd.to_tensor(3.0, stop_gradient=False)
    with gd.no_grad():
        result = WAYS[way](lambda t: w * t * t)(w)
    assert np.asarray(result) == 18


@pytest.mark.parametrize("way", WAYS)
def test_a_hook_inside_changes_the_derivative(way):
    def f(t):
        y = t * t
        y.register_hook(lambda g: 2 * g)
        return 5 * y

    assert WAYS[way](f)(gd.to_tensor(3.0)).item() == 60


def test_order_twenty_matches_mpmath(mode):
    with mpmath.workdps(60):
        expected = [float(d) for d in mpmath.diffs(lambda t: mpmath.exp(mpmath.sin(t)), 0.5, 20)]

    def f(t):
        return gd.exp(gd.sin(t))

    series, last = mode(lambda t: (func.taylor(f, t, 20), func.derivative(f, 20)(t)))(point(0.5))
    assert_allclose([term.item() for term in series], expected, rtol=1e-10)
    assert_allclose(last.item(), expected[-1], rtol=1e-10)


def test_factorials_do_not_overflow(mode):
    assert_allclose(mode(func.derivative(lambda t: 1 / t, 6))(point(4)).item(), 45 / 1024)


def test_gradients_nested_through_lambdas_are_one_derivative():
    f = gd.sin
    for _ in range(12):
        f = (lambda inner: lambda x: func.grad(inner)(x))(f)
    compiled = gd.jit(f, backend="numpy")
    assert_allclose(compiled(0.5).item(), np.sin(0.5))
    assert "order 12, 12 derivatives carried" in compiled.explain(0.5)


@pytest.mark.parametrize(
    "laplacian",
    [
        func.laplacian,
        lambda f: lambda p: gd.trace(func.hessian(f)(p)),
        lambda f: lambda p: gd.diagonal(func.hessian(f)(p)).sum(),
    ],
)
def test_a_laplacian_collapses_though_the_function_ends_in_sums(laplacian, rng):
    w, points = rng.normal(size=(5, 7)), rng.normal(size=(9, 5))

    def f(p):
        return gd.sin(p @ w).sum() - 2 * gd.exp(p).mean()

    compiled = gd.jit(func.vmap(laplacian(f)), backend="numpy")
    exact = -np.sin(points @ w) @ (w**2).sum(axis=0) - 2 * np.exp(points).mean(axis=1)
    assert_allclose(compiled(points).numpy(), exact)
    assert "order 2, 6 derivatives carried" in compiled.explain(points)
