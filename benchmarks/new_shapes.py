"""Time eager training steps on a shape that is new, beside the same shape a second time."""

import statistics
import time
from functools import partial

import numpy as np

import gradatim as gd

gd.set_default_dtype("float32")
RNG = np.random.default_rng(0)
NET = gd.nn.MLP([3, 64, 64, 1])
FILTERS = gd.nn.MLP([16, 64, 64])
READOUT = gd.nn.MLP([64, 64, 1])


def heat(size, rows=2000):
    x = gd.variable(RNG.normal(size=(rows + size, 3)).astype("f4"))

    def step():
        (du,) = gd.grad(NET(x), x, create_graph=True)
        u_xx = gd.grad(du[:, 0], x, create_graph=True)[0][:, 0]
        gd.grad(gd.mean((du[:, 2] - u_xx) ** 2), NET.parameters(), allow_unused=True)

    return step


def forces(size):
    atoms, centres = 300 + size, np.linspace(0, 3, 16, dtype="f4")
    x = gd.variable(RNG.normal(size=(atoms, 3)).astype("f4"))
    senders, receivers = map(gd.to_tensor, RNG.integers(0, atoms, (2, 8000 + 37 * size)))
    weights = [*FILTERS.parameters(), *READOUT.parameters()]

    def step():
        lengths = gd.sqrt(gd.sum((x[senders] - x[receivers]) ** 2, axis=1, keepdims=True) + 0.01)
        messages = FILTERS(gd.exp(-4 * (lengths - centres) ** 2))
        state = gd.index_add(gd.zeros((atoms, 64), "float32"), 0, receivers, messages)
        (slope,) = gd.grad(READOUT(state), x, create_graph=True)
        gd.grad(gd.mean(slope**2), weights, allow_unused=True)

    return step


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main():
    problems = {"heat": heat, "forces": forces, "heat, more rows": partial(heat, rows=20_000)}
    for name, problem in problems.items():
        times = [(seconds(step), seconds(step)) for step in map(problem, range(100))]
        # The mean includes the collector's work. The first few sizes record and compile.
        new, known = map(statistics.mean, zip(*times[3:], strict=True))
        print(
            f"{name}: {known * 1e3:.1f} ms on a known shape, {new / known:.2f}x that on a new one"
        )


if __name__ == "__main__":
    main()
