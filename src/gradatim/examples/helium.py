"""Find the ground state of the helium atom, by variational Monte Carlo. Energies are in hartrees.

    -Δψ / 2 + V ψ = E ψ,    V = −2 / r₁ − 2 / r₂ + 1 / r₁₂

The functions take one walker: the positions of two electrons. The loss is the variance of the
local energy (Hψ) / ψ, which is zero for an eigenstate.
"""

import gradatim as gd
from gradatim.examples import _common as common

EXACT = -2.903724
WALKERS, MOVES, STRIDE, FINAL_DRAWS = 2048, 50, 0.35, 50


def distances(electrons: gd.Tensor) -> gd.Tensor:
    """Return r₁, r₂ and r₁₂."""
    offsets = gd.concat([electrons, electrons[:1] - electrons[1:]])
    return gd.sqrt(gd.sum(offsets**2, axis=1))


class LogAmplitude(gd.nn.Module):
    """log ψ: the exact cusps where two particles meet, plus what the network learns."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([3, 12, 12, 1])

    def forward(self, electrons: gd.Tensor) -> gd.Tensor:
        r = distances(electrons)
        # These features are flat at zero, so the network leaves the cusps alone.
        features = r**2 / (1 + r) / 2
        exchanged = gd.stack([features[1], features[0], features[2]])
        correction = gd.sum(self.net(gd.stack([features, exchanged])))
        return correction - 2 * (r[0] + r[1]) + r[2] / (1 + r[2]) / 2


def local_energies(model: LogAmplitude, walkers: gd.Tensor) -> gd.Tensor:
    def local_energy(electrons: gd.Tensor) -> gd.Tensor:
        _, slopes, curvature = gd.func.value_grad_and_laplacian(model)(electrons)
        r = distances(electrons)
        energy: gd.Tensor = -(curvature + gd.sum(slopes**2)) / 2 - 2 / r[0] - 2 / r[1] + 1 / r[2]
        return energy

    energies: gd.Tensor = gd.func.vmap(local_energy)(walkers)
    return energies


def spread(model: LogAmplitude, walkers: gd.Tensor) -> gd.Tensor:
    energies = local_energies(model, walkers)
    return common.averaged(energies - gd.mean(energies))


@gd.jit
@gd.no_grad
def sample(model: LogAmplitude, walkers: gd.Tensor) -> tuple[gd.Tensor, gd.Tensor]:
    """Take Metropolis steps towards the density ψ². Return the walkers and their energies."""
    log_psi = gd.func.vmap(model)

    def move(state: tuple[gd.Tensor, gd.Tensor], _: None) -> tuple[tuple[gd.Tensor, ...], None]:
        x, old = state
        proposed = x + gd.random.normal(0, STRIDE, x.shape)
        new = log_psi(proposed)
        accepted = gd.random.uniform(0, 1, len(x)) < gd.exp(2 * (new - old))
        return (gd.where(accepted[:, None, None], proposed, x), gd.where(accepted, new, old)), None

    (walkers, _), _ = gd.func.scan(move, (walkers, log_psi(walkers)), None, MOVES)
    return walkers, local_energies(model, walkers)


def main() -> None:
    args = common.start("Find the ground state of the helium atom.", iterations=25)
    model, walkers = LogAmplitude(), gd.random.normal(0, 0.6, (WALKERS, 2, 3))
    history = []

    def draw() -> list[gd.Tensor]:
        moved, energies = sample(model, walkers)
        history.append(energies.numpy())
        return [walkers.copy_(moved)]

    common.fit(model, spread, draw, args.iterations)
    for _ in range(FINAL_DRAWS):
        draw()
    common.report_energy(args.out, "helium", history, FINAL_DRAWS, EXACT)


if __name__ == "__main__":
    main()
