"""Find both coefficients of Burgers' equation from noisy samples of a solution.

    u_t + speed u u_x = viscosity u_xx

The samples come from speed = 1 and viscosity = 0.01 / π. Training sees nothing else of the
solution, not even its initial and boundary conditions.
"""

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common, burgers
from gradatim.examples._common import Floats

TRUTH = {"speed": 1.0, "viscosity": burgers.VISCOSITY}
SAMPLES, NOISE, POINTS, CANDIDATES = 10_000, 0.01, 3000, 20_000


class Flow(gd.nn.Module):
    """u at rows of (x, t), and the two coefficients."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([2, *[12] * 5, 1])
        self.speed = gd.nn.Parameter(0.5)
        self.log_viscosity = gd.nn.Parameter(np.log(0.02))

    def forward(self, points: gd.Tensor) -> gd.Tensor:
        u: gd.Tensor = self.net(gd.stack([points[:, 0], 2 * points[:, 1] - 1], axis=1))[:, 0]
        return u


def residual(model: Flow, points: Floats) -> gd.Tensor:
    x = gd.variable(points)
    u = model(x)
    u_t, u_x, u_xx = (gd.calculus.partial(u, x, *axes) for axes in ([1], [0], [0, 0]))
    result: gd.Tensor = u_t + model.speed * u * u_x - gd.exp(model.log_viscosity) * u_xx
    return result


def misfits(model: Flow, points: Floats, places: Floats, samples: Floats) -> list[gd.Tensor]:
    return [common.averaged(model(places) - samples), common.averaged(residual(model, points))]


def measure(rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return rows of (x, t), and u there, with noise of 1% of its standard deviation."""
    times = np.linspace(0, 1, 100)
    x = rng.uniform(-1, 1, (len(times), SAMPLES // len(times)))
    u = np.ravel([burgers.exact(row, t) for row, t in zip(x, times[:, None], strict=True)])
    places = np.column_stack([x.ravel(), times.repeat(x.shape[1])])
    return places, u + NOISE * u.std() * rng.standard_normal(SAMPLES)


def main() -> None:
    args = common.start("Find the coefficients of Burgers' equation.", iterations=40)
    model, rng = Flow(), np.random.default_rng(args.seed)
    (places, samples), compiled_residual = measure(rng), gd.jit(residual)

    def draw() -> list[Floats]:
        candidates = rng.uniform([-1, 0], [1, 1], (CANDIDATES, 2))
        points = common.where_worst(candidates, compiled_residual(model, candidates), POINTS, rng)
        return [points, places, samples]

    common.fit(model, misfits, draw, args.iterations)

    found = {"speed": model.speed.item(), "viscosity": gd.exp(model.log_viscosity).item()}
    for name, truth in TRUTH.items():
        error = abs(found[name] / truth - 1)
        print(f"The {name} is {found[name]:.6g}, against {truth:.6g}. Relative error: {error:.2e}")
    figure, (data, profile) = common.panels(2)
    figure.colorbar(data.scatter(places[:, 1], places[:, 0], 2, samples, cmap="RdBu_r"))
    data.set(xlabel="t", ylabel="x", title="noisy samples")
    x, t = np.linspace(-1, 1, 501), np.array([0.5])
    u = model(common.grid(x, t)).numpy()
    common.compare(profile, x, u, burgers.exact(x, t), xlabel="x", title="u at t = 0.5")
    common.finish(args.out, "inverse", figure, **found)


if __name__ == "__main__":
    main()
