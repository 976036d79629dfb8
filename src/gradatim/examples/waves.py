"""Recover the speed of waves along a rod from what two sensors near its ends record.

    u_tt = c(x)² u_xx + pulse(t) source(x),    u = 0 at both ends

The loss compares the records with those of a leapfrog solver, and its gradient goes back through
every step.
"""

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common

CELLS, STEPS, TIME_STEP, WAVES = 100, 500, 0.005, 12
SENSORS = np.array([10, 90])


class Speed(gd.nn.Module):
    """A sum of cosines. The short ones start with small weights, so the long ones settle first."""

    def __init__(self, x: common.Floats) -> None:
        numbers = np.arange(WAVES)
        self.basis = gd.to_tensor(np.cos(np.pi * np.outer(x, numbers)) / (10 + 10 * numbers))
        self.weights = gd.nn.Parameter(np.zeros(WAVES))

    def forward(self) -> gd.Tensor:
        return gd.exp(self.basis @ self.weights)


def records(speed: gd.Tensor, source: gd.Tensor, pulse: gd.Tensor) -> gd.Tensor:
    """Return what each sensor reads at each step."""
    gain = (speed * TIME_STEP * (CELLS + 1)) ** 2

    def step(state: tuple[gd.Tensor, gd.Tensor], kick: gd.Tensor) -> tuple[object, gd.Tensor]:
        before, u = state
        padded = gd.pad(u, 1)
        after = 2 * u - before + gain * (padded[:-2] - 2 * u + padded[2:]) + kick * source
        return (u, after), after[SENSORS]

    readings: gd.Tensor = gd.func.scan(step, (gd.zeros(CELLS), gd.zeros(CELLS)), pulse)[1]
    return readings


def residuals(model: Speed, source: gd.Tensor, pulse: gd.Tensor, seen: gd.Tensor) -> gd.Tensor:
    return (records(model(), source, pulse) - seen) / gd.linalg.norm(seen)


def main() -> None:
    args = common.start("Recover a wave speed from recorded waves.", iterations=15)
    x, t = np.arange(1, CELLS + 1) / (CELLS + 1), np.arange(STEPS) * TIME_STEP
    truth = 1 + 0.2 * np.exp(-(((x - 0.6) / 0.15) ** 2)) - 0.1 * np.exp(-(((x - 0.3) / 0.12) ** 2))
    source = gd.to_tensor(np.exp(-(((x - 0.15) / 0.03) ** 2)))
    pulse = gd.to_tensor((0.2 - t) * np.exp(-(((t - 0.2) / 0.06) ** 2)))
    seen = records(gd.to_tensor(truth), source, pulse)

    model = Speed(x)
    common.fit(model, residuals, lambda: [source, pulse, seen], args.iterations)

    speed = model().numpy()
    print(f"Relative error: {common.relative_error(speed, truth):.2e}")
    figure, (sensors, profile) = common.panels(2)
    sensors.plot(t, seen.numpy())
    sensors.set(xlabel="t", title="what the sensors record")
    profile.plot(x, speed, linewidth=2.5, label="recovered")
    profile.plot(x, truth, "k--", linewidth=0.8, label="true")
    profile.set(xlabel="x", title="wave speed")
    profile.legend()
    common.finish(args.out, "waves", figure, x=x, speed=speed, truth=truth)


if __name__ == "__main__":
    main()
