"""Time an Adam step on Burgers' equation as a static program with None rows, beside gd.jit's."""

import statistics
from functools import partial

import numpy as np
from equations import PROBLEMS, network
from timing import in_turns, timed

import gradatim as gd

PROBLEM = PROBLEMS["burgers"]
TARGET = 1.2


def loss_of(weights, x, gradient):
    x.stop_gradient = False
    u = network(gd, weights, x)[:, 0]
    (du,) = gradient(u, x)
    u_xx = gradient(du[:, 0], x)[0][:, 0]
    return gd.mean((du[:, 1] + u * du[:, 0] - 0.01 / np.pi * u_xx) ** 2)


def compiled_step(weights, dtype):
    optimizer = gd.optim.Adam(weights)

    @gd.jit
    def step(points):
        x = gd.to_tensor(points)
        loss = loss_of(weights, x, lambda y, x: gd.grad(y, x, create_graph=True))
        optimizer.minimize(loss)
        return loss

    return lambda points: step(points).item()


def static_step(weights, dtype, transform=None):
    with gd.static.program_guard(gd.static.Program()) as program:
        loss = loss_of(weights, gd.static.data("x", [None, 2], dtype), gd.static.gradients)
        gd.optim.Adam(weights).minimize(loss)
    if transform:
        transform(program)
    executor = gd.static.Executor()
    return lambda points: executor.run(program, {"x": points}, [loss])[0].item()


def without_prim(weights, dtype):
    gd.prim.disable_prim()
    try:
        return static_step(weights, dtype)
    finally:
        gd.prim.enable_prim()


STEPS = {
    "gd.jit": compiled_step,
    f"static (target: {TARGET}× at most)": static_step,
    "static, after orig2prim": lambda *args: static_step(*args, gd.prim.orig2prim),
    "static, after prim2orig": lambda *args: static_step(*args, gd.prim.prim2orig),
    "static, with disable_prim": without_prim,
}


def main(rounds=30):
    for dtype in ("float32", "float64"):
        arrays, points = PROBLEM.data(dtype)
        steps = [make([gd.nn.Parameter(a) for a in arrays], dtype) for make in STEPS.values()]
        calls = [partial(step, points) for step in steps]
        firsts, losses = zip(*map(timed, calls), strict=True)
        for found in (losses, *[[call() for call in calls] for _ in range(2)]):
            np.testing.assert_allclose(found, found[0], 1e4 * np.finfo(dtype).eps)
        medians = list(map(statistics.median, in_turns(calls, rounds)))
        print(f"{dtype}, {len(points)} rows")
        for name, first, median in zip(STEPS, firsts, medians, strict=True):
            print(
                f"  {name:32}{median * 1e3:7.2f} ms {median / medians[0]:6.2f}×"
                f"   first call {first:.2f} s"
            )


if __name__ == "__main__":
    main()
