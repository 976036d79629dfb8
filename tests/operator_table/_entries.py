"""An entry of the table: source that runs in gradatim, and its independent references."""

import ast
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import mpmath
import numpy as np
import scipy

from operator_table._inputs import Input, reals

NAMES = "xyzuvw"


class _TorchFunctional:
    """torch.nn.functional on NumPy arrays."""

    def __getattr__(self, name):
        import torch

        def lift(value):
            return torch.tensor(value.copy()) if isinstance(value, np.ndarray) else value

        def call(*args, **kwargs):
            named = {key: lift(value) for key, value in kwargs.items()}
            return getattr(torch.nn.functional, name)(*map(lift, args), **named).numpy()

        return call


class _Namespace:
    """A module, with some names added."""

    def __init__(self, module, **added):
        self._module = module
        vars(self).update(added)

    def __getattr__(self, name):
        return getattr(self._module, name)


NUMPY = _Namespace(np, special=scipy.special, nn=SimpleNamespace(functional=_TorchFunctional()))
MPMATH = _Namespace(mpmath, special=mpmath, abs=abs, pow=mpmath.power)


@functools.cache
def _compiled(source, count):
    """Return `source` as a function of a namespace and `count` inputs."""
    *statements, result = map(ast.unparse, ast.parse(source).body)
    body = "\n".join([*statements, f"return {result}"]).replace("\n", "\n    ")
    scope = {"np": np, "scipy": scipy, "mp": mpmath}
    exec(f"def function(xp, {', '.join(NAMES[:count])}):\n    {body}", scope)
    return scope["function"]


@dataclass(frozen=True, eq=False)
class Case:
    source: str
    inputs: tuple[Input, ...]
    reference: str | Callable | None = None
    data_dependent: bool = False
    elementwise: bool = False
    precise: str | Callable | None = None
    points: tuple = ()

    def _bound(self, source, namespace):
        if callable(source):
            return source
        return functools.partial(_compiled(source or self.source, len(self.inputs)), namespace)

    def on(self, namespace):
        return self._bound(self.source, namespace)

    @property
    def on_numpy(self):
        return self._bound(self.reference, NUMPY)

    @property
    def on_mpmath(self):
        return self._bound(self.precise, MPMATH)

    @property
    def operators(self):
        """The names that the source takes from `xp`, such as "linalg.solve"."""
        return re.findall(
            r"\bxp\.((?:(?:linalg|fft|special|random|nn\.functional)\.)?\w+)", self.source
        )

    def __str__(self):
        shapes = "" if self.elementwise else [given.shape for given in self.inputs]
        return f"{self.source}{shapes}".replace("xp.", "").replace(" ", "")


def _inputs(source, inputs, default):
    if not inputs:
        names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        return (default,) if "x" in names else ()
    return tuple(given if isinstance(given, Input) else reals(given) for given in inputs)


def case(source, *inputs, reference=None, data_dependent=False):
    return Case(source, _inputs(source, inputs, reals((2, 3))), reference, data_dependent)


def elementwise(source, *inputs, reference=None, precise=None, points=()):
    points = tuple(point if isinstance(point, tuple) else (point,) for point in points)
    return Case(source, _inputs(source, inputs, reals()), reference, False, True, precise, points)
