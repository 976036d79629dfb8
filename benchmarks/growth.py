"""Time the first call of a function and its gradient, at a usual size and at ten times that.

Give cases as `name:size`, or none for them all. The disk cache is off, and the time is CPU time.
"""

import os
import sys
from functools import partial

import numpy as np
from timing import cpu_timed

import gradatim as gd


def network(layers):
    """The loss of a second-order equation, through this many hidden layers."""
    net = gd.nn.MLP([2, *[20] * layers, 1])

    def gradients(points):
        x = gd.variable(points)
        (du,) = gd.grad(net(x), x, create_graph=True)
        residual = gd.grad(du[:, 0], x, create_graph=True)[0][:, 0] + du[:, 1]
        return gd.grad(gd.mean(residual**2), net.parameters())

    return gradients, (np.ones((500, 2)),)


def pendulum(steps):
    """Euler's method for 50 pendulums, and the gradient for their stiffness."""

    def gradient(start, k):
        k = gd.variable(k)
        x, v = start[:, 0], start[:, 1]
        for _ in range(steps):
            x, v = x + 1e-3 * v, v - 1e-3 * k * gd.sin(x)
        return gd.grad(gd.mean(x * x), k)[0]

    return gradient, (np.ones((50, 2)), np.array(2.0))


def neural_ode(steps):
    """Euler's method for y' = tanh(y W), and the gradient for W."""

    def gradient(y, w):
        w = gd.variable(w)
        for _ in range(steps):
            y = y + 1e-3 * gd.tanh(y @ w)
        return gd.grad(gd.mean(y * y), w)[0]

    return gradient, (np.ones((50, 4)), np.eye(4))


def spectral(steps):
    """A spectral solver. Its transforms run on NumPy, in turn with native code."""

    def gradient(u, decay):
        decay = gd.variable(decay)
        for _ in range(steps):
            u = gd.fft.irfft(gd.fft.rfft(u + 1e-3 * gd.sin(u)) * decay)
        return gd.grad(gd.mean(u * u), decay)[0]

    return gradient, (np.ones(64), np.ones(33))


def leapfrog(steps):
    """A move of Hamiltonian Monte Carlo, whose force comes from `gd.calculus`."""
    net = gd.nn.MLP([2, 16, 16, 1])

    def move(q, p):
        for _ in range(steps):
            q = gd.variable(q)
            p = p - 0.1 * gd.calculus.gradient(net(q), q)
            q = q + 0.1 * p
        return q, p

    return move, (np.ones((50, 2)), np.ones((50, 2)))


def stack(pieces):
    """One stack of many tensors, and the gradient for each."""
    xs = [gd.variable(np.ones(3)) for _ in range(pieces)]
    return lambda: gd.grad(gd.stack(xs).sum(), xs), ()


def recurrence(rows):
    """Each row of an array is written from the one before."""

    def gradient(start):
        u = gd.zeros((rows, start.size))
        u[0] = start
        for i in range(1, rows):
            u[i] = gd.sin(u[i - 1])
        return gd.grad(u.sum(), start)

    return gradient, (gd.variable(np.ones(100)),)


def transposes(steps):
    """Writes through a view of a view of a view, and so on."""

    def gradient(start):
        u = start * 1
        for _ in range(steps):
            u[0, 1] += u[1, 0]
            u = u.T
        return gd.grad(u.sum(), start)

    return gradient, (gd.variable(np.zeros((4, 4))),)


COMPILED = {"network": 8, "pendulum": 1000, "neural_ode": 1000, "spectral": 100, "leapfrog": 20}
EAGER = {"stack": 1000, "recurrence": 10_000, "transposes": 1000}
USUAL = COMPILED | EAGER


def main():
    os.environ["GRADATIM_CACHE_DIR"] = ""
    gd.set_num_threads(1)
    gd.jit(gd.sin)(np.ones(3))
    cases = sys.argv[1:] or [
        f"{name}:{n * times}" for name, n in USUAL.items() for times in (1, 10)
    ]
    for case in cases:
        name, size = case.split(":")
        function, args = globals()[name](int(size))
        seconds, _ = cpu_timed(partial(function if name in EAGER else gd.jit(function), *args))
        print(f"{case:18} {seconds:6.2f} s, {seconds / int(size) * 1e3:6.2f} ms each", flush=True)


if __name__ == "__main__":
    main()
