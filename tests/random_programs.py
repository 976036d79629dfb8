"""Seeded random programs with nested gradients, as source text that a failure can show.

`python tests/random_programs.py FIRST COUNT [BACKEND ...]` tries more seeds than the tests do.
"""

import functools
import random
import sys
import warnings

import numpy as np

import gradatim as gd

HIGHEST_ORDER = 4
# {a} and {b} are earlier values, and {i} a column. What doesn't fit their shapes is drawn again.
ROW_WISE = """
gd.tanh({a}); gd.sin({a}); gd.cos({a}) * {b}; gd.exp(gd.sin({a})); gd.log(2 + {a} * {a})
gd.sqrt(1 + {a} ** 2); {a} / (2 + gd.cos({b})); (1.5 + gd.tanh({a})) ** gd.sin({b})
{a} * {b}; {a} * {b}; {a} + {b}; {a} - 0.5 * {b}; -{a}; 2 * {a}; {a} / 3; {a} ** 3; {a} * s
gd.tanh({a} @ w[: {a}.shape[-1]] + c); gd.tanh({a} @ w[: {a}.shape[-1]] + c); {a} * c[{i}]
{a}[:, {i}]; {a}[:, {i} : {i} + 1]; {a}[:, {i} : {i} + 1]; {a}[:, ::-1]; {a}[:, ::2]; {a}[:, None]
gd.concat([{a}, {b}], axis=1); gd.concat([{a}, {b}], axis=-1); gd.stack([{a}, {b}], axis=1)
{a}.sum(axis=1, keepdims=True); {a}.mean(axis=-1); ({a}.T * {b}.T).T; {a}.T; {a} + {b}.detach()
gd.where({a} > 0.0123, {a} * {b}, gd.sin({b})); gd.where({a} > 0.3, gd.sqrt({a} - 0.2), {b})
({a}[:, :, None] * {b}[:, None, :]).sum(axis=1); gd.abs({a} - 0.0123); written({a}, {i}, {b})
{a} * frozen({b} + 0); {a} * gd.to_tensor({b}); {a} + 0; {a} + {a}; {a} - {a}
({a} * {b})[:, {i}]; {b}[:, 0] * {a}[:, 0] - 3 * {b}[:, 0] * {a}[:, -1]; {a}.T[{i}]; {a}[:, :, 0]
{a}.detach()[:, 0] + {b}.detach()[:, -1]; {a}[:, 0] + 2 * {b}[:, -1]; {a}[..., None, :]
"""
MIXING = """
{a} - {a}.mean(axis=0); {a} * {b}.sum(); {a}[::-1]; gd.concat([{a}[1:], {a}[:1]]); {a} @ {b}.T
{a}[:2]; gd.concat([{a}, {b}]); {a}.reshape(-1); {a} * {b}[0]; {a}.reshape({a}.shape[::-1])
{a}.T @ {b}; {a}.mean(); hooked({a} * 1); Cube.apply({a}); {a}[1:] * {b}[:-1]
"""
OUTPUTS = "{a}; {a}; {a}.sum(); {a}.sum(); {a}.mean(); 2 * {a}.sum() - {b}.mean(); [{a}, {b}]"
OPTIONS = ["", "", "", "", "", "", ", no_grad_vars=[{b}]"]
SEEDED = ["{a}, {x}, gd.ones_like({a})", "{a}, {x}, gd.cos({a})", "{a}, {x}, {b}"]


