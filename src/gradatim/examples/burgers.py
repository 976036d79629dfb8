"""Solve Burgers' equation with a physics-informed network.

    u_t + u u_x = (0.01 / π) u_xx,    u(x, 0) = -sin(πx),    u(±1, t) = 0

for x in [-1, 1] and t in [0, 1], as in Raissi, Perdikaris and Karniadakis (2019).
"""

from pathlib import Path

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common
from gradatim.examples._common import Floats

VISCOSITY = 0.01 / np.pi
POINTS = 2048


class Solution(gd.nn.Module):
    """u at rows of (x, t). The conditions are built in, so the loss is the residual alone.

    So is their symmetry, which the equation keeps: u is odd in x. That holds the shock at x = 0.
    """

    def __init__(self) -> None:
        self.net = gd.nn.MLP([2, *[12] * 5, 1])

    def forward(self, points: gd.Tensor) -> gd.Tensor:
        x, t = points[:, 0], points[:, 1]
        right, left = (self.net(gd.stack([side, 2 * t - 1], axis=1)) for side in (3 * x, -3 * x))
        u: gd.Tensor = -gd.sin(np.pi * x) + t * (1 - x**2) * (right - left)[:, 0]
        return u


def residual(model: Solution, points: gd.Tensor) -> gd.Tensor:
    points = gd.variable(points)
    u = model(points)
    (du,) = gd.grad(u, points, create_graph=True)
    u_x, u_t = du[:, 0], du[:, 1]
    u_xx = gd.grad(u_x, points, create_graph=True)[0][:, 0]
    result: gd.Tensor = u_t + u * u_x - VISCOSITY * u_xx
    return result


def misfit(model: Solution, points: gd.Tensor) -> gd.Tensor:
    # The flow carries errors into the shock, so those made near it matter least.
    return common.averaged((points[:, 0] + 0.01) * residual(model, points))


def draw() -> list[gd.Tensor]:
    """Return points with x above 0, which are densest at the shock."""
    x, t = gd.random.sobol(POINTS, 2).T
    return [gd.stack([x**2, t], axis=1)]


def exact(x: Floats, t: Floats) -> Floats:
    """Return the Cole–Hopf solution on the grid of x and t, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = np.pi * (x[:, None, None] - np.sqrt(4 * VISCOSITY * t)[:, None] * nodes)
    kernel = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    solution: Floats = -(np.sin(y) * kernel).sum(axis=-1) / kernel.sum(axis=-1)
    return solution


def plot(x: Floats, t: Floats, u: Floats, truth: Floats, path: Path) -> None:
    figure, (field, error, profiles) = common.panels(3)
    for axes, values, title in ((field, u, "u(x, t)"), (error, u - truth, "network − exact")):
        common.heat_map(axes, t, x, values, xlabel="t", ylabel="x", title=title)
    for column in (25, 50, 75):
        profiles.plot(x, u[:, column], linewidth=2.5, label=f"t = {t[column]}")
        profiles.plot(x, truth[:, column], "k--", linewidth=0.8)
    profiles.set(xlabel="x", ylabel="u", title="network, and exact (dashed)")
    profiles.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    args = common.start("Solve Burgers' equation with a neural network.", iterations=225)
    model = Solution()
    common.fit(model, misfit, draw, args.iterations, warm_up=args.iterations * 4 // 5)

    x, t = np.linspace(-1, 1, 256), np.arange(100) / 100
    u, truth = model(common.grid(x, t)).numpy().reshape(256, 100), exact(x, t)
    np.savez(args.out / "solution.npz", x=x, t=t, u=u)
    plot(x, t, u, truth, args.out / "burgers.png")
    print(f"Relative L2 error: {common.relative_error(u, truth):.2e}")
    print(f"Wrote solution.npz and burgers.png to {args.out}")


if __name__ == "__main__":
    main()
