"""Control flow as plain Python, which is what the primitives must agree with."""

import functools

import numpy as np

import gradatim as gd


class Python:
    @staticmethod
    def scan(f, init, xs=None, length=None, reverse=False):
        steps = range(len(gd.tree.leaves(xs)[0]) if length is None else length)
        carry, ys = init, {}
        for i in reversed(steps) if reverse else steps:
            carry, ys[i] = f(carry, gd.tree.map(lambda x, i=i: x[i], xs))
        return carry, gd.tree.map(lambda *y: gd.stack(y), *[ys[i] for i in steps])

    @staticmethod
    def fori_loop(lower, upper, body, value):
        for i in range(int(lower), int(upper)):
            value = body(gd.to_tensor(i), value)
        return value

    @staticmethod
    def while_loop(test, body, value, max_steps=None):
        while test(value):
            value = body(value)
        return value

    @staticmethod
    def cond(pred, true, false, *operands):
        return (true if pred else false)(*operands)

    @staticmethod
    def switch(index, branches, *operands):
        return branches[min(max(int(index), 0), len(branches) - 1)](*operands)

    @staticmethod
    def checkpoint(f):
        return f


def assert_close(actual, expected, rtol=1e-10):
    for a, b in zip(gd.tree.leaves(actual), gd.tree.leaves(expected), strict=True):
        a, b = (x.numpy() if isinstance(x, gd.Tensor) else np.asarray(x) for x in (a, b))
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-12, equal_nan=False)


# Each program takes the control flow to use and a vector of three, and gives a scalar.


def recurrent(flow, x):
    def step(carry, t):
        h, total = carry
        h = gd.tanh(h * x + t["u"]) + gd.roll(h, 1) / 3
        return (h, total + gd.sum(h * h)), (h[0] * t["v"], None)

    xs = {"u": gd.stack([x, x**2, gd.sin(x), -x]), "v": gd.arange(4.0)}
    (h, total), (ys, _) = flow.scan(step, (gd.zeros(3), 0.0), xs)
    return gd.sum(h) + total + gd.sum(ys[1:] ** 2)


def backwards(flow, x):
    _, ys = flow.scan(lambda c, t: (gd.sin(c * t) + x[0], c * t), x[1], x, reverse=True)
    return gd.sum(ys * gd.arange(1.0, 4.0))


def indexed(flow, x):
    def step(i, u):
        u = u.copy()
        u[i] = gd.cos(u[i - 1]) * x[i]
        return u

    return gd.prod(flow.fori_loop(1, 3, step, x))


def until_large(flow, x):
    y, n = flow.while_loop(
        lambda c: gd.sum(c[0] ** 2) < 9,
        lambda c: (c[0] * 1.2 + gd.exp(-c[0] * x) / 4, c[1] + 1),
        (x, 0),
    )
    return gd.sum(y**3) / n


def traced_bounds(flow, x):
    upper = (x[0] * 6).astype("int64")
    return gd.sum(flow.fori_loop(1, upper, lambda i, y: gd.sin(y) * x + i, x))


def branching(flow, x):
    y = flow.cond(x[0] > 0.5, lambda v: gd.exp(v) * x[1], lambda v: gd.log(0.5 - v[0]) + v, x)
    ways = [lambda: gd.sum(y**2), lambda: 2.0, lambda: gd.max(y * x)]
    return flow.switch((x[1] * 4).astype("int64") - 1, ways) * y[2]


def recomputed(flow, x):
    layer = flow.checkpoint(lambda y, scale: {"y": gd.sin(y * x) * scale, "sum": gd.sum(y)})
    first = layer(x, 2.0)
    return gd.sum(layer(first["y"], scale=first["sum"])["y"])


def nested(flow, x):
    def step(y, t):
        z = flow.while_loop(lambda z: z < 2, lambda z: z * (1.5 + x[0] ** 2), y[0] ** 2 + 0.5)
        y = flow.cond(t > 0.45, flow.checkpoint(lambda y: gd.sin(y * z)), lambda y: y * t / z, y)
        return y, z

    y, zs = flow.scan(step, x, x)
    return gd.sum(y * zs)


def with_forces(flow, x):
    def step(state, _):
        q, v = state
        v = v - 0.1 * gd.func.grad(lambda q: gd.sum(gd.cos(q * x)) * q[0])(q)
        return (q + 0.1 * v, v), None

    return gd.sum(flow.scan(step, (x, gd.ones(3)), length=3)[0][0] ** 2)


def factorising(flow, x):
    def step(a, _):
        q, r = gd.linalg.qr(a)
        return r @ q, r[0, 0]

    a, corners = flow.scan(step, gd.eye(3) + x[:, None] * x[None] ** 2, length=2)
    return a[1, 1] * gd.sum(corners)


PROGRAMS = [
    *(recurrent, backwards, indexed, until_large, traced_bounds),
    *(branching, recomputed, nested, with_forces, factorising),
]
POINTS = np.array([[0.7, 0.3, 0.9], [0.2, 0.8, 0.4], [0.9, 0.6, 0.1]])


def with_gradient(f, *args):
    args = list(map(gd.variable, args))
    y = f(*args)
    return [y, *gd.grad(y, args)]


def check(program, *args, expect="", rtol=1e-10):
    """Compare the compiled value and gradients of `program` with those of Python's own loops."""
    compiled = gd.jit(functools.partial(with_gradient, functools.partial(program, gd.func)))
    want = with_gradient(functools.partial(program, Python), *args)
    assert_close(compiled(*args), [y.detach().numpy() for y in want], rtol)
    assert expect in compiled.explain(*args)
    return compiled