class Cube(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 2.5 * ctx.saved_tensor()[0] ** 2 * gradient


def hooked(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x


def frozen(x):
    x.stop_gradient = True
    return x


def written(x, column, value):
    x = x * 1
    x[:, column : column + 1] = value
    return x


def _choices(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(";")]


class RandomProgram:
    def __init__(self, seed):
        self._random = pick = random.Random(seed)
        rows, width = pick.choice([0, 1, 2, 3, 3, 4, 5, 7, 19, 37]), pick.choice([1, 2, 2, 3])
        shapes = {"x": (rows, width), "t": (rows, 1), "w": (6, 3), "c": (3,), "s": ()}
        rng = np.random.default_rng(seed)
        self.arrays = {name: rng.uniform(-1, 1, shape) for name, shape in shapes.items()}
        self.lines = []
        self._scope = {**globals(), **dict(zip(shapes, self.leaves(), strict=True))}
        self._orders = {"x": 0, "t": 0}
        self._variables = ["x", "x", "x", "t"]
        mixing = pick.choice([0, 0, 0.15])
        for _ in range(pick.randint(1, HIGHEST_ORDER)):
            for _ in range(pick.randint(0 if self.lines else 2, 4)):
                self._add(_choices(MIXING if pick.random() < mixing else ROW_WISE))
            if pick.random() < 0.3:
                self._variables.append(pick.choice(list(self._orders)))
            self._add_gradient()
        self._add(_choices(ROW_WISE))
        *_, before, last = self._orders
        self.lines += [
            f"loss = gd.sin({last}).sum() + gd.cos({pick.choice([before, last])}).sum()",
            "gradients = gd.grad(loss, [w, c, s], retain_graph=True, allow_unused=True)",
            f"return [{last}, loss, *gradients]",
        ]

    def leaves(self):
        return [gd.to_tensor(array, stop_gradient=False) for array in self.arrays.values()]

    def _add_gradient(self):
        pick = self._random
        calls = [f"{output}, {{x}}" for output in _choices(OUTPUTS)] + SEEDED
        self._add(
            [f"gd.grad({c}, create_graph=True{pick.choice(OPTIONS)})[{{k}}]" for c in calls], 1
        )

    def _add(self, templates, order=0):
        pick, names = self._random, list(self._orders)
        for _ in range(20):
            a, b = pick.choice(names[-2:]), pick.choice(names)
            xs = list(dict.fromkeys(pick.sample(self._variables, pick.choice([1, 1, 2]))))
            fields = {"i": pick.randrange(3), "x": f"[{', '.join(xs)}]", "k": -pick.randrange(2)}
            text = pick.choice(templates).format(a=a, b=b, **fields)
            try:
                value = eval(text, self._scope)
            except (ValueError, IndexError, RuntimeError):
                continue
            if value.ndim <= 3 and value.size <= 2000 and np.all(np.abs(value.numpy()) < 1e3):
                name = f"v{len(self.lines)}"
                self._scope[name] = value
                self._orders[name] = max(self._orders[a], self._orders[b]) + order
                self.lines.append(f"{name} = {text}")
                return

    def __str__(self):
        header = f"def program(x, t, w, c, s):  # x is {self.arrays['x'].shape}"
        return "\n    ".join([header, *self.lines])

    def _results(self, wrap):
        """Return what the program gives, and the gradients of its loss, taken from outside."""
        scope, leaves = dict(globals()), self.leaves()
        exec(str(self), scope)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pairs every row")
            results = wrap(scope["program"])(*leaves)
            results += gd.grad(results[1], leaves, allow_unused=True)
        return [None if result is None else result.numpy() for result in results]

    def check(self, backends):
        """Raise unless each backend gives what eager mode gives."""
        expected = self._results(lambda function: function)
        for backend in backends:
            results = self._results(functools.partial(gd.jit, backend=backend))
            for index, (got, want) in enumerate(zip(results, expected, strict=True)):
                message = f"result {index} on {backend}:\n{self}"
                assert (got is None) == (want is None), message
                if want is not None:
                    scale = np.max(np.abs(want), initial=1, where=np.isfinite(want))
                    np.testing.assert_allclose(
                        got, want, 0, 1e-9 * scale, err_msg=message, strict=True
                    )


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        program = RandomProgram(seed)
        try:
            program.check(sys.argv[3:] or ["numpy", "native"])
        except Exception as error:
            text = str(error) if str(program) in str(error) else f"{error!r}\n{program}"
            print(f"seed {seed}: {text[:1500]}\n", flush=True)
