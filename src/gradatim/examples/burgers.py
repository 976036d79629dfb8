"""Solve Burgers' equation with a physics-informed network.

    u_t + u u_x = (0.01 / π) u_xx,    u(x, 0) = -sin(πx),    u(±1, t) = 0

for x in [-1, 1] and t in [0, 1], as in Raissi, Perdikaris and Karniadakis (2019).
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import gradatim as gd

try:
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ImportError as error:
    raise SystemExit(
        f"{error}. Install gradatim with its extra: pip install '.[examples]'"
    ) from None

Floats = NDArray[np.float64]

VISCOSITY = 0.01 / np.pi
POINTS, CANDIDATES, ITERATIONS_PER_DRAW = 4000, 50_000, 250


class Solution(gd.nn.Module):
    """u at rows of (x, t). The conditions are built in, so the loss is the residual alone."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([2, 20, 20, 20, 1])

    def forward(self, points: gd.Tensor) -> gd.Tensor:
        x, t = points[:, 0], points[:, 1]
        correction: gd.Tensor = self.net(gd.stack([x, 2 * t - 1], axis=1))[:, 0]
        return -gd.sin(np.pi * x) + t * (1 - x**2) * correction


def residual(model: Solution, points: gd.Tensor) -> gd.Tensor:
    points = gd.to_tensor(points, stop_gradient=False)
    u = model(points)
    (du,) = gd.grad(u, points, create_graph=True)
    u_x, u_t = du[:, 0], du[:, 1]
    u_xx = gd.grad(u_x, points, create_graph=True)[0][:, 0]
    result: gd.Tensor = u_t + u * u_x - VISCOSITY * u_xx
    return result


def loss(model: Solution, points: gd.Tensor) -> gd.Tensor:
    return gd.mean(residual(model, points) ** 2)


def train(model: Solution, iterations: int, rng: np.random.Generator) -> None:
    optimizer, compiled_residual = gd.optim.SSBroyden(model.parameters()), gd.jit(residual)
    with tqdm(total=iterations, desc="training") as bar:
        for done in range(0, iterations, ITERATIONS_PER_DRAW):
            # Draw new points, more of them where the equation is met worst.
            candidates = rng.uniform([-1, 0], [1, 1], (CANDIDATES, 2))
            misfit = np.abs(compiled_residual(model, candidates).numpy())
            weights = misfit / misfit.mean() + 1
            points = rng.choice(candidates, POINTS, replace=False, p=weights / weights.sum())
            count = min(ITERATIONS_PER_DRAW, iterations - done)
            result = optimizer.run(
                loss, model, points, max_iter=count, callback=lambda _: bar.update()
            )
            bar.set_postfix(loss=f"{result.loss:.1e}")


def exact(x: Floats, t: Floats) -> Floats:
    """Return the Cole–Hopf solution on the grid of x and t, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = np.pi * (x[:, None, None] - np.sqrt(4 * VISCOSITY * t)[:, None] * nodes)
    kernel = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    solution: Floats = -(np.sin(y) * kernel).sum(axis=-1) / kernel.sum(axis=-1)
    return solution


def plot(x: Floats, t: Floats, u: Floats, truth: Floats, path: Path) -> None:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    field, error, profiles = figure.subplots(1, 3)
    for axes, values, title in ((field, u, "u(x, t)"), (error, u - truth, "network − exact")):
        limit = np.abs(values).max()
        figure.colorbar(axes.pcolormesh(t, x, values, cmap="RdBu_r", vmin=-limit, vmax=limit))
        axes.set(xlabel="t", ylabel="x", title=title)
    for column in (25, 50, 75):
        profiles.plot(x, u[:, column], linewidth=2.5, label=f"t = {t[column]}")
        profiles.plot(x, truth[:, column], "k--", linewidth=0.8)
    profiles.set(xlabel="x", ylabel="u", title="network, and exact (dashed)")
    profiles.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Burgers' equation with a neural network.")
    parser.add_argument(
        "--out", type=Path, required=True, help="folder for the plot and the values"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=2250)
    args = parser.parse_args()
    if args.seed < 0 or args.iterations < 0:
        parser.error("--seed and --iterations must be at least 0")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written to ({error})")

    gd.seed(args.seed)
    model = Solution()
    train(model, args.iterations, np.random.default_rng(args.seed))

    x, t = np.linspace(-1, 1, 256), np.arange(100) / 100
    grid = np.stack(np.meshgrid(x, t, indexing="ij"), axis=-1)
    u, truth = model(gd.to_tensor(grid.reshape(-1, 2))).numpy().reshape(256, 100), exact(x, t)
    np.savez(args.out / "solution.npz", x=x, t=t, u=u)
    plot(x, t, u, truth, args.out / "burgers.png")
    print(f"Relative L2 error: {np.linalg.norm(u - truth) / np.linalg.norm(truth):.2e}")
    print(f"Wrote solution.npz and burgers.png to {args.out}")


if __name__ == "__main__":
    main()
