"""Bend a simply supported plate under a sinusoidal load: the biharmonic equation.

ΔΔw = sin(πx / 2) sin(πy / 3) on [0, 2] × [0, 3],    w = Δw = 0 on the edges
"""

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common
from gradatim.examples._common import Floats

SIDES = np.array([2.0, 3.0])
INSIDE, ON_EDGES = 1000, 200


class Deflection(gd.nn.Module):
    """w at rows of (x, y). It is zero on the edges by its form."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([2, 16, 16, 1])

    def forward(self, points: gd.Tensor) -> gd.Tensor:
        centred = 2 * points / SIDES - 1
        shape: gd.Tensor = self.net(centred)[:, 0]
        return (1 - centred[:, 0] ** 2) * (1 - centred[:, 1] ** 2) * shape


def load(points: gd.Tensor) -> gd.Tensor:
    waves = gd.sin(np.pi * points / SIDES)
    return waves[:, 0] * waves[:, 1]


def residuals(model: Deflection, inside: Floats, on_edges: Floats) -> list[gd.Tensor]:
    x, edge = (gd.variable(points) for points in (inside, on_edges))
    laplacian = gd.calculus.laplacian
    residual, moment = laplacian(laplacian(model(x), x), x) - load(x), laplacian(model(edge), edge)
    return [common.averaged(residual), 3 * common.averaged(moment)]


def draw(rng: np.random.Generator) -> list[Floats]:
    on_edges, rows = rng.random((ON_EDGES, 2)), np.arange(ON_EDGES)
    on_edges[rows, rows % 2] = rows // 2 % 2
    return [SIDES * rng.random((INSIDE, 2)), SIDES * on_edges]


def exact(x: Floats, y: Floats) -> Floats:
    """Return Navier's solution on the grid of x and y."""
    a, b = np.pi / SIDES
    solution: Floats = np.outer(np.sin(a * x), np.sin(b * y)) / (a**2 + b**2) ** 2
    return solution


def main() -> None:
    args = common.start("Bend a thin plate with a neural network.", iterations=60)
    model, rng = Deflection(), np.random.default_rng(args.seed)
    common.fit(model, residuals, lambda: draw(rng), args.iterations)

    x, y = np.linspace(0, SIDES[0], 81), np.linspace(0, SIDES[1], 121)
    w, truth = model(common.grid(x, y)).numpy().reshape(len(x), len(y)), exact(x, y)
    print(f"Relative L2 error: {common.relative_error(w, truth):.2e}")
    figure, (field, error) = common.panels(2)
    for axes, values, title in ((field, w, "deflection"), (error, w - truth, "network − exact")):
        common.heat_map(axes, y, x, values, xlabel="y", ylabel="x", title=title)
    common.finish(args.out, "plate", figure, x=x, y=y, w=w)


if __name__ == "__main__":
    main()
