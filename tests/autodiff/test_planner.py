"""Which spellings get Taylor mode, what they cost, and when the planner stands aside."""

import re
import sys

import mpmath
import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim.ir import graph_of

W = np.array([[0.5, -1.0, 0.25], [0.75, 0.5, -0.5]])
V = np.array([[1.0], [-2.0], [0.5]])
X, T = sympy.symbols("x t")
U = sum(v * sympy.tanh(a * X + b * T) for (a, b), (v,) in zip(W.T, V, strict=True))


def leaf(value):
    return gd.variable(value)


def net(x):
    return gd.tanh(x @ W) @ V


def d(y, x):
    return gd.grad(y, x, create_graph=True)[0]


def modes(function, *args):
    lines = gd.jit(function, backend="numpy").explain(*args).splitlines()
    return [line.split(": ", 1)[1] for line in lines if line.startswith("grad at")]


def carried(function, *args):
    lines = modes(function, *args)
    assert lines and all(line.startswith("Taylor") for line in lines), lines
    return max(int(re.search(r"(\d+) derivatives", line)[1]) for line in lines)


def one_matrix(gradient, column):
    def laplacian(points):
        x = leaf(points)
        first = gradient(net(x), x)
        return sum(column(gradient(column(first, i), x), i) for i in range(2))

    return laplacian


def separate_leaves(points):
    x, t = leaf(points[:, :1]), leaf(points[:, 1:])
    u_x, u_t = gd.grad(net(gd.concat([x, t], axis=1)), [x, t], create_graph=True)
    return d(u_x, x) + d(u_t, t)


def stacked_vectors(points):
    x, t = leaf(points[:, 0]), leaf(points[:, 1])
    u = net(gd.stack([x, t], axis=1))
    return d(d(u, x), x) + d(d(u, t), t)


def computed_input(points):
    x = 2 * gd.sqrt(leaf(points) ** 2 / 4)
    first = d(net(x), x)
    return d(first[:, 0], x)[:, 0] + d(first[:, 1], x)[:, 1]


def rows_last(points):
    x = leaf(points.T)
    first = d(V.T @ gd.tanh(W.T @ x), x)
    return d(first[0], x)[0] + d(first[1], x)[1]


def grid(points):
    x = leaf(points.reshape(3, -1, 2))
    first = d(net(x), x)
    return d(first[..., 0], x)[..., 0] + d(first[..., 1], x)[..., 1]


def last_without_graph(points):
    x = leaf(points)
    first = d(net(x), x)
    return sum(gd.grad(first[:, i], x, retain_graph=True)[0][:, i] for i in range(2))


def by_seed(points):
    x = leaf(points)
    first = d(net(x), x)
    seeds = [gd.broadcast_to(gd.eye(2)[i], x.shape) for i in range(2)]
    return sum(gd.grad(first, x, seeds[i], create_graph=True)[0][:, i] for i in range(2))


def hessian_diagonal(points):
    x = leaf(points)
    first = d(net(x), x)
    return gd.stack([d(first[:, i], x)[:, i] for i in range(2)], axis=1).sum(axis=1)


def with_ones(y, x):
    return gd.grad(y, x, gd.ones_like(y), create_graph=True)[0]


LAPLACIANS = {
    "sum": one_matrix(lambda y, x: d(y.sum(), x), lambda g, i: g[:, i]),
    "no seed": one_matrix(d, lambda g, i: g[:, i]),
    "ones": one_matrix(with_ones, lambda g, i: g[:, i : i + 1]),
    "mean": one_matrix(lambda y, x: d(y.mean() * len(y), x), lambda g, i: g[..., i]),
    "transposed": one_matrix(d, lambda g, i: g.T[i]),
    "separate leaves": separate_leaves,
    "stacked vectors": stacked_vectors,
    "computed input": computed_input,
    "rows last": rows_last,
    "grid": grid,
    "last without graph": last_without_graph,
    "stacked and summed": hessian_diagonal,
    "by seed": by_seed,
}


def exact(expression, points):
    return sympy.lambdify((X, T), expression)(*points.T)


