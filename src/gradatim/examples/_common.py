"""What the examples share: their options, the progress bar, figures and the error."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gradatim as gd

try:
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ImportError as error:
    raise SystemExit(f"{error}. Install it with: pip install 'gradatim[examples]'") from None

Floats = NDArray[np.float64]


def start(description: str, iterations: int) -> argparse.Namespace:
    """Read the options, make the folder for the results and seed the initial weights."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out", type=Path, required=True, help="folder for the plot and the values"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=iterations)
    args = parser.parse_args()
    if args.seed < 0 or args.iterations < 0:
        parser.error("--seed and --iterations must be at least 0")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written to ({error})")
    gd.seed(args.seed)
    return args


def fit(
    model: gd.nn.Module,
    residuals: Callable[..., Any],
    draw: Callable[[], Sequence[Any]],
    iterations: int,
    warm_up: int = 0,
) -> None:
    """Minimise the squares of `residuals(model, *draw())`, with a new draw for each iteration.

    The first `warm_up` iterations are of `SSBroyden`, which is quicker while the error is large.
    """

    def loss(*args: Any) -> Any:
        return sum(gd.sum(group**2) for group in gd.tree.leaves(residuals(*args)))

    broyden = gd.optim.SSBroyden(model.parameters())
    marquardt = gd.optim.LevenbergMarquardt(model.parameters())
    with tqdm(total=iterations, desc="training") as bar:
        if warm_up:
            broyden.run(loss, model, *draw(), max_iter=warm_up, callback=lambda _: bar.update())
        for _ in range(warm_up, iterations):
            result = marquardt.run(residuals, model, *draw(), max_iter=1)
            bar.set_postfix(loss=f"{result.loss:.1e}", refresh=False)
            bar.update()


def averaged(residual: gd.Tensor) -> gd.Tensor:
    """Scale `residual` so that the sum of its squares is their mean."""
    return residual / math.sqrt(residual.size)


def where_worst(
    candidates: Floats, residual: gd.Tensor, count: int, rng: np.random.Generator
) -> Floats:
    """Choose some of the candidates, more of them where the equation is met worst."""
    misfit = np.abs(residual.numpy())
    weights = misfit / misfit.mean() + 1
    return rng.choice(candidates, count, replace=False, p=weights / weights.sum())


def grid(first: Floats, second: Floats) -> gd.Tensor:
    """Return every pair of coordinates as a row, with the second changing fastest."""
    return gd.to_tensor(np.stack(np.meshgrid(first, second, indexing="ij"), -1).reshape(-1, 2))


def relative_error(found: Floats, truth: Floats) -> float:
    return float(np.linalg.norm(found - truth) / np.linalg.norm(truth))


def panels(count: int) -> Any:
    """Return a figure, and a row of axes on it."""
    figure = Figure(figsize=(4.3 * count, 3.6), layout="constrained")
    return figure, figure.subplots(1, count)


def heat_map(axes: Any, across: Floats, up: Floats, values: Floats, **labels: str) -> None:
    limit = np.abs(values).max()
    mesh = axes.pcolormesh(across, up, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.figure.colorbar(mesh)
    axes.set(**labels)


def compare(axes: Any, x: Floats, found: Floats, truth: Floats, **labels: str) -> None:
    axes.plot(x, found, linewidth=2.5, label="network")
    axes.plot(x, truth, "k--", linewidth=0.8, label="exact")
    axes.set(**labels)
    axes.legend()


def report_energy(
    folder: Path, name: str, history: Sequence[Floats], final: int, exact: float
) -> None:
    """Print and plot the mean of the walkers' local energies over the `final` draws."""
    # A walker's draws are not independent of one another, but the walkers are.
    by_walker = np.mean(history[-final:], axis=0)
    energy, uncertainty = by_walker.mean(), by_walker.std() / np.sqrt(len(by_walker))
    print(f"The energy is {energy:.6f} ± {uncertainty:.6f}, against {exact:.6f}.")
    print(f"Relative error: {abs(energy / exact - 1):.2e}")
    figure, (progress, counts) = panels(2)
    progress.semilogy(np.abs(np.mean(history, axis=1) / exact - 1), "o-")
    progress.set(xlabel="draw", title="relative error of the energy")
    counts.hist(np.ravel(history[-final:]) - exact, bins=80, log=True)
    counts.set(title="local energy − exact")
    finish(folder, name, figure, energy=energy, uncertainty=uncertainty)


def finish(folder: Path, name: str, figure: Any, **values: Any) -> None:
    """Write the plot and the values."""
    figure.savefig(folder / f"{name}.png", dpi=110)
    np.savez(folder / "solution.npz", **values)
    print(f"Wrote solution.npz and {name}.png to {folder}")
