"""What the quasi-Newton optimisers' own arithmetic costs beside the compiled Burgers step."""

import time

import numpy as np

import gradatim as gd
from gradatim.examples import burgers
from gradatim.optim.objective import Objective

ITERATIONS = 150


def measure(method, width):
    """Return the parameter count, and the CPU milliseconds an iteration in and beside the loss."""
    gd.seed(0)
    model = burgers.Solution()
    model.net = gd.nn.MLP([2, *[width] * 6, 1])
    points = np.random.default_rng(0).uniform([-1, 0], [1, 1], (burgers.POINTS, 2))
    optimizer = method(model.parameters())
    # Long enough to fill the history of LBFGS.
    optimizer.run(burgers.loss, model, points, max_iter=100)
    evaluate, inside = Objective.__call__, []

    def timed(*args):
        start = time.process_time()
        result = evaluate(*args)
        inside.append(time.process_time() - start)
        return result

    Objective.__call__, start = timed, time.process_time()
    count = optimizer.run(burgers.loss, model, points, max_iter=ITERATIONS).iterations
    Objective.__call__, beside = evaluate, time.process_time() - start - sum(inside)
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