@pytest.fixture
def points(rng):
    return rng.uniform(0.1, 1, (21, 2))


@pytest.mark.parametrize("name", LAPLACIANS)
def test_each_spelling_of_a_laplacian_is_right(mode, name, points):
    result = mode(LAPLACIANS[name])(points).numpy().ravel()
    assert_allclose(result, exact(U.diff(X, 2) + U.diff(T, 2), points), atol=1e-13)


@pytest.mark.parametrize("name", LAPLACIANS)
def test_each_spelling_of_a_laplacian_collapses(name, points):
    # A zero in a seed is a real one, so the mixed derivative that it multiplies is computed.
    assert carried(LAPLACIANS[name], points) == (5 if name == "by seed" else 3)


def test_divergence_of_a_flux(mode, points):
    def diffusion(points):
        x = leaf(points)
        u = net(x)
        flux = (1 + u * u) * d(u, x)
        return d(flux[:, 0], x)[:, 0] + d(flux[:, 1], x)[:, 1]

    expected = sum(((1 + U * U) * U.diff(s)).diff(s) for s in (X, T))
    assert_allclose(mode(diffusion)(points).numpy(), exact(expected, points), atol=1e-13)
    assert carried(diffusion, points) == 3


def test_a_biharmonic_collapses(mode, points):
    def biharmonic(points):
        x = leaf(points)

        def laplacian(u):
            first = d(u, x)
            return d(first[:, 0], x)[:, 0] + d(first[:, 1], x)[:, 1]

        return laplacian(laplacian(net(x)))

    expected = U.diff(X, 4) + 2 * U.diff(X, 2, T, 2) + U.diff(T, 4)
    assert_allclose(mode(biharmonic)(points).numpy(), exact(expected, points), atol=1e-12)
    assert carried(biharmonic, points) == 8


def test_points_that_a_derivative_has_moved_still_get_taylor_mode(points):
    def moved(points):
        x = leaf(points)
        return LAPLACIANS["sum"]((x + 0.1 * d(net(x), x)[:, :1]).detach())

    expected = exact(U.diff(X, 2) + U.diff(T, 2), points + 0.1 * exact(U.diff(X), points)[:, None])
    assert_allclose(gd.jit(moved)(points).numpy(), expected, atol=1e-13)
    assert carried(moved, points) == 3


def test_mixed_derivatives_are_one_value(points):
    def mixed(points):
        x = leaf(points)
        first = d(net(x), x)
        return d(first[:, 0], x)[:, 1], d(first[:, 1], x)[:, 0]

    first, second = graph_of(gd.jit(mixed).program(points)).outputs
    assert first is second


@pytest.mark.parametrize("with_graph", [False, True])
@pytest.mark.parametrize("sizes", [[2, 3, 1], [2, 30, 30, 1]])
def test_parameters_take_one_backward_pass_over_taylor_mode(sizes, with_graph, points):
    model, viscosity = gd.nn.MLP(sizes), leaf(0.1)

    def step(points):
        x = leaf(points)
        first = d(model(x), x)
        second = d(first[:, 0], x)
        loss = gd.mean((first[:, 1] - viscosity * second[:, 0]) ** 2)
        return gd.grad(loss, [viscosity, *model.parameters()], create_graph=with_graph)

    lines = modes(step, points)
    assert [line.split()[0] for line in lines] == ["Taylor", "Taylor", "reverse"]
    assert with_graph or "one backward pass gives all" in lines[-1]
    for result, expected in zip(gd.jit(step)(points), step(points), strict=True):
        assert_allclose(result.numpy(), expected.numpy(), atol=1e-13)


def test_the_program_grows_polynomially_with_the_order(points):
    def derivative(points, order):
        x = leaf(points)
        u = net(x)[:, 0]
        for _ in range(order):
            u = d(u, x)[:, 0]
        return u

    function = gd.jit(derivative, backend="numpy")
    sizes = [len(function.program(points, order).ops) for order in (5, 10)]
    assert sizes[1] < 4.5 * sizes[0]
    with mpmath.workdps(30):
        tenth = [[float(mpmath.diff(mpmath.tanh, z, 10)) for z in row] for row in points[:3] @ W]
    assert_allclose(function(points, 10).numpy()[:3], (tenth * W[0] ** 10) @ V[:, 0], rtol=1e-9)


