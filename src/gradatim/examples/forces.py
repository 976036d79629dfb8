"""Fit an energy to the forces in Lennard-Jones clusters, without seeing any energy.

The model is a sum over pairs of atoms of a network of their distance. Its forces are minus its
gradient, so training differentiates a derivative.
"""

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common
from gradatim.examples._common import Floats

ATOMS, CLUSTERS, NEAREST, BOX = 5, 400, 0.95, 2.0
#: A column for each pair: 1 at one atom, and -1 at the other.
PAIRS = np.subtract(*[np.eye(ATOMS)[:, atoms] for atoms in np.triu_indices(ATOMS, 1)])


class Energy(gd.nn.Module):
    """The energy of each cluster, from positions of shape (clusters, 3, atoms)."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([1, 10, 10, 1])

    def pair(self, distances: gd.Tensor) -> gd.Tensor:
        energies: gd.Tensor = self.net(2 / distances[..., None] ** 2 - 1)[..., 0]
        return energies

    def forward(self, positions: gd.Tensor) -> gd.Tensor:
        distances = gd.sqrt(gd.sum((positions @ PAIRS) ** 2, axis=1))
        return gd.sum(self.pair(distances), axis=1)


def forces(model: Energy, positions: Floats) -> gd.Tensor:
    x = gd.variable(positions)
    result: gd.Tensor = -gd.grad(model(x), x, create_graph=True)[0]
    return result


def misfit(model: Energy, positions: Floats, targets: Floats) -> gd.Tensor:
    return common.averaged(forces(model, positions) - targets)


def clusters(rng: np.random.Generator) -> Floats:
    """Return atoms scattered in a box, with no two much nearer than their size."""
    positions = rng.uniform(0, BOX, (200 * CLUSTERS, 3, ATOMS))
    apart = np.linalg.norm(positions @ PAIRS, axis=1).min(axis=1) > NEAREST
    chosen: Floats = positions[apart][:CLUSTERS]
    return chosen


def exact(positions: Floats) -> Floats:
    """Return the forces of the pair energy 4 (r⁻¹² − r⁻⁶), from their formula."""
    offsets = positions @ PAIRS
    r = np.linalg.norm(offsets, axis=1, keepdims=True)
    total: Floats = ((48 / r**14 - 24 / r**8) * offsets) @ PAIRS.T
    return total


def main() -> None:
    args = common.start("Fit an energy to Lennard-Jones forces.", iterations=60)
    model, rng = Energy(), np.random.default_rng(args.seed)
    seen, unseen = clusters(rng), clusters(rng)
    common.fit(model, misfit, lambda: [seen, exact(seen)], args.iterations)

    found, truth = forces(model, unseen).numpy(), exact(unseen)
    print(f"Relative L2 error on new clusters: {common.relative_error(found, truth):.2e}")
    figure, (potential, error) = common.panels(2)
    r = np.linspace(NEAREST, 2.8, 200)
    learnt, known = model.pair(gd.to_tensor(r)).numpy(), 4 * (r**-12 - r**-6)
    # Forces leave a constant in the energy free.
    learnt += known[-1] - learnt[-1]
    common.compare(potential, r, learnt, known, xlabel="distance", title="pair energy")
    error.plot(truth.ravel(), (found - truth).ravel(), ".", markersize=2)
    error.set(xlabel="exact force", title="network − exact")
    common.finish(args.out, "forces", figure, positions=unseen, forces=found)


if __name__ == "__main__":
    main()
