"""Varied models and losses, each written once for every array library.

A loss takes `(xp, d, weights, *points)`. `d(f)` is the gradient of the sum of `f`, as a function,
and `d(f, k)` is the derivative of `f` along column k. `xp.forward(f, k)` is that by `jvp`.
"""

import itertools

import numpy as np

RNG = np.random.default_rng(2)
MODELS = {}


def dense(*sizes):
    pairs = itertools.pairwise(sizes)
    return [RNG.normal(0, 1 / np.sqrt(a), shape) for a, b in pairs for shape in ((a, b), (b,))]


def model(weights, *shapes):
    def declare(loss):
        MODELS[loss.__name__] = loss, weights, [RNG.uniform(-1, 1, shape) for shape in shapes]

    return declare


def mlp(weights, x, activation):
    for index in range(0, len(weights), 2):
        x = (activation(x) if index else x) @ weights[index] + weights[index + 1]
    return x


def heat(d, f, x):
    return d(f, 1)(x) - 0.1 * d(d(f, 0), 0)(x)


@model(dense(2, 37, 37, 37, 1), (3001, 2))
def sine_with_hard_constraint(xp, d, w, x):
    return xp.mean(heat(d, lambda x: (1 - x[:, 0] ** 2) * mlp(w, x, xp.sin)[:, 0], x) ** 2)


@model([RNG.normal(size=(2, 16)), *dense(32, 48, 48, 1)], (3000, 2))
def fourier_silu(xp, d, w, x):
    def u(x):
        features = xp.concat([xp.sin(x @ w[0]), xp.cos(x @ w[0])], axis=1)
        return mlp(w[1:], features, lambda z: z / (1 + xp.exp(-z)))[:, 0]

    return xp.mean(heat(d, u, x) ** 2)


@model(dense(2, 27, 27, 27, 1), (2999, 2))
def gelu_third_order(xp, d, w, x):
    def u(x):
        return mlp(w, x, lambda z: z * (1 + xp.erf(z / 2**0.5)) / 2)[:, 0]

    u_x = d(u, 0)
    return xp.mean((d(u, 1)(x) + 6 * u(x) * u_x(x) + d(d(u_x, 0), 0)(x)) ** 2)


@model([*dense(2, 32), *dense(2, 32), *dense(2, 32, 32, 32, 1)], (3000, 2))
def gated_with_log_loss(xp, d, w, x):
    def u(x):
        a, b = xp.tanh(x @ w[0] + w[1]), xp.tanh(x @ w[2] + w[3])
        return mlp(w[4:], x, lambda z: a + xp.tanh(z) * (b - a))[:, 0]

    return xp.log(xp.mean(heat(d, u, x) ** 2))


@model(dense(2, 32, 32, 32, 1), (3000, 2))
def residual_with_layer_norm(xp, d, w, x):
    def u(x):
        h = x @ w[0] + w[1]
        for index in (2, 4):
            centred = h - xp.mean(h, axis=1, keepdims=True)
            normal = centred / xp.sqrt(xp.mean(centred**2, axis=1, keepdims=True) + 1e-5)
            h = h + xp.tanh(normal @ w[index] + w[index + 1])
        return (h @ w[6])[:, 0]

    return xp.mean(heat(d, u, x) ** 2)


@model([np.ones(()), *dense(2, 30, 30, 30, 1)], (4000, 2), (400, 2))
def boundary_and_learned_coefficient(xp, d, w, x, boundary):
    def u(x):
        return mlp(w[1:], x, xp.tanh)[:, 0]

    residual = d(u, 1)(x) - w[0] * d(d(u, 0), 0)(x)
    return xp.mean(residual**2) + 10 * xp.mean(u(boundary) ** 2)


@model(dense(2, 40, 40, 40, 2), (3000, 1), (3000, 1))
def two_outputs_of_separate_leaves(xp, d, w, x, t):
    def both(x, t):
        return mlp(w, xp.concat([x, t], axis=1), xp.tanh)

    def parts(k):
        along_x, along_t = lambda x: both(x, t)[:, k], lambda t: both(x, t)[:, k]
        return along_x(x), d(along_t, 0)(t), d(d(along_x, 0), 0)(x)

    (u, u_t, u_xx), (v, v_t, v_xx) = parts(0), parts(1)
    density = u * u + v * v
    return xp.mean((u_t + v_xx / 2 + density * v) ** 2 + (v_t - u_xx / 2 - density * u) ** 2)


