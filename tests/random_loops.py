"""Seeded programs of nested loops and branches, checked against the same code run by Python.

Every value is a matrix of rows. A program is a tree of closures, each from the control flow to use
and the values in scope to a new value.
"""

import functools
import random

import numpy as np
from unrolled import Python

import gradatim as gd
from gradatim import func

ROWS, COLUMNS = 3, 2
_ON_ROWS = [
    lambda a, b: gd.sin(a) * b,
    lambda a, b: gd.tanh(a + b),
    lambda a, b: a / (2 + gd.cos(b)),
    lambda a, b: gd.where(a > 0.1, gd.sqrt(a), b),
    lambda a, b: gd.where(a[:, :1] > 0.2, gd.log(a[:, :1]) * b, a),
    lambda a, b: gd.concat([a[:, 1:], gd.sin(b[:, :1])], axis=1),
    lambda a, b: gd.tanh(a @ np.array([[0.5, -1], [1, 0.25]])) + b / 2,
    lambda a, b: gd.max(a, axis=1, keepdims=True) - gd.sin(b),
    lambda a, b: gd.cumprod(gd.cos(a), axis=1) + b,
    lambda a, b: func.grad(lambda c: gd.sum(gd.sin(c) * b))(a),
    lambda a, b: a,
    lambda a, b: gd.full_like(a, 0.3),
]
_MIXING = [
    lambda a, b: gd.roll(a, 1, 0) * gd.cos(b),
    lambda a, b: a * gd.mean(gd.sin(b)),
    lambda a, b: a[[2, 2, 0]] - b[1],
]


class Generator:
    def __init__(self, seed):
        self.pick = random.Random(seed)
        self.forms = _ON_ROWS + _MIXING * self.pick.randrange(2)

    def value(self, scope, depth):
        """Return a function of the control flow and of `scope` values."""
        pick = self.pick
        if depth <= 0:
            index = pick.choice([scope - 1, pick.randrange(scope)])
            return lambda flow, values: values[index]
        kinds = [self.plain] * 3 + [self.scan, self.repeated, self.branch, self.checkpoint]
        return pick.choice(kinds)(scope, depth - 1)

    def some(self, count, scope, depth):
        parts = [self.value(scope, depth - self.pick.randrange(2)) for _ in range(count)]
        return lambda flow, values: [part(flow, values) for part in parts]

    def plain(self, scope, depth):
        form, args = self.pick.choice(self.forms), self.some(2, scope, depth)
        return lambda flow, values: form(*args(flow, values))

    def scan(self, scope, depth):
        starts, step = self.some(4, scope, depth - 2), self.some(3, scope + 3, depth)
        reverse, result = self.pick.random() < 0.4, self.pick.randrange(4)

        def run(flow, values):
            def body(carry, x):
                a, b, y = step(flow, [*values, x, *carry])
                return (a, b), y

            a, b, *xs = starts(flow, values)
            (a, b), ys = flow.scan(body, (a, b), gd.stack([*xs, a]), reverse=reverse)
            return [a, b, ys[1], gd.mean(ys, axis=0) * gd.cos(a)][result]

        return run

    def repeated(self, scope, depth):
        starts, step = self.some(2, scope, depth - 2), self.some(2, scope + 2, depth)

        def run(flow, values):
            def body(carry):
                a, b = step(flow, [*values, *carry[1:]])
                return carry[0] + 0.41 + gd.sin(a[0, 0]) ** 2, a, b

            a, b = starts(flow, values)
            return flow.while_loop(lambda carry: carry[0] < 0.87, body, (gd.sin(b[0, 1]), a, b))[1]

        return run

    def branch(self, scope, depth):
        start = self.value(scope, depth - 2)
        ways = [self.value(scope + 1, depth) for _ in range(self.pick.choice([2, 2, 3]))]

        def run(flow, values):
            x = start(flow, values)
            branches = [lambda x, way=way: way(flow, [*values, x]) for way in ways]
            if len(ways) == 2:
                return flow.cond(x[1, 0] > 0.13, *branches, x)
            return flow.switch(gd.floor(2.3 * x[0, 1] + 1.1).astype("int32"), branches, x)

        return run

    def checkpoint(self, scope, depth):
        inside = self.value(scope, depth)
        return lambda flow, values: flow.checkpoint(lambda: inside(flow, values))()


def _tower(f, x, w, order):
    """The value, then gradients of the first column of the last, then that for `w` of them all."""
    x, w = gd.variable(x), gd.variable(w)
    found = [f(x, w) + gd.sin(x) * w]
    for _ in range(order):
        found += gd.grad(gd.sum(found[-1][:, 0]), x, create_graph=True)
    return [*found, *gd.grad(gd.sum(found[-1] ** 2), w)]


def _gradient(f):
    return func.grad(lambda x, w: gd.sum(gd.sin(f(x, w))), (0, 1))


#: Each takes the function of x and w, and those two.
MODES = {
    "eager": lambda f, x, w: _tower(f, x, w, 1),
    "planned": lambda f, x, w: _tower(f, x, w, 2),
    "gradient": lambda f, x, w: _gradient(f)(x, w),
    "forward": lambda f, x, w: func.jvp(_gradient(f), (x, w), (w, x)),
    "taylor": lambda f, x, w: func.derivative(lambda t: gd.sum(f(x + t * w, w) ** 2), 2)(0.0),
}


def report(seed, kind=None):
    """Return what is wrong with the program of this seed, or `None`."""
    generator, rng = Generator(seed), np.random.default_rng(seed)
    program = generator.pick.choice([generator.scan, generator.repeated, generator.branch])(2, 2)
    xs, w = rng.uniform(-1, 1, (3, ROWS, COLUMNS)), rng.uniform(-1, 1, (ROWS, COLUMNS))
    ours, plain = (lambda *both, flow=flow: program(flow, both) for flow in (func, Python))
    mode = kind or generator.pick.choice([*MODES, "vmap of grad", "grad of vmap"])
    if mode in MODES:
        run, x = functools.partial(MODES[mode], ours), xs[0]
        expected = MODES[mode](plain, gd.to_tensor(x), gd.to_tensor(w))
    else:
        each = [_gradient(plain)(x, w) for x in xs]
        expected, x = gd.tree.map(lambda *parts: gd.stack(parts), *each), xs
        run = func.vmap(_gradient(ours), (0, None))
        if mode == "grad of vmap":
            run, expected = _gradient(func.vmap(ours, (0, None))), (expected[0], expected[1].sum(0))
    backend = "native" if seed % 2 else "numpy"
    found = (run if mode == "eager" else gd.jit(run, backend=backend))(
        gd.to_tensor(x), gd.to_tensor(w)
    )
    for index, pair in enumerate(zip(*map(gd.tree.leaves, (found, expected)), strict=True)):
        a, b = (value.numpy() for value in pair)
        if np.isfinite(b).all() and not np.allclose(
            a, b, rtol=1e-8, atol=1e-9 * (1 + abs(b).max())
        ):
            return f"{mode} on {backend}, result {index}:\n{a}\nwhere Python gives\n{b}"
    return None
