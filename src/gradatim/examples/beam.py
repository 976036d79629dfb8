"""Bend a cantilever under an even load: the Euler–Bernoulli equation, of fourth order.

u'''' = -1 on [0, 1],    u(0) = u'(0) = 0 (clamped),    u''(1) = u'''(1) = 0 (free)
"""

import numpy as np

import gradatim as gd
from gradatim.examples import _common as common
from gradatim.examples._common import Floats

POINTS = 100


class Deflection(gd.nn.Module):
    """u at rows of x. The clamp is built in."""

    def __init__(self) -> None:
        self.net = gd.nn.MLP([1, 12, 12, 1])

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        shape: gd.Tensor = self.net(2 * x - 1)
        return (x**2 * shape)[:, 0]


def derivative(model: Deflection, points: Floats, order: int) -> gd.Tensor:
    x = gd.variable(points)
    return gd.calculus.partial(model(x), x, *[0] * order)


def residuals(model: Deflection, points: Floats) -> list[gd.Tensor]:
    moment, shear = (derivative(model, np.ones((1, 1)), order) for order in (2, 3))
    return [common.averaged(derivative(model, points, 4) + 1), moment, shear]


def exact(x: Floats) -> Floats:
    return -(x**4) / 24 + x**3 / 6 - x**2 / 4


def main() -> None:
    args = common.start("Bend a cantilever beam with a neural network.", iterations=60)
    model, points = Deflection(), np.linspace(0, 1, POINTS)[:, None]
    common.fit(model, residuals, lambda: [points], args.iterations)

    x = np.linspace(0, 1, 257)
    u, truth = model(gd.to_tensor(x[:, None])).numpy(), exact(x)
    print(f"Relative L2 error: {common.relative_error(u, truth):.2e}")
    figure, (shape, error) = common.panels(2)
    common.compare(shape, x, u, truth, xlabel="x", title="deflection")
    error.plot(x, u - truth)
    error.set(xlabel="x", title="network − exact")
    common.finish(args.out, "beam", figure, x=x, u=u)


if __name__ == "__main__":
    main()
