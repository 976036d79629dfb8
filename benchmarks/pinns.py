"""Equations with known solutions, for comparing optimisers. None has tuned sizes or weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gradatim as gd
from gradatim.calculus import laplacian, partial
from gradatim.examples import burgers as demo

PI = np.pi


class Problem(NamedTuple):
    net: gd.nn.Module
    residuals: Callable
    error: Callable

    def loss(self):
        return sum(gd.sum(group**2) for group in self.residuals())


def inside(count, low, high):
    return gd.random.uniform(low, high, (count, len(low))).numpy()


def on_faces(count, low, high, faces):
    """Return points on the `faces`, each an axis and the coordinate along it."""
    points = inside(count, low, high)
    for index, (axis, value) in enumerate(faces):
        points[index :: len(faces), axis] = value
    return points


def boundary_problem(sizes, operator, exact, low, high, count, faces=None, sloped=None):
    """Solve operator(u, x) = operator(exact, x), with the values on `faces`, by default all.

    On the face `sloped`, the derivative across it is given too.
    """
    net, low, high = gd.nn.MLP(sizes), np.array(low, float), np.array(high, float)
    faces = faces or [(axis, end[axis]) for axis in range(len(low)) for end in (low, high)]
    points, edge = inside(count, low, high), on_faces(count // 5, low, high, faces)
    start, check = on_faces(count // 10, low, high, [sloped or faces[0]]), inside(5000, low, high)

    def u(x):
        return net(2 * (x - low) / (high - low) - 1)[:, 0]

    def applied(operator, function, where):
        x = gd.variable(where)
        return operator(function(x), x)

    conditions = [(operator, points), (lambda u, x: u, edge)]
    conditions += [(lambda u, x: partial(u, x, sloped[0]), start)] if sloped else []
    targets = [applied(op, exact, where).numpy() for op, where in conditions]
    # Each group is scaled by its data, as a user would to make it dimensionless.
    scales = [np.sqrt(np.sum(target**2) + len(target)) for target in targets]

    def residuals():
        groups = zip(conditions, targets, scales, strict=True)
        return [(applied(op, u, at) - target) / scale for (op, at), target, scale in groups]

    truth = exact(gd.to_tensor(check)).numpy()
    return Problem(net, residuals, lambda: relative(u(gd.to_tensor(check)).numpy(), truth))


def relative(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def helmholtz():
    return boundary_problem(
        [2, 20, 20, 20, 1],
        lambda u, x: laplacian(u, x) + u,
        lambda x: gd.sin(PI * x[:, 0]) * gd.sin(4 * PI * x[:, 1]),
        *([-1, -1], [1, 1], 2000),
    )


def convection():
    return boundary_problem(
        [2, 20, 20, 20, 1],
        lambda u, x: partial(u, x, 1) / 10 + partial(u, x, 0),
        lambda x: gd.sin(x[:, 0] - 10 * x[:, 1]),
        *([0, 0], [2 * PI, 1], 2000),
        faces=[(0, 0), (1, 0)],
    )


def klein_gordon():
    return boundary_problem(
        [2, 32, 32, 32, 1],
        lambda u, x: partial(u, x, 1, 1) - partial(u, x, 0, 0) + u**3,
        lambda x: x[:, 0] * gd.cos(5 * PI * x[:, 1]) + (x[:, 0] * x[:, 1]) ** 3,
        *([0, 0], [1, 1], 2000),
        faces=[(0, 0), (0, 1), (1, 0)],
        sloped=(1, 0),
    )


def fisher():
    return boundary_problem(
        [2, 16, 16, 1],
        lambda u, x: partial(u, x, 1) - partial(u, x, 0, 0) - 6 * u * (1 - u),
        lambda x: (1 + gd.exp(x[:, 0] - 5 * x[:, 1])) ** -2,
        *([-5, 0], [10, 1], 1000),
        faces=[(0, -5), (0, 10), (1, 0)],
    )


def bratu_3d():
    return boundary_problem(
        [3, 24, 24, 1],
        lambda u, x: laplacian(u, x) + gd.exp(u),
        lambda x: gd.sin(2 * x[:, 0] + x[:, 1]) * gd.cos(x[:, 1] * x[:, 2]),
        *([-1, -1, -1], [1, 1, 1], 5000),
    )


def burgers():
    """The demo's network and weights, on one draw of points."""
    net, x, t = demo.Solution(), np.linspace(-1, 1, 128), np.arange(25) / 25
    (points,), grid, truth = demo.draw(), demo.common.grid(x, t), demo.exact(x, t).ravel()
    return Problem(
        net, lambda: [demo.misfit(net, points)], lambda: relative(net(grid).numpy(), truth)
    )


PROBLEMS = {f.__name__: f for f in (helmholtz, convection, klein_gordon, fisher, bratu_3d, burgers)}
