"""Seeded programs over nested state, which changes between calls, compiled beside plain."""

import collections
import os
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import gradatim as gd

PROGRAMS = int(os.environ.get("STATEFUL_PROGRAMS", 120))


class Slots:
    __slots__ = ("a", "b")

    def __init__(self, a, b):
        self.a, self.b = a, b


class Properties:
    def __init__(self, a, b):
        self._values = {"a": a, "b": b}

    a = property(lambda self: self._values["a"], lambda self, x: self._values.update(a=x))

    def __getattr__(self, name):
        return self._values[name]

    def set_b(self, b):
        self._values["b"] = b


class Net(gd.nn.Module):
    def __init__(self, a, b):
        self.a, self.b = a, b


def closure(a, b):
    def access(which, *new):
        nonlocal a, b
        if new:
            a, b = (new[0], b) if which == "a" else (a, new[0])
        return a if which == "a" else b

    return access


def on_a_class(a, b):
    base = type("Base", (), {"a": staticmethod(a) if callable(a) else a})
    instance = type("Derived", (base,), {})()
    instance.b = b
    return instance


def ways(keys, reads, writes):
    """Return the ways to read and to write each of two values, with its key in place of K."""
    return [[[way.replace("K", key) for way in each] for each in (reads, writes)] for key in keys]


ATTRIBUTES = ways("ab", ["{0}.K", "getattr({0}, 'K')"], ["{0}.K = {1}", "setattr({0}, 'K', {1})"])
KEYS = ways("ab", ["{0}['K']", "{0}.get('K')", "dict({0})['K']"], ["{0}['K'] = {1}"])
PLACES = ways(["0", "-1"], ["{0}[K]", "[*{0}][K]", "[e for e in {0}][K]"], ["{0}[K] = {1}"])
# How each holder of two values is made, and the ways to read and to write each of them.
HOLDERS = [
    ("SimpleNamespace(a={}, b={})", ATTRIBUTES),
    ("Slots({}, {})", ATTRIBUTES),
    ("Net({}, {})", ATTRIBUTES),
    ("on_a_class({}, {})", ATTRIBUTES),
    ("Properties({}, {})", [ATTRIBUTES[0], (ATTRIBUTES[1][0], ["{0}.set_b({1})"])]),
    *[(kind + "(a={}, b={})", KEYS) for kind in ("dict", "collections.UserDict")],
    ("collections.OrderedDict(a={}, b={})", KEYS),
    ("collections.defaultdict(float, a={}, b={})", KEYS),
    ("[{}, {}]", PLACES),
    ("[{}, *[0.5] * 100, {}]", PLACES),
    ("collections.deque([{}, {}])", PLACES),
    ("({}, {})", [(reads, []) for reads, _ in PLACES]),
    ("closure({}, {})", ways("ab", ["{0}('K')"], ["{0}('K', {1})"])),
]
# For each kind of value: how it is made, used, changed in place and made anew from `y`.
LEAVES = {
    "float": ("{}", ["{}", "({} > 1.5)", "np.sqrt({})"], [], "{} + 0.25"),
    "flag": ("{} > 1.5", ["(2 if {} else 3)"], [], "not {}"),
    "array": (
        "np.array([{}, 1.0])",
        ["{}", "{}[::-1]", "{}[0]", "({} * 2)", "{}.max()"],
        ["{}[0] = {}", "{}.fill({})"],
        "{} * 0.5",
    ),
    "tensor": ("gd.to_tensor([{}, 1.0])", ["{}", "{}[0]"], ["{}.copy_({})"], "({} + y) / 2"),
    "function": ("(lambda g: lambda z: z * g)({})", ["{}(x)"], [], "{}"),
}


class Program:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.tree = self.node(3)
        lines = [self.statement() for _ in range(rng.randint(1, 5))]
        self.source = "def function(x):\n    y = x\n    " + "\n    ".join([*lines, "return y"])
        self.setup = f"root = {self.make(self.tree)}"
        self.changes = [self.change() if rng.random() < 0.5 else "" for _ in range(12)]

    def node(self, depth):
        if depth < 3 and (depth == 0 or self.rng.random() < 0.4):
            return self.rng.choice(list(LEAVES))
        twin = self.node(depth - 1)
        return self.rng.choice(HOLDERS), twin, self.rng.choice([twin, self.node(depth - 1)])

    def number(self):
        return self.rng.choice([1.0, 1.25, 2.0])

    def make(self, node):
        if isinstance(node, str):
            return LEAVES[node][0].format(self.number())
        return node[0][0].format(self.make(node[1]), self.make(node[2]))

    def place(self, to_a_leaf=True):
        """Return a node, an expression for it, and a statement that assigns `{}` there, if any."""
        node, read, write = self.tree, "root", None
        while not isinstance(node, str) and (to_a_leaf or not write or self.rng.random() < 0.6):
            side = self.rng.randrange(2)
            reads, writes = node[0][1][side]
            write = self.rng.choice(writes).format(read, "{}") if writes else None
            node, read = node[1 + side], self.rng.choice(reads).format(read)
        return node, read, write

    def statement(self):
        kind, read, write = self.place()
        _, uses, _, anew = LEAVES[kind]
        roll = self.rng.random()
        if roll < 0.2 and write:
            return write.format(anew.format(read))
        if roll < 0.35:
            return self.change() or "pass"
        return f"y = y * 0.5 + x * {self.rng.choice(uses).format(read)}"

    def change(self):
        node, read, write = self.place(to_a_leaf=False)
        if isinstance(node, str) and LEAVES[node][2] and self.rng.random() < 0.6:
            return self.rng.choice(LEAVES[node][2]).format(read, self.number())
        # Another place of the same form gives a chance of two names for one object.
        others = [self.place(to_a_leaf=False) for _ in range(4)]
        alike = [other for like, other, _ in others if like == node and other != read]
        return write.format(alike[0] if alike else self.make(node)) if write else ""

    def leaves(self, node, read):
        if isinstance(node, str):
            return [read + "(1.0)" * (node == "function")]
        reads = [ways[0].format(read) for ways, _ in node[0][1]]
        return self.leaves(node[1], reads[0]) + self.leaves(node[2], reads[1])

    def run(self, wrap):
        scope = dict(globals(), collections=collections, SimpleNamespace=SimpleNamespace)
        exec(f"{self.setup}\n{self.source}", scope)
        function, seen = wrap(scope["function"]), []
        for call, change in enumerate(self.changes):
            exec(change, scope)
            values = [function(gd.to_tensor([call + 1.0, 2.0]))]
            values += [eval(read, scope) for read in self.leaves(self.tree, "root")]
            seen.append([(type(x).__name__, np.asarray(x).tolist()) for x in values])
        return seen


# The last have a class that is made inside, holders that become one, and one array in two places.
@pytest.mark.parametrize(
    "seeds", [*[range(k, k + 30) for k in range(0, PROGRAMS, 30)], (328, 702, 940)]
)
def test_compiled_equals_plain(seeds):
    for seed in seeds:
        program = Program(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = program.run(lambda function: gd.jit(function, backend="numpy"))
        text = "\n".join([f"seed {seed}", program.setup, program.source, *program.changes])
        assert found == program.run(lambda function: function), text
        assert not [warning for warning in caught if "can't be followed" in str(warning)], text
