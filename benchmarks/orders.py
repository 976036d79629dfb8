"""Plot the time of a training step against the order of its derivative. Needs jax and matplotlib.

Run it with the path of the image to write.
"""

import sys
from functools import partial

from equations import Problem
from matplotlib.figure import Figure
from spellings import gradatim_step, jax_step
from timing import restart_with_generous_malloc, seconds

CURVES = {
    "JAX, nested grad": (jax_step, ["reverse"], 5),
    "JAX, nested jvp": (jax_step, ["forward"], 6),
    "gradatim, nested grad": (gradatim_step, [], 8),
}


def main(path):
    restart_with_generous_malloc()
    figure = Figure(figsize=(5.5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, (make_step, options, highest) in CURVES.items():
        orders, times = range(1, highest + 1), []
        for order in orders:
            problem = Problem([1, 32, 32, 32, 1], 4096, lambda xp, u, n=order: u(*[0] * n) - 1)
            times.append(1e3 * seconds(partial(make_step(problem, options), *problem.data("f8"))))
        print(f"{label}, ms:", *[f"{time:.1f}" for time in times], flush=True)
        axes.semilogy(orders, times, "o-", label=label)
    axes.set(xlabel="order of the derivative in the loss", ylabel="ms for one training step")
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
