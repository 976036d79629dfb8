"""Elementwise primitives, and the arithmetic of their rules. Arguments have one shape already."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from gradatim.ir import Array, DType, Node, Type, array_type
from gradatim.primitives.base import Labels, Linearity, Primitive, Tangents
from gradatim.primitives.structural import Linear, broadcast, full, uniform_value

__all__ = [
    "Elementwise",
    "add",
    "convert",
    "div",
    "mul",
    "neg",
    "scale",
    "stop_gradient",
    "sub",
    "total",
    "variable",
]


class Elementwise(Primitive):
    """Apply `function` to each entry.

    `partials` has one function for each argument, from the arguments and the result to the
    partial derivative. With none, no derivative passes through it. `kinds` are the NumPy
    kinds of dtype that it takes. `spelling` is `spelled`, where no operator has its name.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *partials: Callable[..., Node],
        kinds: str = "fc",
        commutative: bool = False,
        spelling: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name)
        self.function = function
        self.partials = partials
        self.kinds = kinds
        self.spelling = spelling
        self.commutative = commutative
        self.differentiable = bool(partials) or self.linearity is not Linearity.NONLINEAR

    def result_type(self, *types: Any, **params: Any) -> Type:
        first: Type = types[0]
        if types.count(first) != len(types):
            raise TypeError(f"{self.name}: the arguments must have one type, got {list(types)}.")
        if first.dtype.kind not in self.kinds:
            raise TypeError(f"{self.name}: {first.dtype} is not supported.")
        return first

    def evaluator(self, *types: Any, **params: Any) -> Callable[..., Array]:
        return functools.partial(self.function, **params) if params else self.function

    def spelled(self, xp: Any, *args: Any, **params: Any) -> Any:
        return (self.spelling or super().spelled)(xp, *args, **params)

    def simplify(self, type: Type, *args: Any, **params: Any) -> Node | None:
        # Work on the small arrays, and repeat the result.
        if any(arg.op is not broadcast for arg in args):
            return None
        sources = [arg.args[0] for arg in args]
        ndim = max(source.ndim for source in sources)
        shape = tuple(
            size if any(s.ndim >= -axis and s.shape[axis] != 1 for s in sources) else 1
            for axis, size in enumerate(type.shape[len(type.shape) - ndim :], -ndim)
        )
        if shape == type.shape:
            return None
        small = self(*[broadcast(source, shape=shape) for source in sources], **params)
        return broadcast(small, shape=type.shape)

    def labels(self, node: Node) -> list[Labels]:
        return [tuple(range(node.ndim))] * len(node.args)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(*[broadcast(arg, shape=(size, *node.shape)) for arg in args], **node.params)

    def partial(self, node: Node, index: int) -> Node:
        """Return the partial derivative for argument `index`."""
        return self.partials[index](*node.args, node, **node.params)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return total(t and mul(self.partial(node, index), t) for index, t in enumerate(tangents))


class ElementwiseFormula(Elementwise):
    """Computed by `formula(xp, *args)`, which serves for NumPy, native code and other engines."""

    def __init__(
        self,
        name: str,
        formula: Callable[..., Any],
        *partials: Callable[..., Node],
        kinds: str = "fc",
    ) -> None:
        function = functools.partial(formula, np)
        super().__init__(name, function, *partials, kinds=kinds, spelling=formula)


class PiecewiseConstant(Elementwise):
    """Piecewise constant. Its result depends on its arguments, with a derivative of zero."""

    def __init__(self, name: str, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(name, function, **options)
        self.differentiable = True

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return None


def total(terms: Iterable[Node | None]) -> Node | None:
    """Add up `terms`, of which `None` is a symbolic zero."""
    present = [term for term in terms if term]
    return functools.reduce(add, present) if present else None


def scale(x: Node, factor: complex) -> Node:
    """Return `factor * x`."""
    return mul(full(x.type, factor), x)


def shift(x: Node, offset: complex) -> Node:
    """Return `x + offset`."""
    return add(x, full(x.type, offset))


def reciprocal(x: Node) -> Node:
    """Return `1 / x`."""
    return div(full(x.type, 1), x)


class Add(Elementwise):
    linearity = Linearity.LINEAR

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return total(tangents)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return cotangent


class Sub(Elementwise):
    linearity = Linearity.LINEAR

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        left, right = tangents
        return self(left, right) if left and right else left or (right and neg(right))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return neg(cotangent) if index else cotangent


class Neg(Elementwise):
    linearity = Linearity.LINEAR
    jvp = Linear.jvp

    def simplify(self, type: Type, x: Node) -> Node | None:
        return x.args[0] if x.op is self else super().simplify(type, x)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent)


