"""Time training steps of varied models beside JAX, in reverse and forward mode, and PyTorch.

Needs jax and torch.
"""

import statistics
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
from models import MODELS
from timing import restart_with_generous_malloc, seconds

import gradatim as gd


def namespace(xp, jvp, **extras):
    def forward(f, k):
        def derivative(x):
            direction = xp.asarray(np.eye(x.shape[1])[k], dtype=x.dtype)
            return jvp(f, (x,), (xp.zeros_like(x) + direction,))[1]

        return derivative

    names = ["concat", "cos", "exp", "log", "mean", "reshape", "sin", "sqrt", "sum", "tanh"]
    return SimpleNamespace(forward=forward, **{name: getattr(xp, name) for name in names}, **extras)


def by_columns(gradient):
    return lambda f, k=None: gradient(f) if k is None else lambda x: gradient(f)(x)[:, k]


def taped(xp, leaf, grad, loss):
    def step(weights, points):
        weights, points = [leaf(w) for w in weights], [leaf(x) for x in points]
        gradients = {}

        def gradient(f):
            # Like a user's own code, this takes each gradient once.
            def at(x):
                bound = [cell.cell_contents for cell in f.__closure__ or ()]
                key = f.__code__, *map(id, [*bound, *(f.__defaults__ or ()), x])
                if key not in gradients:
                    # Keeping `f` and `x` keeps the ids in the key from being reused.
                    gradients[key] = f, x, grad(f(x).sum(), [x], create_graph=True)[0]
                return gradients[key][2]

            return at

        return grad(loss(xp, by_columns(gradient), weights, *points), weights, allow_unused=True)

    return step


def in_gradatim(loss):
    xp = namespace(gd, gd.func.jvp, erf=gd.special.erf, detach=gd.Tensor.detach)
    xp.index_add = lambda x, index, rows: gd.index_add(x, 0, index, rows)
    return gd.jit(taped(xp, gd.variable, gd.grad, loss), strict=True)


def in_peers(loss, *args):
    import jax
    import torch

    jax.config.update("jax_enable_x64", True)
    xp = namespace(jax.numpy, jax.jvp, erf=jax.lax.erf, detach=jax.lax.stop_gradient)
    xp.index_add = lambda x, index, rows: x.at[index].add(rows)
    reverse = by_columns(lambda f: jax.grad(lambda x: f(x).sum()))
    modes = {
        "reverse": reverse,
        "forward": lambda f, k=None: reverse(f) if k is None else xp.forward(f, k),
    }
    on_device = jax.device_put(args)
    for mode, d in modes.items():
        step = jax.jit(jax.grad(lambda weights, points, d=d: loss(xp, d, weights, *points)))
        yield f"JAX, {mode}", lambda step=step: jax.block_until_ready(step(*on_device))
    tp = namespace(torch, torch.func.jvp, erf=torch.erf, detach=torch.detach)
    tp.index_add = lambda x, index, rows: x.index_add(0, torch.as_tensor(index), rows)
    step = taped(tp, partial(torch.tensor, requires_grad=True), torch.autograd.grad, loss)
    yield "PyTorch", partial(step, *args)


def flat(gradients, weights):
    pairs = zip(weights, gradients, strict=True)
    return np.concatenate(
        [np.zeros(w.size) if g is None else np.ravel(g.tolist()) for w, g in pairs]
    )


def main():
    restart_with_generous_malloc()
    ratios = []
    for name in sys.argv[1:] or MODELS:
        loss, *arrays = MODELS[name]
        for dtype, tolerance in (("float32", 1e-3), ("float64", 1e-10)):
            weights, points = ([array.astype(dtype) for array in group] for group in arrays)
            ours = partial(in_gradatim(loss), weights, points)
            own, got, times = seconds(ours), flat(ours(), weights), {}
            for peer, step in in_peers(loss, weights, points):
                times[peer], want = seconds(step), flat(step(), weights)
                if not np.linalg.norm(got - want) < tolerance * np.linalg.norm(want):
                    sys.exit(f"{name} {dtype}: the gradients differ from those of {peer}.")
            best = min(times, key=times.get)
            ratios.append(times[best] / own)
            print(f"{name} {dtype}: {own * 1e3:.2f} ms, {ratios[-1]:.1f}x {best}", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
