"""Laplacians along many directions, against differences of the same code on NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim.ir import graph_of, toposort

RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 8)) / 3
POINTS = RNG.normal(size=(5, 12))
LAYERS = RNG.normal(size=(3, 3, 3))
# The central differences of eighth order.
FIRST = np.array([1 / 280, -4 / 105, 1 / 5, -4 / 5, 0, 4 / 5, -1 / 5, 4 / 105, -1 / 280])
SECOND = np.array([-1 / 560, 8 / 315, -1 / 5, 8 / 5, -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560])


def differences(f, x, step=2e-3):
    """Return the first and the second derivative along each coordinate."""
    values = np.array([[f(x + k * step * e) for k in range(-4, 5)] for e in np.eye(x.size)])
    return values @ FIRST / step, values @ SECOND / step**2


def distances(xp, x):
    eye, d = np.eye(x.shape[0]), x[:, None] - x[None]
    return d, xp.sqrt(xp.sum(d * d, axis=2) + eye) * (1 - eye)


def pairs(xp, x, w=W):
    d, r = distances(xp, x)
    g = xp.tanh(xp.concat([d, r[:, :, None]], axis=2) @ w[:4, :5])
    h = xp.tanh(xp.concat([x, xp.mean(g[:, 1:], axis=1)], axis=1) @ w[:, :4])
    envelope = xp.exp(-xp.sqrt(xp.sum(x * x, axis=1, keepdims=True)))
    return xp.linalg.slogdet((h + xp.mean(h, axis=0) + np.eye(4)) * envelope)[1]


def slater(xp, x):
    orbitals = xp.sin(x @ W[:3, :4]) + 2 * np.eye(4)
    return xp.linalg.slogdet(xp.stack([orbitals, orbitals.mT * orbitals]))[1] @ W[0, :2]


def jastrow(xp, x):
    i, j = np.triu_indices(4, 1)
    r = xp.linalg.vector_norm(x[i] - x[j], axis=1)
    return xp.sum(r / (1 + r))


def radial_filters(xp, x):
    basis = xp.exp(-((distances(xp, x)[1][:, :, None] - W[0]) ** 2))
    filters = xp.tanh(xp.tanh(basis @ W + W[1]) @ W[:, :3])
    return xp.sum(xp.sin(xp.sum(filters * x, axis=1))) + xp.sum(filters[:, :, 0] ** 2)


def attention(xp, x):
    h = xp.tanh(x @ W[:3])
    scores = (h @ W) @ h.mT
    weights = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    return xp.sum(xp.sin(weights / xp.sum(weights, axis=1, keepdims=True) @ h))


def particles(xp, x):
    columns = [x[i, j] * x[j, i % 3] for i in range(4) for j in range(3)]
    return xp.sum(xp.cos(xp.reshape(xp.stack(columns), (2, 6))[:, ::-2]) ** 3)


def rules(xp, x):
    a = x @ x.mT + np.eye(4)
    rest = xp.sum(xp.cumulative_prod(xp.sort(x, axis=1), axis=0)) + xp.linalg.det(a / 4)
    return xp.sum(xp.linalg.solve(a, x) ** 2) + xp.sum(xp.linalg.eigvalsh(a) ** 0.5) + rest


def phases(xp, x):
    return xp.linalg.slogdet(xp.exp(1j * (x @ W[:3, :4])) + 3 * np.eye(4))[1]


def activations(xp, x):
    """Each function of one array ends in another primitive."""
    h = (x - xp.mean(x, axis=0)) @ W[:3]
    h = -xp.tanh((h + xp.sin(h)) @ W) @ W
    return xp.sum(((1 - xp.exp(-h * h)) @ W) * xp.sum(h * xp.cos(h) / 3, axis=0))


def flat_sides(xp, x):
    return xp.sum(xp.sqrt(xp.maximum(x, 0.0)) * xp.atan2(x, x[::-1] + 3))


def untaken_diagonal(xp, x):
    d = x[:, None] - x[None]
    return xp.sum(xp.where(np.eye(4, dtype=bool), 0.0, xp.sqrt(xp.sum(d * d, axis=2))) ** 1.5)


MODELS = [pairs, slater, jastrow, attention, particles, rules, phases]
MODELS += [radial_filters, activations, flat_sides, untaken_diagonal]


def of_coordinates(model, xp):
    return lambda x: model(xp, xp.reshape(x, (4, 3)))


@pytest.mark.parametrize("model", MODELS)
def test_the_gradient_and_the_laplacian_match_differences(model):
    both = gd.func.vmap(gd.func.value_grad_and_laplacian(of_coordinates(model, gd)))
    compiled = gd.jit(both, backend="native" if model in (pairs, attention) else "numpy")
    assert "12 directions as an axis" in compiled.explain(POINTS)
    for x, _, gradient, laplacian in zip(POINTS, *compiled(POINTS), strict=True):
        first, second = differences(
            of_coordinates(model, np), x, step=5e-4 + 1e-3 * (model is rules)
        )
        assert_allclose(gradient, first, rtol=1e-6, atol=1e-8)
        assert_allclose(laplacian, second.sum(), rtol=1e-6, atol=1e-6)


def test_nested_gradients_take_masses_and_first_derivatives():
    masses = np.array([1.0, 2, 0, 4, 1, 1, 0.5, 0, 3, 1, 1, 7])

    def operator(points):
        x = gd.variable(points)
        u = gd.func.vmap(of_coordinates(pairs, gd))(x)
        (g,) = gd.grad(u, x, create_graph=True)
        terms = [
            m * gd.grad(g[:, i], x, create_graph=True)[0][:, i] for i, m in enumerate(masses) if m
        ]
        return sum(terms) - g[:, 2] + 3 * g[:, 4]

    compiled = gd.jit(operator)
    assert "10 directions as an axis" in compiled.explain(POINTS)
    found = [differences(of_coordinates(pairs, np), x) for x in POINTS]
    expected = [second @ masses - first[2] + 3 * first[4] for first, second in found]
    assert_allclose(compiled(POINTS), expected, rtol=1e-6)


@pytest.mark.parametrize("model", [pairs, lambda xp, x, w: untaken_diagonal(xp, x @ w[:3, :3])])
def test_a_gradient_passes_through_the_laplacian(model):
    def loss(w):
        laplacian = gd.func.laplacian(lambda x: model(gd, gd.reshape(x, (4, 3)), w))
        return gd.sum(gd.func.vmap(laplacian)(POINTS[:2]))

    def reference(t):
        f = lambda x: model(np, x.reshape(4, 3), W + t * W.T)  # noqa: E731
        return sum(differences(f, x, 5e-3)[1].sum() for x in POINTS[:2])

    (expected,), _ = differences(reference, np.zeros(1), 2e-3)
    assert_allclose(np.sum(gd.jit(gd.func.grad(loss))(W).numpy() * W.T), expected, rtol=1e-5)


def planned(f, particles):
    laplacian = gd.jit(gd.func.laplacian(f))
    return toposort(graph_of(laplacian.program(np.ones((particles, 3)))).outputs)


def test_pairs_carry_six_derivatives_in_a_graph_of_fixed_size():
    def f(x):
        return gd.sum(gd.tanh(gd.tanh(distances(gd, x)[0] @ W[:3]) @ W)) ** 2

    few, many = planned(f, 6), planned(f, 20)
    assert len(few) == len(many)
    assert max(node.type.size for node in many) == 6 * 20 * 20 * 8


def test_a_network_of_the_distance_takes_no_stack_even_for_unknown_pairs():
    i, j = np.triu_indices(10, 1)

    def f(x):
        r = gd.linalg.vector_norm(x[i] - x[j], axis=1, keepdims=True)
        return gd.sum(gd.tanh(gd.tanh(r @ W[:1]) @ W) @ W[0]) ** 2

    assert max(node.type.size for node in planned(f, 10)) <= 30 * 45 * 3


def test_loops_and_checkpoints_on_the_path():
    def layer(xp, h, w):
        return xp.tanh((h - xp.mean(h, axis=0)) @ w)

    def looped(x):
        step = gd.func.checkpoint(lambda h, w: (layer(gd, h, w), gd.sum(h**3)))
        h, sums = gd.func.scan(step, gd.reshape(x, (4, 3)), LAYERS)
        return gd.sum(h * h) * gd.sum(sums)

    def unrolled(x):
        h, total = x.reshape(4, 3), 0
        for w in LAYERS:
            h, total = layer(np, h, w), total + np.sum(h**3)
        return np.sum(h * h) * total

    compiled = gd.jit(gd.func.laplacian(looped), backend="numpy")
    assert "12 directions as an axis" in compiled.explain(POINTS[0])
    assert_allclose(compiled(POINTS[0]), differences(unrolled, POINTS[0])[1].sum(), rtol=1e-7)


def quartic(x):
    """Its Hessian is 4 |x|² + 8 x xᵀ, so its Laplacian is (4 n + 8) |x|²."""
    return gd.sum(x * x) ** 2


@pytest.mark.parametrize("n", [36, 150])
@pytest.mark.parametrize("read", [gd.trace, lambda h: gd.sum(gd.diagonal(h.detach()))])
def test_the_trace_of_a_large_hessian_is_a_laplacian(read, n):
    x = np.linspace(-1, 2, n)
    compiled = gd.jit(lambda x: read(gd.func.hessian(quartic)(x)), backend="numpy")
    assert_allclose(compiled(x), (4 * n + 8) * x @ x)
    assert max(node.type.size for node in toposort(graph_of(compiled.program(x)).outputs)) == n


def test_a_large_hessian_keeps_its_other_uses():
    x = np.linspace(-1, 2, 36)
    expected = 4 * (x @ x) * np.eye(36) + 8 * np.outer(x, x)

    @gd.jit(backend="numpy")
    def uses(x):
        x = gd.variable(x)
        (h,), aux = gd.func.hessian(lambda x: ([quartic(x)], x[0]), has_aux=True)(x)
        other, third = gd.func.hessian(quartic)(x), gd.func.hessian(quartic)(x)
        for_x, for_matrix = gd.grad(gd.trace(other), x)[0], gd.grad(gd.trace(third), third)[0]
        return h[3, 3], h[3, 4], aux, for_x, for_matrix

    wanted = expected[3, 3], expected[3, 4], x[0], 2 * (4 * 36 + 8) * x, np.eye(36)
    for found, value in zip(uses(x), wanted, strict=True):
        assert_allclose(found, value, atol=1e-12)