class Bilinear(Primitive):
    """A product: its derivative follows Leibniz's rule."""

    linearity = Linearity.BILINEAR

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (a, b), (da, db) = node.args, tangents
        return total([da and self(da, b, **node.params), db and self(a, db, **node.params)])


class Mul(Bilinear, Elementwise):
    def simplify(self, type: Type, a: Node, b: Node) -> Node | None:
        for factor, other in ((a, b), (b, a)):
            value = uniform_value(factor)
            if value == 1:
                return other
            if value == -1:
                return neg(other)
        return super().simplify(type, a, b)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, node.args[1 - index])


class Div(Elementwise):
    def simplify(self, type: Type, a: Node, b: Node) -> Node | None:
        return a if uniform_value(b) == 1 else super().simplify(type, a, b)


class Convert(Elementwise):
    linearity = Linearity.LINEAR
    jvp = Linear.jvp

    def result_type(self, x: Type, *, dtype: DType) -> Type:
        if x.dtype.kind == "c" and dtype.kind not in "cb":
            raise TypeError(f"{self.name}: {dtype} would lose a part of {x}. Take real_p first.")
        return array_type(x.shape, dtype)

    def evaluator(self, x: Type, *, dtype: DType) -> Callable[..., Array]:
        return methodcaller("astype", dtype)

    def simplify(self, type: Type, x: Node, *, dtype: DType) -> Node | None:
        return x if x.type is type else super().simplify(type, x, dtype=dtype)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, dtype=node.args[0].dtype)


def _identity(x: Array, **params: Any) -> Array:
    return x


class StopGradient(Elementwise):
    """The same value, through which no derivative passes."""

    def simplify(self, type: Type, x: Node) -> Node | None:
        return x if x.op is self or not type.inexact else super().simplify(type, x)


class Variable(Elementwise):
    """The same value, as something to differentiate against.

    Its `tag` keeps it apart from equal values. A derivative for it is the response to adding
    a little to it, so the rule that produced the value never sees the change.
    """

    linearity = Linearity.LINEAR

    def _folds(self, type: Type, args: Any) -> bool:
        return False

    def simplify(self, type: Type, x: Node, *, tag: int) -> Node | None:
        return None

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0]


def _over_divisor(a: Node, b: Node, y: Node) -> Node:
    # Made of the result and one reciprocal, whose own rule needs nothing new.
    return neg(mul(y, reciprocal(b)))


ANY = "biufc"
NUMBERS = "iufc"
REALS = "iuf"

add = Add("add", np.add, kinds=ANY, commutative=True)
sub = Sub("sub", np.subtract, kinds=NUMBERS, spelling=lambda xp, a, b: xp.subtract(a, b))
neg = Neg("neg", np.negative, kinds=NUMBERS, spelling=lambda xp, x: xp.negative(x))
mul = Mul(
    "mul", np.multiply, kinds=ANY, commutative=True, spelling=lambda xp, a, b: xp.multiply(a, b)
)
div = Div(
    "div",
    np.divide,
    lambda a, b, y: reciprocal(b),
    _over_divisor,
    spelling=lambda xp, a, b: xp.divide(a, b),
)
convert = Convert(
    "convert", _identity, kinds=ANY, spelling=lambda xp, x, dtype: xp.astype(x, dtype)
)
stop_gradient = StopGradient("stop_gradient", _identity, kinds=ANY, spelling=lambda xp, x: x)
variable = Variable("variable", _identity, spelling=lambda xp, x, tag: x)
