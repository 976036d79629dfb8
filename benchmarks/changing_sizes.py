"""Time compiled training steps on sizes that are new, beside steps whose sizes never change.

Give names of cases, or none for them all. The mean includes each call that is planned or scheduled
again, and the median doesn't.
"""

import statistics
import sys
from types import SimpleNamespace

import numpy as np
from timing import timed

import gradatim as gd

gd.set_default_dtype("float32")
RNG = np.random.default_rng(0)
WARMING, CALLS = 3, 200


def near(size):
    return int(size * RNG.uniform(0.9, 1.1))


def points(varies):
    sizes = [near(size) if varies else size for size in (5000, 400)]
    return [RNG.uniform(-1, 1, (size, 2)).astype("f4") for size in sizes]


def poisson(net, inside, edge, grad=lambda y, x: gd.grad(y, x, create_graph=True)):
    x, n = gd.variable(gd.concat([inside, edge])), inside.shape[0]
    u = net(x)
    (du,) = grad(u, x)
    laplacian = sum(grad(du[:, i], x)[0][:, i] for i in range(2))
    return gd.mean((laplacian[:n] - 1) ** 2) + gd.mean(u[n:] ** 2)


def training(loss, net):
    optimizer = gd.optim.Adam(net.parameters())

    def step(*arrays):
        optimizer.minimize(value := loss(net, *arrays))
        return value

    return step


def network():
    return gd.nn.MLP([2, 32, 32, 32, 1])


def adaptive():
    return gd.jit(training(poisson, network())), points


def captured():
    step, data = training(poisson, network()), SimpleNamespace()
    compiled = gd.jit(lambda: step(data.inside, data.edge))

    def call(*arrays):
        data.inside, data.edge = map(gd.to_tensor, arrays)
        return compiled()

    return call, points


def static():
    program, executor, net = gd.static.Program(), gd.static.Executor(), network()
    with gd.static.program_guard(program):
        feeds = [gd.static.data(name, [None, 2]) for name in "ab"]
        loss = poisson(net, *feeds, gd.static.gradients)
        gd.optim.Adam(net.parameters()).minimize(loss)
    return lambda a, b: executor.run(program, {"a": a, "b": b}, [loss]), points


def lbfgs():
    net = network()
    optimizer = gd.optim.LBFGS(net.parameters())

    def loss(*arrays):
        return poisson(net, *arrays)

    return lambda *arrays: optimizer.run(loss, *arrays, max_iter=2), points


def forces(atoms=300):
    filters, readout = gd.nn.MLP([16, 64, 64]), gd.nn.MLP([64, 64, 1])
    centres = np.linspace(0, 3, 16, dtype="f4")

    def loss(_, positions, senders, receivers):
        x = gd.variable(positions)
        lengths = gd.sqrt(gd.sum((x[senders] - x[receivers]) ** 2, axis=1, keepdims=True) + 0.01)
        messages = filters(gd.exp(-4 * (lengths - centres) ** 2))
        state = gd.index_add(gd.zeros((len(x), 64)), 0, receivers, messages)
        return gd.mean(gd.grad(readout(state), x, create_graph=True)[0] ** 2)

    def graph(varies):
        count, edges = (near(size) if varies else size for size in (atoms, 25 * atoms))
        return RNG.normal(size=(count, 3)).astype("f4"), *RNG.integers(0, count, (2, edges))

    return gd.jit(training(loss, gd.nn.Sequential(filters, readout))), graph


def molecule():
    return forces(atoms=30)


CASES = {case.__name__: case for case in (adaptive, captured, static, lbfgs, forces, molecule)}


def main():
    for name in sys.argv[1:] or CASES:
        (fixed, data), (changing, _) = CASES[name](), CASES[name]()
        times = []
        for _ in range(WARMING + CALLS):
            same, new = data(False), data(True)
            times.append([timed(lambda: fixed(*same))[0], timed(lambda: changing(*new))[0]])  # noqa: B023
        steady, varied = zip(*times[WARMING:], strict=True)
        step, median, mean = *map(statistics.median, (steady, varied)), statistics.mean(varied)
        print(
            f"{name}: {step * 1e3:.2f} ms steady; new sizes {median / step:.2f}x in the median, "
            f"{mean / step:.2f}x in the mean; the first change {times[1][1]:.2f} s"
        )


if __name__ == "__main__":
    main()
