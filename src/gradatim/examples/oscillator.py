"""Find the quantum ground state of ten coupled oscillators, by variational Monte Carlo.

    -Δψ / 2 + V ψ = E ψ,    V = Σ x_i² / 2 + COUPLING Σ (x_i − x_i+1)² / 2

Only an eigenstate has the same local energy (Hψ) / ψ everywhere, so the loss is its variance.
"""

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common
from gradatim.examples._common import Floats

DIMENSIONS, COUPLING = 10, 0.5
WALKERS, MOVES, STRIDE, FINAL_DRAWS = 3000, 40, 0.4, 10


class LogAmplitude(gd.nn.Module):
    """log ψ at rows of x: that of uncoupled oscillators, plus what the network learns."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([DIMENSIONS, 32, 1])

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        correction: gd.Tensor = self.net(x / 4)[:, 0]
        return correction - gd.sum(x**2, axis=1) / 2


def local_energy(model: LogAmplitude, walkers: gd.Tensor) -> gd.Tensor:
    x = gd.variable(walkers)
    log_psi = model(x)
    slopes = gd.calculus.gradient(log_psi, x)
    kinetic = -(gd.calculus.laplacian(log_psi, x) + gd.sum(slopes**2, axis=1)) / 2
    springs = gd.sum(x**2, axis=1) + COUPLING * gd.sum((x[:, 1:] - x[:, :-1]) ** 2, axis=1)
    return kinetic + springs / 2


def spread(model: LogAmplitude, walkers: gd.Tensor) -> gd.Tensor:
    energies = local_energy(model, walkers)
    return common.averaged(energies - gd.mean(energies))


@gd.jit
@gd.no_grad
def move(model: LogAmplitude, x: gd.Tensor) -> gd.Tensor:
    """Take one Metropolis step towards the density ψ²."""
    proposed = x + gd.random.normal(0, STRIDE, x.shape)
    accepted = gd.random.uniform(0, 1, len(x)) < gd.exp(2 * (model(proposed) - model(x)))
    return gd.where(accepted[:, None], proposed, x)


def exact() -> float:
    """Return half the sum of the normal modes' frequencies."""
    waves = np.sin(np.pi * np.arange(DIMENSIONS) / (2 * DIMENSIONS))
    return float(np.sqrt(1 + 4 * COUPLING * waves**2).sum() / 2)


def main() -> None:
    args = common.start("Find a quantum ground state in ten dimensions.", iterations=30)
    model, walkers = LogAmplitude(), gd.random.normal(0, 0.7, (WALKERS, DIMENSIONS))
    compiled_energy, history = gd.jit(local_energy), list[Floats]()

    def draw() -> list[gd.Tensor]:
        for _ in range(MOVES):
            walkers.copy_(move(model, walkers))
        history.append(compiled_energy(model, walkers).numpy())
        return [walkers]

    common.fit(model, spread, draw, args.iterations)
    for _ in range(FINAL_DRAWS):
        draw()
    common.report_energy(args.out, "oscillator", history, FINAL_DRAWS, exact())


if __name__ == "__main__":
    main()
