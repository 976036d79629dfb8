"""Time training steps of varied models beside the same code in JAX and PyTorch.

The peers get nested reverse mode, as written. Needs jax and torch.
"""

import itertools
import statistics
import sys
import time

import numpy as np

import gradatim as gd

RNG = np.random.default_rng(2)
MODELS = {}


def dense(*sizes):
    pairs = itertools.pairwise(sizes)
    return [RNG.normal(0, 1 / np.sqrt(a), shape) for a, b in pairs for shape in ((a, b), (b,))]


def model(weights, *shapes):
    """Declare a loss of `(xp, d, weights, *points)`. `d(f)` is the gradient of the sum of f."""

    def declare(loss):
        MODELS[loss.__name__] = loss, weights, [RNG.uniform(-1, 1, shape) for shape in shapes]

    return declare


def mlp(weights, x, activation):
    for index in range(0, len(weights), 2):
        x = (activation(x) if index else x) @ weights[index] + weights[index + 1]
    return x


def partial(d, f, axis):
    return lambda x: d(f)(x)[:, axis]


def heat(d, f, x):
    return partial(d, f, 1)(x) - 0.1 * partial(d, partial(d, f, 0), 0)(x)


@model(dense(2, 37, 37, 37, 1), (3001, 2))
def sine_with_hard_constraint(xp, d, w, x):
    return xp.mean(heat(d, lambda x: (1 - x[:, 0] ** 2) * mlp(w, x, xp.sin)[:, 0], x) ** 2)


@model([RNG.normal(size=(2, 16)), *dense(32, 48, 48, 1)], (3000, 2))
def fourier_silu(xp, d, w, x):
    def u(x):
        features = xp.concat([xp.sin(x @ w[0]), xp.cos(x @ w[0])], axis=1)
        return mlp(w[1:], features, lambda z: z / (1 + xp.exp(-z)))[:, 0]

    return xp.mean(heat(d, u, x) ** 2)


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

    residual = partial(d, u, 1)(x) - w[0] * partial(d, partial(d, u, 0), 0)(x)
    return xp.mean(residual**2) + 10 * xp.mean(u(boundary) ** 2)


@model(dense(2, 30, 30, 30, 1), (4400, 2))
def ranges_of_stacked_rows(xp, d, w, x):
    def u(x):
        return mlp(w, x, xp.tanh)[:, 0]

    return xp.mean(heat(d, u, x)[400:] ** 2) + xp.mean((u(x)[:200] - u(x)[200:400]) ** 2)


@model(dense(1, 32, 32, 1), (256, 8, 3))
def forces_from_pair_distances(xp, d, w, x):
    def energy(x):
        squares = xp.sum((x[:, :, None] - x[:, None]) ** 2, axis=3, keepdims=True)
        return mlp(w, xp.sqrt(squares + 0.01), xp.tanh)

    return xp.mean((d(energy)(x) - x) ** 2)


def taped(xp, leaf, grad, loss):
    def step(weights, points):
        weights, points = [leaf(w) for w in weights], [leaf(x) for x in points]
        gradients = {}

        def d(f):
            # Like a user's own code, this takes each gradient once.
            def gradient(x):
                key = f.__code__, *[id(cell.cell_contents) for cell in f.__closure__ or ()], id(x)
                if key not in gradients:
                    # Keeping `f` keeps the ids in its key from being reused.
                    gradients[key] = f, grad(f(x).sum(), [x], create_graph=True)[0]
                return gradients[key][1]

            return gradient

        return grad(loss(xp, d, weights, *points), weights, allow_unused=True)

    return step


def seconds(step, *args):
    # Let the threads of the library before this one stop spinning.
    time.sleep(0.5)
    times = []
    while len(times) < 7 or sum(times[2:]) < 0.5:
        start = time.perf_counter()
        result = step(*args)
        times.append(time.perf_counter() - start)
    pairs = zip(args[0], result, strict=True)
    flat = np.concatenate(
        [np.zeros(w.size) if g is None else np.ravel(g.tolist()) for w, g in pairs]
    )
    return statistics.median(times[2:]), flat


def main():
    import jax
    import jax.numpy as jnp
    import torch

    jax.config.update("jax_enable_x64", True)
    ratios = []
    for name in sys.argv[1:] or MODELS:
        loss, weights, points = MODELS[name]
        ours = gd.jit(
            taped(gd, lambda a: gd.to_tensor(a, stop_gradient=False), gd.grad, loss), strict=True
        )
        in_torch = taped(
            torch, lambda a: torch.tensor(a, requires_grad=True), torch.autograd.grad, loss
        )

        def jax_loss(weights, points, loss=loss):
            return loss(jnp, lambda f: jax.grad(lambda x: f(x).sum()), weights, *points)

        in_jax = jax.jit(jax.grad(jax_loss))
        own, got = seconds(ours, weights, points)
        peer, want = seconds(lambda *a, f=in_jax: jax.block_until_ready(f(*a)), weights, points)
        ratios.append(min(peer, seconds(in_torch, weights, points)[0]) / own)
        if not np.linalg.norm(got - want) < 1e-10 * np.linalg.norm(want):
            sys.exit(f"{name}: the gradients differ from JAX's.")
        print(f"{name}: {own * 1e3:.1f} ms, {ratios[-1]:.1f}x the faster peer", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