@model([*dense(2, 24, 24, 24, 1), *dense(2, 16, 16, 1)], (3000, 2))
def two_networks_with_a_robust_loss(xp, d, w, x):
    def u(x):
        return mlp(w[:8], x, xp.tanh)[:, 0]

    def flux(axis):
        slope = d(u, axis)
        return lambda x: xp.exp(mlp(w[8:], x, xp.tanh)[:, 0]) * slope(x)

    residual = d(flux(0), 0)(x) + d(flux(1), 1)(x) - 1
    return xp.sqrt(xp.mean(xp.log(1 + residual**2)))


@model(dense(2, 30, 30, 30, 1), (4400, 2))
def ranges_of_stacked_rows(xp, d, w, x):
    def u(x):
        return mlp(w, x, xp.tanh)[:, 0]

    return xp.mean(heat(d, u, x)[400:] ** 2) + xp.mean((u(x)[:200] - u(x)[200:400]) ** 2)


@model(dense(2, 32, 32, 32, 1), (4096, 2), (32, 32))
def causal_weights(xp, d, w, x, earlier):
    squares = heat(d, lambda x: mlp(w, x, xp.tanh)[:, 0], x) ** 2
    chunks = xp.mean(xp.reshape(squares, (32, -1)), axis=1)
    return xp.mean(xp.detach(xp.exp(-(earlier * earlier) @ chunks)) * chunks)


@model([*dense(20, 32, 32), *dense(2, 32, 32, 32)], (1000, 2), (50, 20))
def deep_operator_network(xp, d, w, x, sensors):
    # The 50 functions share one pass through the trunk, and the points are on the last axis.
    def u(x):
        return mlp(w[:4], sensors, xp.tanh) @ xp.tanh(mlp(w[4:], x, xp.tanh)).T

    return xp.mean((heat(xp.forward, u, x) + u(x) ** 2) ** 2)


@model(dense(1, 32, 32, 1), (256, 8, 3))
def forces_from_pair_distances(xp, d, w, x):
    def energy(x):
        squares = xp.sum((x[:, :, None] - x[:, None]) ** 2, axis=3, keepdims=True)
        return mlp(w, xp.sqrt(squares + 0.01), xp.tanh)

    return xp.mean((d(energy)(x) - x) ** 2)


def radial_basis(xp, offsets, centres):
    distances = xp.sqrt(xp.sum(offsets**2, axis=-1, keepdims=True) + 0.01)
    return xp.exp(-4 * (distances - centres) ** 2)


@model([*dense(16, 32, 32), *dense(32, 32, 1)], (32, 16, 3), (32, 16, 32), (16,))
def forces_from_messages_on_pairs(xp, d, w, x, species, centres):
    def energy(x):
        filters = mlp(w[:4], radial_basis(xp, x[:, :, None] - x[:, None], centres + 1), xp.tanh)
        return mlp(w[4:], xp.mean(filters * species[:, None], axis=2), xp.tanh)

    return xp.mean((d(energy)(x) - x) ** 2)


SENDERS, RECEIVERS = RNG.integers(0, 500, 8000), np.repeat(np.arange(500), 16)


@model([*dense(16, 32, 32), *dense(32, 32, 1)], (500, 3), (500, 32), (16,))
def forces_from_messages_on_edges(xp, d, w, x, species, centres):
    def energy(x):
        filters = mlp(w[:4], radial_basis(xp, x[SENDERS] - x[RECEIVERS], centres + 1), xp.tanh)
        messages = xp.index_add(0 * species, RECEIVERS, filters * species[SENDERS])
        return mlp(w[4:], messages / 16, xp.tanh)

    return xp.mean((d(energy)(x) - x) ** 2)


def stacked(count, *sizes):
    members = zip(*[dense(*sizes) for _ in range(count)], strict=True)
    return [np.stack(list(map(np.atleast_2d, arrays))) for arrays in members]


@model(stacked(5, 2, 24, 24, 24, 1), (2000, 2))
def ensemble_of_five(xp, d, w, x):
    return xp.mean(heat(xp.forward, lambda x: mlp(w, x, xp.tanh)[:, :, 0], x) ** 2)
