"""Each operator's calls, written once for any namespace like NumPy's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    source: str
    shapes: tuple
    #: Whether the arguments must be positive.
    positive: bool = False

    @property
    def function(self) -> Callable:
        return eval(f"lambda xp, {', '.join('xyz'[: len(self.shapes)])}: {self.source}")

    def arrays(self, rng, dtype="float64"):
        """Return arguments that keep away from zero, where some operators have a kink or a pole."""
        signs = [1] if self.positive else [-1, 1]
        return [
            np.array(rng.uniform(0.5, 2, shape) * rng.choice(signs, shape), dtype)
            for shape in self.shapes
        ]

    def __str__(self):
        return f"{self.source} {self.shapes}".replace(" ", "")


def case(source, *shapes, positive=False):
    return Case(source, shapes or ((2, 3),), positive)


_BROADCASTS = [((3,), (3,)), ((2, 1), (1, 3)), ((), (2,)), ((2, 2), (2,))]
_PRODUCTS = [
    ((2, 3), (3, 2)),
    ((3,), (3,)),
    ((3,), (3, 2)),
    ((2, 3), (3,)),
    ((2, 1), (1, 2)),
    ((2, 1, 2), (2, 2)),
    ((2,), (2, 2, 1)),
    ((2, 1, 1, 2), (2, 2, 1)),
]
_KEYS = ["1", "-1, 2", ":, 1:", "..., None, ::-2", "None", "1:, 2:0:-1", "()", "0, 5:"]

SMOOTH = [
    *[case(f"xp.{name}(x)", (3,)) for name in ("negative", "positive", "square", "abs")],
    *[case(f"xp.{name}(x)", (3,)) for name in ("exp", "sin", "cos", "tanh")],
    *[case(f"xp.{name}(x)", (3,), positive=True) for name in ("log", "sqrt")],
    *[
        case(f"xp.{name}(x, y)", *shapes)
        for name in ("add", "subtract", "multiply", "divide")
        for shapes in _BROADCASTS
    ],
    case("(2 - x) * 3 / (x * x + 1.5) - 1 / x + (-x)", (2,)),
    *[case(f"x ** {power}", (2,)) for power in (0, 1, 2, 3, 7, 11, -1, -2, -9, 2.0)],
    *[case(f"x ** {power}", (2,), positive=True) for power in (0.5, -0.5, 2.5)],
    case("2.5 ** x", (2,)),
    case("xp.pow(x, y)", (2, 1), (1, 2), positive=True),
    case("xp.where(x > y, x * y, xp.sin(y))", (2, 3), (3,)),
    case("xp.where(x > 0, x, 0.5)"),
    *[case("x @ y", *shapes) for shapes in _PRODUCTS],
    case("xp.matmul(x, x)", (2, 2)),
    *[
        case(f"xp.{name}(x{options})")
        for name in ("sum", "mean")
        for options in ("", ", axis=0", ", axis=-1, keepdims=True", ", axis=(1, 0)", ", axis=()")
    ],
    case("x.sum()", ()),
    case("xp.reshape(x, (3, -1))"),
    case("x.T.reshape(6)"),
    case("xp.permute_dims(x, (2, 0, -2))", (2, 2, 2)),
    case("xp.matrix_transpose(x)", (1, 2, 3)),
    case("xp.expand_dims(x, axis=-2)"),
    case("xp.squeeze(x)", (1, 2, 1)),
    case("xp.squeeze(x, axis=2)", (1, 2, 1)),
    case("xp.broadcast_to(x, (2, 2, 2))", (2, 1)),
    *[case(f"x[{key}]") for key in _KEYS],
    case("xp.concat([x, y, x], axis=-1)", (2, 1), (2, 2)),
    case("xp.concat([x, y], axis=None)", (2, 1), (2,)),
    case("xp.concat([x, y])", (0, 2), (1, 2)),
    case("xp.stack([x, y, x], axis=1)", (2,), (2,)),
    case("xp.stack([x, y])", (), ()),
]

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

OTHERS = [
    *[case(f"xp.{name}(x, x[0])") for name in _COMPARISONS],
    *[case(f"x[0] {sign} x") for sign in ("==", "!=", "<", "<=", ">", ">=")],
    case("(x > 0) & (x < 1) | ~(x > -1)"),
    case("xp.logical_or(xp.logical_not(x > 0), xp.logical_and(x > 1, x[0] > 0))"),
    *[case(f"xp.astype(x, '{dtype}')") for dtype in ("float32", "float64", "int32", "bool")],
    case("xp.sum(x > 0, axis=1)"),
    case("xp.sum(x.astype('int32') ** 2 * 3 - 1)"),
    case("xp.abs(x.astype('int8'))"),
    case("xp.mean(x.astype('int64'))"),
    case("x.astype('int64') / 2"),
    case("x.astype('int64') @ x.astype('int32').T"),
    case("xp.sum(x, axis=0)", (0, 2)),
    case("x @ y", (2, 0), (0, 3)),
    case("xp.tanh(x) + y", (0, 2), (2,)),
    *[case(f"xp.{name}_like(x)") for name in ("zeros", "ones")],
    case("xp.full_like(x, 2.5)"),
    case("xp.zeros((2, 1)) + xp.ones(3, dtype='float32')"),
    case("xp.full((2, 3), 7)"),
    case("xp.arange(5)"),
    case("xp.arange(1, 0, -0.25)"),
    case("xp.linspace(-1, 1, 4, endpoint=False)"),
    case("xp.eye(2, 3, k=1)"),
]