def test_a_laplacian_in_many_dimensions_carries_one_more_than_the_gradient(rng):
    def laplacian(points):
        x = leaf(points)
        first = d(gd.sin((x * x).sum(axis=1)), x)
        return sum(d(first[:, i], x)[:, i] for i in range(20))

    points = rng.normal(size=(5, 20))
    r = (points**2).sum(axis=1)
    result = gd.jit(laplacian, backend="numpy")(points)
    assert_allclose(result.numpy(), 40 * np.cos(r) - 4 * r * np.sin(r), rtol=1e-11)
    assert carried(laplacian, points) == 21


def _hooked(x):
    hidden = x * 1
    hidden.register_hook(lambda gradient: gradient)
    return d(hidden**2, x)


def _cut(x):
    hidden = x * 1
    return gd.grad(hidden * x, x, create_graph=True, no_grad_vars=hidden)[0]


@pytest.mark.parametrize(
    ("gradient", "shape", "reason"),
    [
        (lambda x: d((x - x.mean(axis=0)) ** 3, x), (40, 2), "mean mixes the rows"),
        (lambda x: d((x - x.mean(axis=0)) ** 3, x), (4000, 2), "mean mixes the rows"),
        (lambda x: gd.grad((x - x.mean(axis=0)) ** 3, x)[0], (40, 2), "one backward pass"),
        (lambda x: d(gd.sin(x @ x.T), x), (40, 2), "matmul mixes the rows"),
        (lambda x: d(gd.sin((x * x).sum(axis=1)), x), (40, 15), "takes 2 passes"),
        (lambda x: d(gd.sin((x * x).sum(axis=1)), x), (40, 100), "takes 2 passes"),
        (_hooked, (40, 1), "a hook or a PyLayer"),
        (_cut, (40, 1), "no_grad_vars"),
    ],
)
def test_explain_says_why_reverse_mode_was_chosen(gradient, shape, reason):
    (line,) = modes(lambda points: gradient(leaf(points)), np.ones(shape))
    assert line.startswith("reverse mode") and reason in line


def _chain(points, length):
    x = y = leaf(points)
    for _ in range(length):
        y = gd.sin(y) * 1.0001
    return gd.grad(d(y, x).sum(), x)[0]


def _time_steps(points, length):
    q = leaf(points)
    for _ in range(length // 5):
        q = q - 0.1 * d(gd.sin((q * q).sum(axis=1)), q)
    return q


def _pendulums(points, length):
    k, x, v = leaf(points[0, 0]), points[:, 0], points[:, 1]
    for _ in range(length):
        x, v = x + 0.1 * v, v - 0.1 * k * gd.sin(x)
    return gd.grad(gd.mean(x * x), k)


@pytest.mark.parametrize("function", [_chain, _time_steps, _pendulums])
def test_tracing_a_long_chain_takes_linear_work(function):
    def lines_run(length):
        count = 0

        def note(frame, event, arg):
            nonlocal count
            count += 1
            return note

        previous = sys.gettrace()
        sys.settrace(note)
        try:
            gd.jit(function, backend="numpy").program(np.ones((4, 3)), length)
        finally:
            sys.settrace(previous)
        return count

    lines_run(10)
    assert lines_run(160) < 4.5 * lines_run(40)


def test_a_chain_deeper_than_the_stack():
    x, length = np.array([0.5, 1.0]), 600
    y, slope, curvature = x, 1, 0
    for _ in range(length):
        curvature = 1.0001 * (np.cos(y) * curvature - np.sin(y) * slope**2)
        y, slope = 1.0001 * np.sin(y), 1.0001 * np.cos(y) * slope
    assert_allclose(gd.jit(_chain, backend="numpy")(x, length).numpy(), curvature, rtol=1e-9)
