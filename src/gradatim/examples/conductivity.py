"""Recover the conductivity of a plate from noisy temperatures, through a finite-element solve.

    -div(k grad u) = heater on the unit square, with u = 0 on its edge

Each of nine heaters is turned on in turn, and a grid of sensors reads the steady temperature. The
unknowns are log k in each cell. The readings come from a mesh that is twice as fine.
"""

import numpy as np
from tqdm import tqdm

import gradatim as gd
from gradatim.examples import _common as common
from gradatim.examples._common import Floats

CELLS, SENSORS, NOISE, SMOOTHING = 32, 16, 0.005, 0.3
#: The stiffness of a bilinear square of any size, with its corners in the order of a C array.
ELEMENT = np.array([[4, -1, -1, -2], [-1, 4, -2, -1], [-1, -2, 4, -1], [-2, -1, -1, 4]]) / 6


def bump(at: Floats, x: float, y: float, width: float) -> Floats:
    values: Floats = np.exp(-((at[:, None] - x) ** 2 + (at - y) ** 2) / width**2)
    return values


def centres(cells: int) -> Floats:
    return (np.arange(cells, dtype=float) + 0.5) / cells


def exact(cells: int) -> Floats:
    """Return log k in each cell: a conductor and an insulator."""
    return bump(centres(cells), 0.35, 0.6, 0.18) - bump(centres(cells), 0.7, 0.35, 0.15)


class Mesh:
    """Square cells. Only the nodes inside are unknowns, so the edge stays at zero."""

    def __init__(self, cells: int) -> None:
        inside = np.arange((cells - 1) ** 2).reshape(cells - 1, cells - 1)
        nodes = np.pad(inside, 1, constant_values=-1)
        corners = np.lib.stride_tricks.sliding_window_view(nodes, (2, 2)).reshape(-1, 4)
        self.cells, first, second = np.nonzero((corners[:, :, None] >= 0) & (corners[:, None] >= 0))
        self.places = corners[self.cells, first], corners[self.cells, second]
        self.weights = ELEMENT[first, second]
        at, spots = np.arange(1, cells) / cells, (0.2, 0.5, 0.8)
        heaters = [bump(at, x, y, 0.12).ravel() for x in spots for y in spots]
        self.loads = np.stack(heaters, axis=1) / cells**2
        step = cells // SENSORS
        self.sensors = nodes[step:-1:step, step:-1:step].ravel()

    def readings(self, log_k: gd.Tensor) -> gd.Tensor:
        """Return the temperature at each sensor, for each heater."""
        values = gd.exp(log_k).reshape(-1)[self.cells] * self.weights
        stiffness = gd.sparse.matrix((values, self.places), (len(self.loads), len(self.loads)))
        temperatures: gd.Tensor = gd.sparse.solve(stiffness, self.loads)[self.sensors]
        return temperatures


def main() -> None:
    args = common.start("Recover the conductivity of a plate.", iterations=200)
    clean = Mesh(2 * CELLS).readings(gd.to_tensor(exact(2 * CELLS))).numpy()
    error_bar = NOISE * clean.std()
    data = clean + error_bar * np.random.default_rng(args.seed).standard_normal(clean.shape)
    mesh, log_k = Mesh(CELLS), gd.nn.Parameter(np.zeros((CELLS, CELLS)))

    def loss() -> gd.Tensor:
        misfit = gd.mean(((mesh.readings(log_k) - data) / error_bar) ** 2)
        roughness = sum(gd.sum(gd.diff(log_k, axis=axis) ** 2) for axis in (0, 1))
        total: gd.Tensor = misfit + SMOOTHING * roughness
        return total

    with tqdm(total=args.iterations, desc="training") as bar:
        gd.optim.LBFGS([log_k]).run(loss, max_iter=args.iterations, callback=lambda _: bar.update())

    x, found, truth = centres(CELLS), log_k.numpy(), exact(CELLS)
    print(f"Relative error of k: {common.relative_error(np.exp(found), np.exp(truth)):.2e}")
    figure, axes = common.panels(3)
    fields = {"exact log k": truth, "recovered log k": found, "difference": found - truth}
    for panel, (title, field) in zip(axes, fields.items(), strict=True):
        common.heat_map(panel, x, x, field.T, xlabel="x", ylabel="y", title=title)
    common.finish(args.out, "conductivity", figure, x=x, k=np.exp(found))


if __name__ == "__main__":
    main()
