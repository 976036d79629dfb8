"""What the quasi-Newton optimisers' own arithmetic costs beside the compiled Burgers step."""

from unittest import mock

import numpy as np
from timing import cpu_timed

import gradatim as gd
from gradatim.examples import burgers
from gradatim.optim.objective import Objective

ITERATIONS, POINTS = 150, 5000


def loss(net, points):
    def solution(p):
        x, t = p[:, 0], p[:, 1]
        return -gd.sin(np.pi * x) + t * (1 - x**2) * net(gd.stack([x, 2 * t - 1], axis=1))[:, 0]

    return gd.mean(burgers.residual(solution, points) ** 2)


def measure(method, width):
    """Return the parameter count, and the CPU milliseconds an iteration in and beside the loss."""
    gd.seed(0)
    model = gd.nn.MLP([2, *[width] * 6, 1])
    points = np.random.default_rng(0).uniform([-1, 0], [1, 1], (POINTS, 2))
    optimizer = method(model.parameters())
    # Long enough to fill the history of LBFGS.
    optimizer.run(loss, model, points, max_iter=100)
    evaluate, inside = Objective.__call__, []

    def counted(*args):
        taken, result = cpu_timed(lambda: evaluate(*args))
        inside.append(taken)
        return result

    with mock.patch.object(Objective, "__call__", counted):
        whole, result = cpu_timed(lambda: optimizer.run(loss, model, points, max_iter=ITERATIONS))
    count, beside = result.iterations, whole - sum(inside)
    size = sum(parameter.size for parameter in model.parameters())
    return size, 1e3 * sum(inside) / count, 1e3 * beside / count


if __name__ == "__main__":
    gd.set_num_threads(1)
    print(
        "| Optimiser | Parameters | Loss and gradient, ms | Its own work, ms |\n|---|---|---|---|"
    )
    for width in (14, 32):
        for method in (gd.optim.LBFGS, gd.optim.SSBroyden):
            size, inside, beside = measure(method, width)
            print(f"| `{method.__name__}` | {size:,} | {inside:.1f} | {beside:.2f} |")
