"""The error that each optimiser reaches in a given time, and what Levenberg–Marquardt costs.

    python benchmarks/accuracy.py equations    # LevenbergMarquardt against SSBroyden
    python benchmarks/accuracy.py plot         # draws docs/optimisers.png
    python benchmarks/accuracy.py jacobian     # jacrev against vmap(grad)
    python benchmarks/accuracy.py memory       # problems whose Jacobian doesn't fit
    python benchmarks/accuracy.py demo         # three seeds of the Burgers example

Times include compiling. On a busy machine, set OMP_NUM_THREADS=1 and pass --cpu.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pinns import PROBLEMS
from timing import timed

import gradatim as gd
from gradatim.examples import burgers

PLOT = Path(__file__).parents[1] / "docs" / "optimisers.png"
SIZES = {"tall": (1_000_000, [2, 16, 16, 1]), "wide": (30_000, [2, 128, 128, 128, 128, 1])}


def train(name, method, options):
    """Return times and errors, up to the last iteration within the time allowed."""
    gd.seed(options.seed)
    problem, clock = PROBLEMS[name](), options.clock
    optimizer = getattr(gd.optim, method)(problem.net.parameters())
    curve, start = [(0.0, problem.error())], clock()

    def look(_=None):
        nonlocal start
        now = clock() - start
        if now > options.seconds:
            raise StopIteration
        if now - curve[-1][0] > options.seconds / 100:
            curve.append((now, problem.error()))
            start = clock() - now

    if hasattr(optimizer, "run"):
        function = problem.residuals if method == "LevenbergMarquardt" else problem.loss
        optimizer.run(function, max_iter=10**9, callback=look)
        return curve
    step, rate = gd.jit(lambda: optimizer.minimize(problem.loss())), 3e-3
    while (now := clock() - start) < options.seconds:
        optimizer.lr = rate * (1 - now / options.seconds)
        step()
        with contextlib.suppress(StopIteration):
            look()
    return curve


def equations(options):
    print("| Equation | `SSBroyden` | `LevenbergMarquardt` | Ratio |\n|---|---|---|---|")
    for name in options.names or PROBLEMS:
        errors = [train(name, m, options)[-1][1] for m in ("SSBroyden", "LevenbergMarquardt")]
        print(f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} | {errors[0] / errors[1]:.0f} |")


def plot(options):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for method in ("Adam", "SOAP", "LBFGS", "SSBroyden", "LevenbergMarquardt"):
        curve = train("burgers", method, options)
        axes.semilogy(*zip(*curve, strict=True), label=method)
        print(f"{method}: {curve[-1][1]:.1e}")
    axes.set(xlabel="CPU seconds" if options.cpu else "seconds", ylabel="relative error")
    axes.set(title="Burgers' equation", xlim=(0, options.seconds))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, columnspacing=1)
    figure.savefig(PLOT, dpi=100)


def poisson(call, points):
    x = gd.variable(points)
    return gd.calculus.laplacian(call(x)[:, 0], x) - gd.sin(3 * x[:, 0]) * x[:, 1]


def jacobian(options):
    net = gd.nn.MLP([2, *[14] * 6, 1])
    params = gd.func.stop_gradient(dict(net.named_parameters()))

    def residual(params, points):
        return poisson(lambda x: gd.func.functional_call(net, params, x), points)

    whole = gd.func.jacrev(residual)
    mapped = gd.func.vmap(gd.func.grad(lambda p, x: residual(p, x[None])[0]), (None, 0))
    for rows in (400, 4000, 40_000):
        points = np.random.default_rng(0).random((rows, 2))
        for mode, wrap in (("compiled", gd.jit), ("eager", lambda f: f)):
            own, peer = (
                min(timed(functools.partial(f, params, points), options.clock)[0] for _ in range(6))
                for f in (wrap(whole), wrap(mapped))
            )
            print(f"{rows} rows, {mode}: jacrev {1e3 * own:.1f} ms, {own / peer:.2f}× vmap(grad)")


def train_large(name):
    gd.seed(0)
    rows, sizes = SIZES[name]
    net, points = gd.nn.MLP(sizes), gd.random.uniform(-1, 1, (rows, 2))
    optimizer, start = gd.optim.LevenbergMarquardt(net.parameters()), time.process_time()
    losses = [optimizer.run(poisson, net, points, max_iter=count).loss for count in (0, 3)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{rows} rows, {sum(x.size for x in net.parameters())} parameters: from {losses[0]:.1e} to "
        f"{losses[1]:.1e} in 3 iterations, {time.process_time() - start:.0f} CPU s, {peak:.2f} GiB"
    )


def memory(options):
    for name in options.names or SIZES:
        process = multiprocessing.get_context("spawn").Process(target=train_large, args=[name])
        process.start()
        process.join()


def demo(options):
    for seed in range(options.seed, options.seed + 3):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", burgers.__name__, f"--out={folder}", f"--seed={seed}"]
            before, start = sum(os.times()[2:4]), time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, check=True)
        taken, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - before
        print(f"Seed {seed}: {taken:.1f} s, {cpu:.1f} CPU s. {done.stdout.splitlines()[0]}")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (equations, plot, jacobian, memory, demo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("names", nargs="*", help="which equations, or which sizes")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="count CPU time")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu else time.perf_counter
    jobs[options.job](options)
