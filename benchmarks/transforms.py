"""Function transforms against nested `gd.grad`, and the cost of a derivative against its order.

Run it with `python benchmarks/transforms.py`. Times are ratios within one run.
"""

import argparse
import math
from functools import partial

import numpy as np
from timing import best_times

import gradatim as gd
from gradatim import func


def nested_grad(net, x):
    x = gd.variable(x)
    (g,) = gd.grad(net(x).sum(), x, create_graph=True)
    return sum(gd.grad(g[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(x.shape[1]))


def on_rows(net, x):
    x = gd.variable(x)
    return gd.calculus.laplacian(net(x)[:, 0], x)


def per_point(laplacian):
    return lambda net, x: func.vmap(laplacian(lambda point: net(point)[0]))(x)


def trace_of_hessian(f):
    return lambda x: gd.trace(func.hessian(f)(x))


def masked_hessian(f):
    return lambda x: gd.sum(func.hessian(f)(x) * gd.eye(len(x), dtype=x.dtype))


def nested_jvp(f):
    def second(x, v):
        return func.jvp(lambda y: func.jvp(f, (y,), (v,))[1], (x,), (v,))[1]

    return lambda x: sum(second(x, v) for v in gd.eye(len(x), dtype=x.dtype))


def linearized_grad(f):
    def laplacian(x):
        _, product = func.linearize(func.grad(f), x)
        return sum(product(v)[i] for i, v in enumerate(gd.eye(len(x), dtype=x.dtype)))

    return laplacian


SPELLINGS = {
    "nested gd.grad": nested_grad,
    "gd.calculus.laplacian": on_rows,
    "vmap(laplacian(f))": per_point(func.laplacian),
    "vmap of trace(hessian(f))": per_point(trace_of_hessian),
    "trace of vmap(hessian(f))": lambda net, x: gd.trace(per_point(func.hessian)(net, x), 0, 1, 2),
    "vmap of sum(hessian * eye)": per_point(masked_hessian),
    "vmap of nested jvp": per_point(nested_jvp),
    "vmap of linearize(grad(f))": per_point(linearized_grad),
}


def training_step(laplacian, dtype):
    gd.seed(0)
    net = gd.nn.MLP([2, 32, 32, 32, 1], dtype=dtype)
    optimizer = gd.optim.Adam(net.parameters(), lr=1e-3)

    def step(x, source, boundary):
        loss = gd.mean((laplacian(net, x) + source) ** 2) + gd.mean(net(boundary) ** 2)
        optimizer.minimize(loss)
        return loss.detach()

    return gd.jit(step, strict=True)


def poisson(rows, dtype, rounds):
    rng = np.random.default_rng(0)
    x, boundary = rng.random((rows, 2)).astype(dtype), rng.random((400, 2)).astype(dtype)
    boundary[:200, 0], boundary[200:, 1] = boundary[:200, 0] > 0.5, boundary[200:, 1] > 0.5
    data = x, 2 * math.pi**2 * np.sin(math.pi * x).prod(axis=1), boundary
    steps = {name: training_step(laplacian, dtype) for name, laplacian in SPELLINGS.items()}
    calls = [partial(step, *data) for step in steps.values()]
    best = dict(zip(steps, best_times(*calls, rounds=rounds), strict=True))
    print(f"A Poisson training step, {rows} points, {dtype}")
    print(f"{'':30}{'ms':>8}{'ratio':>8}{'operations':>12}{'last loss':>14}")
    for name, step in steps.items():
        ratio, count = best[name] / best["nested gd.grad"], len(step.program(*data).ops)
        print(f"{name:30}{best[name] * 1e3:8.2f}{ratio:8.2f}{count:12}{step(*data).item():14.6f}")


def orders():
    gd.seed(0)
    net = gd.nn.MLP([1, 20, 20, 1])

    def scalar(t):
        return net(t.reshape(1))[0]

    def by_gd_grad(x, order):
        x = gd.variable(x)
        u = net(x)
        for _ in range(order):
            (u,) = gd.grad(u.sum(), x, create_graph=True)
        return u

    def by_func_grad(x, order):
        f = scalar
        for _ in range(order):
            f = func.grad(f)
        return func.vmap(f)(x[:, 0])

    spellings = {
        "derivative": lambda x, order: func.derivative(scalar, order)(x),
        "nested gd.grad": by_gd_grad,
        "vmap of nested func.grad": by_func_grad,
    }
    print("Operations for a derivative of a tanh network")
    print(f"{'order':30}{2:8}{4:8}{6:8}{8:8}{'8 / 4':>8}")
    x = np.linspace(-1, 1, 100)[:, None]
    for name, spelling in spellings.items():
        counts = [len(gd.jit(spelling).program(x, order).ops) for order in (2, 4, 6, 8)]
        print(f"{name:30}{''.join(f'{n:8}' for n in counts)}{counts[3] / counts[1]:8.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    poisson(options.rows, options.dtype, options.rounds)
    print()
    orders()
