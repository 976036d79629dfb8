"""Time ordinary array code under `gd.jit`, beside JAX and beside eager mode. Needs jax."""

import sys
from functools import partial

import numpy as np
from models import dense, mlp
from timing import restart_with_generous_malloc, seconds

import gradatim as gd

RNG = np.random.default_rng(3)


def classifier(xp, weights, x, labels):
    logits = mlp(weights, x, lambda z: xp.maximum(z, 0))
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    return xp.mean(xp.log(xp.sum(xp.exp(logits), axis=1)) - xp.sum(logits * labels, axis=1))


def first_order_step(xp, x, labels, *weights):
    if xp is gd:
        weights = [gd.variable(w) for w in weights]
        return gd.grad(classifier(gd, weights, x, labels), weights)
    return sys.modules["jax"].grad(partial(classifier, xp))(weights, x, labels)


def diffusion(xp, u):
    for _ in range(4):
        u = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u


def softmax(xp, a):
    powers = xp.exp(a - xp.max(a, axis=1, keepdims=True))
    return powers / xp.sum(powers, axis=1, keepdims=True)


def normal(*shapes):
    return [RNG.normal(size=shape) for shape in shapes]


CASES = {
    "784-256-256-10": (
        first_order_step,
        [*normal((128, 784), (128, 10)), *dense(784, 256, 256, 10)],
    ),
    "elementwise": (lambda xp, a, b: xp.tanh(a) * b + xp.exp(-a * a), normal(10**6, 10**6)),
    "tiny": (lambda xp, a, b: xp.sum(xp.sin(a) * b), normal(10, 10)),
    "dot": (lambda xp, a, b: xp.sum(a * b), normal(10**6, 10**6)),
    "stencil": (diffusion, normal((512, 512))),
    "symmetrise": (lambda xp, a: a + a.T, normal((1000, 1000))),
    "softmax": (softmax, normal((1000, 1000))),
    "column sums": (lambda xp, a: xp.sum(a * a, axis=0), normal((1000, 1000))),
    "matrix by vector": (lambda xp, a, v: a @ v, normal((1500, 1500), 1500)),
    "square product": (lambda xp, a, b: xp.tanh(a @ b), normal((768, 768), (768, 768))),
    "gram matrix": (lambda xp, a: a.T @ a, normal((2000, 300))),
    "batched product": (lambda xp, a, b: a @ b, normal((32, 96, 96), (32, 96, 96))),
}


def main():
    restart_with_generous_malloc()
    import jax

    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or CASES:
        function, arrays = CASES[name]
        for dtype in ("float32", "float64"):
            tensors = [gd.to_tensor(array, dtype) for array in arrays]
            on_device = [jax.numpy.asarray(array, dtype) for array in arrays]
            ours = partial(gd.jit(partial(function, gd)), *tensors)
            theirs = partial(jax.jit(partial(function, jax.numpy)), *on_device)
            for got, want in zip(*map(jax.tree.leaves, (ours(), theirs())), strict=True):
                if not np.linalg.norm(got.numpy() - want) <= 1e-4 * np.linalg.norm(want):
                    sys.exit(f"{name} {dtype}: the result differs from JAX's.")
            own, eager = seconds(ours, 0.2), seconds(partial(function, gd, *tensors), 0.2)
            peer = seconds(lambda call=theirs: jax.block_until_ready(call()), 0.2)
            print(
                f"{name} {dtype}: {own * 1e3:.3f} ms, {own / peer:.2f} of JAX's time, "
                f"{own / eager:.2f} of eager mode's",
                flush=True,
            )


if __name__ == "__main__":
    main()
