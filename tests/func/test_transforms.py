"""Arguments, results and errors of each transform."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd
from gradatim import func


def test_grad_of_nested_arguments_with_aux(mode):
    def f(params, name, x):
        y = (params["w"] * x).sum() * params["b"][0]
        return y, {"name": name, "twice": 2 * y}

    def run(w, x):
        params = {"w": w, "b": [3.0, 1.0], "none": None}
        return func.value_and_grad(f, (0, -1), has_aux=True)(params, "f", x)

    (value, aux), (params, x) = mode(run)(np.array([1.0, 2.0]), np.array([4.0, 5.0]))
    assert (value.item(), aux["name"], aux["twice"].item()) == (42, "f", 84)
    assert gd.tree.map(gd.Tensor.tolist, params) == {"w": [12, 15], "b": [14, 0], "none": None}
    assert x.tolist() == [3, 6]


def test_one_tensor_as_two_arguments_is_two_variables(mode):
    def run(x):
        def f(a, b):
            return a * b * b

        return func.grad(func.grad(f, 1), 0)(x, x), func.jvp(f, (x, x), (1.0, 0.0))[1]

    assert [r.item() for r in mode(run)(np.array(3.0))] == [6, 9]


def test_no_transform_touches_grad_or_frees_the_graph():
    w = gd.to_tensor(2.0, stop_gradient=False)
    y = w * w
    slope = func.grad(lambda x: x * x * y)(y)
    assert w.grad is None
    slope.backward()
    assert w.grad.item() == 64


def test_forward_and_reverse_with_trees_and_aux(mode):
    def f(p, y):
        return {"product": p["a"] * y, "constant": 1.0}, p["b"] + 1

    def run(a, y):
        p = {"a": a, "b": a}
        _, slopes, aux = func.jvp(f, (p, y), ({"b": 7.0, "a": 1.0}, 10.0), has_aux=True)
        _, pull_back, same = func.vjp(f, p, y, has_aux=True)
        return slopes, aux, same, pull_back({"constant": 1.0, "product": 2.0})

    result = gd.tree.map(gd.Tensor.item, mode(run)(np.array(2.0), np.array(3.0)))
    assert result == ({"product": 23, "constant": 0}, 3, 3, ({"a": 6, "b": 0}, 4))


def test_a_linearization_keeps_the_values_of_its_call():
    c = gd.to_tensor(3.0)
    _, push = func.linearize(lambda x: c * x, 1.0)
    _, pull = func.vjp(lambda x: c * x, 1.0)
    c.copy_(7.0)
    assert push(1.0).item() == pull(1.0)[0].item() == gd.jit(push)(1.0).item() == 3


@pytest.mark.parametrize("jacobian", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize(
    ("m", "n", "chunk_size"), [(2, 3, None), (40, 3, None), (2, 40, 7), (0, 3, None), (2, 0, None)]
)
def test_jacobians_match_the_closed_form(jacobian, m, n, chunk_size, mode, rng):
    a, x = rng.normal(size=(m, n)), rng.normal(size=(n, 1))

    def f(x, s):
        return {"y": s * (a @ gd.sin(x))[:, 0], "s": s * s}, 2 * s

    result, aux = mode(jacobian(f, (0, 1), True, chunk_size=chunk_size))(x, np.array(2.0))
    assert_allclose(result["y"][0].numpy(), 2 * a[:, :, None] * np.cos(x), strict=True)
    assert_allclose(result["y"][1].numpy(), (a @ np.sin(x))[:, 0], strict=True)
    assert_array_equal(result["s"][0].numpy(), np.zeros((n, 1)), strict=True)
    assert result["s"][1].item() == aux.item() == 4


@pytest.mark.parametrize("n", [0, 1, 3, 34])
def test_second_derivatives_match_the_closed_form(n, mode, rng):
    a, x, v = rng.normal(size=(4, n)), rng.normal(size=n), rng.normal(size=n)
    expected = -a.T @ (np.sin(a @ x)[:, None] * a)

    def f(x):
        return gd.sin(a @ x).sum()

    def run(x):
        return func.hessian(f)(x), func.hvp(f, x, v), *func.value_grad_and_laplacian(f)(x)

    hessian, product, value, gradient, laplacian = mode(run)(x)
    assert_allclose(hessian.numpy(), expected, strict=True)
    assert_allclose(product.numpy(), expected @ v)
    assert_allclose(value.item(), np.sin(a @ x).sum())
    assert_allclose(gradient.numpy(), np.cos(a @ x) @ a)
    assert_allclose(laplacian.item(), np.trace(expected))


def test_a_biharmonic_of_each_point(mode, rng):
    x = rng.normal(size=(5, 2))
    f = func.laplacian(func.laplacian(lambda p: gd.sin(p[0]) * gd.cos(2 * p[1])))
    assert_allclose(mode(func.vmap(f))(x).numpy(), 25 * np.sin(x[:, 0]) * np.cos(2 * x[:, 1]))


def test_taylor_follows_the_direction(mode):
    x, v = np.array([0.1, 0.2]), np.array([2.0, 1.0])
    series = mode(lambda x, v: func.taylor(lambda x: gd.exp(x.sum()), x, 3, v))(x, v)
    assert_allclose([term.item() for term in series], np.exp(0.3) * 3.0 ** np.arange(4))


def test_derivative_applies_to_each_entry(mode):
    x = np.linspace(0, 1, 6).reshape(2, 3)
    for order, expected in [(0, np.sin(2 * x)), (3, -8 * np.cos(2 * x))]:
        result = mode(func.derivative(lambda t, k: gd.sin(k * t), order))(x, 2)
        assert_allclose(result.numpy(), expected, strict=True)


def test_derivative_takes_a_network_of_one_input_but_not_entries_that_interact(mode):
    layer, x = gd.nn.Linear(1, 1), np.linspace(0, 1, 3)[:, None]
    w = layer.weight.item()
    result = mode(func.derivative(lambda x: gd.sin(layer(x)), 2))(x)
    assert_allclose(result.numpy(), -w * w * np.sin(w * x), strict=True)
    with pytest.raises(ValueError, match="features"):
        mode(func.derivative(lambda x: layer(x) - x.mean()))(x)


def test_a_compiled_transform_follows_its_closure():
    scale, array = 2.0, np.ones(2)
    f = gd.jit(func.vmap(func.jacfwd(func.grad(lambda t: scale * (array * t * t).sum()))))
    assert f(np.ones(1)).item() == 8
    scale, array[0] = 3.0, 2
    assert f(np.ones(1)).item() == 18


def test_an_infinite_tangent_leaves_the_value_alone():
    value, slope = func.jvp(gd.exp, (0.0,), (np.inf,))
    assert (value.item(), slope.item()) == (1, np.inf)


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, func.derivative])
def test_a_custom_rule_can_wrap_numpy(transform):
    @functools.partial(func.custom_jvp, nondiff_argnums=(1,))
    def wave(x, kind="sin"):
        return getattr(np, kind)(x.numpy())

    @wave.defjvp
    def _(kind, primals, tangents):
        (x,), (t,) = primals, tangents
        return wave(x, kind), t * (wave(x, "cos") if kind == "sin" else -wave(x))

    assert_allclose(transform(transform(transform(wave)))(0.5).item(), -np.cos(0.5))


def test_a_custom_rule_of_several_arguments_and_results(mode):
    f = func.custom_jvp(lambda x, y: (x + y, {"z": x * y}))
    f.defjvp(lambda p, t: (f(*p), (2 * t[0], {"z": 3 * t[0] + 5 * t[1]})))
    for jacobian in (func.jacfwd, func.jacrev):
        result = mode(jacobian(f, (0, 1)))(np.array(1.0), np.array(1.0))
        assert gd.tree.map(gd.Tensor.item, result) == ((2, 0), {"z": (3, 5)})


def test_a_custom_rule_does_not_drop_a_closure_silently():
    def g(w):
        f = func.custom_jvp(lambda x: w * x)
        f.defjvp(lambda p, t: (f(*p), w * t[0]))
        return f(2.0)

    with pytest.raises(TypeError, match="closes over"):
        func.grad(g)(1.0)


@pytest.mark.parametrize("wrap", [lambda f: f, func.vmap])
def test_forward_mode_refuses_a_backward_step_with_no_history(wrap, mode):
    class Double(gd.PyLayer):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g.detach())

    class Triple(gd.PyLayer):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, g: Triple.apply(g))

    f = wrap(lambda x: Double.apply(x) + x)
    assert mode(func.jacrev(f))(np.ones(1)).item() == 3
    assert mode(func.jacfwd(wrap(Triple.apply)))(np.ones(1)).item() == 3
    with pytest.raises(TypeError, match="detaches its gradient"):
        mode(func.jacfwd(f))(np.ones(1))


def test_functional_call_leaves_the_module_as_it_was():
    layer = gd.nn.Linear(2, 1)
    before = layer.weight.numpy()
    assert func.functional_call(layer, {"weight": np.ones((1, 2))}, np.ones(2)).item() == 2
    with pytest.raises(ValueError, match="features"):
        func.functional_call(layer, {"weight": np.ones((1, 2))}, np.ones(3))
    with pytest.raises(ValueError, match="got 'wait'"):
        func.functional_call(layer, {"wait": np.ones((1, 2))}, np.ones(2))
    assert_array_equal(layer.weight.numpy(), before)
    assert layer.weight.requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: func.grad(gd.sin)(np.ones(2)), TypeError, r"scalar, got float64\[2\]"),
        (lambda: func.grad(lambda x: (x, x))(1.0), TypeError, "scalar, got a tuple"),
        (lambda: func.grad(gd.sin)(1), TypeError, r"floating-point, got int64\[\]"),
        (lambda: func.grad(gd.sin, 1)(1.0), TypeError, "1 positional"),
        (lambda: func.grad(gd.sin, has_aux=True)(1.0), TypeError, "a pair"),
        (lambda: func.grad(3), TypeError, "expected a function"),
        (lambda: func.jvp(gd.sin, 1.0, 1.0), TypeError, "must be tuples"),
        (lambda: func.jvp(gd.sin, (1.0,), (1.0, 1.0)), TypeError, r"as \(\*,\), got \(\*, \*\)"),
        (lambda: func.jvp(gd.sin, (1.0,), (np.ones(2),)), ValueError, r"got float64\[2\]"),
        (lambda: func.jvp(gd.sin, (1.0,), (np.float32(1),)), TypeError, r"got float32\[\]"),
        (lambda: func.vjp(gd.sin, np.ones(2))[1](np.ones(3)), ValueError, r"hold float64\[2\]"),
        (lambda: func.derivative(gd.sin, -1), ValueError, "at least 0, got -1"),
        (lambda: func.taylor(gd.sin, 1.0, 1.5), TypeError, "an integer, got 1.5"),
        (lambda: func.derivative(lambda t: t * np.ones(2))(1.0), TypeError, "a scalar"),
        (lambda: func.laplacian(gd.sin)(np.ones(2)), TypeError, "scalar"),
        (lambda: func.jacrev(lambda x: x > 0)(1.0), TypeError, "floating-point, got bool"),
        (lambda: func.grad(func.custom_jvp(gd.sin))(1.0), TypeError, "defjvp"),
    ],
)
def test_bad_input_says_what_was_expected_and_what_came(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_trace_of_a_hessian_collapses_like_a_laplacian():
    net = gd.nn.MLP([3, 8, 8, 1])

    def f(x):
        return net(x)[0]

    def trace(x):
        h = func.hessian(f)(x)
        return h[0, 0] + h[1, 1] + h[2, 2]

    for laplacian in (trace, func.laplacian(f)):
        report = gd.jit(func.vmap(laplacian), strict=True).explain(np.ones((64, 3)))
        assert "Taylor mode, order 2, 4 derivatives carried" in report


@pytest.mark.parametrize("nested", [False, True])
def test_the_program_grows_polynomially_with_the_order(nested):
    net = gd.nn.MLP([1, 8, 8, 1])

    def count(order):
        def f(t):
            return net(t.reshape(1))[0]

        for _ in range(order if nested else 0):
            f = func.grad(f)
        compiled = gd.jit(func.vmap(f) if nested else func.derivative(f, order))
        return len(compiled.program(np.ones(10)).ops)

    assert count(8) <= 6 * count(4)


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, func.derivative, func.laplacian])
def test_a_function_of_python_floats_raises_instead_of_losing_the_derivative(transform):
    with pytest.raises(TypeError, match="would drop its derivative"):
        transform(lambda x: math.sin(x) * x)(1.0)
    assert transform(lambda x: x.item() * x**2)(1.0).item() == 2
    assert float(gd.to_tensor(3.0, stop_gradient=False)) == 3


@pytest.mark.parametrize(
    "f", [gd.special.softmax, lambda x: x - x.mean(), lambda x: x / gd.linalg.norm(x), gd.cumsum]
)
def test_derivative_refuses_a_function_that_mixes_entries(mode, f):
    with pytest.raises(ValueError, match=r"mixes the entries.*jacobian"):
        mode(gd.func.derivative(f))(np.array([1.0, 2.0, 4.0]))


def test_derivative_takes_a_function_that_sums_within_each_entry():
    x = np.array([1.0, 2.0])
    assert gd.func.derivative(lambda t: gd.sum(t * t))(x).tolist() == [2, 4]
    share = gd.func.derivative(lambda t: gd.special.softmax(gd.stack([t, 0 * t]))[0])
    np.testing.assert_allclose(share(x).numpy(), 0.25 / np.cosh(x / 2) ** 2)


@pytest.mark.parametrize("mode", [gd.jit, lambda f: f], ids=["compiled", "eager"])
def test_a_hessian_on_many_rows_takes_its_columns_in_turn(mode, rng):
    x, w = rng.normal(size=(130, 33)), rng.normal(size=33) / 6
    hessian = func.hessian(lambda w: gd.sum(gd.exp(gd.sum(x * w, axis=1))))
    np.testing.assert_allclose(mode(hessian)(w).numpy(), x.T * np.exp(x @ w) @ x, rtol=1e-10)
    assert "a loop" in gd.jit(hessian).explain(w)
    third = mode(func.grad(lambda w: hessian(w)[0, 1]))(w)
    np.testing.assert_allclose(third.numpy(), x[:, 0] * x[:, 1] * np.exp(x @ w) @ x, rtol=1e-10)
