"""Comparison, logic and selection, entry by entry."""

import numpy as np

from gradatim.ir import BOOL, Node, Type, array_type
from gradatim.primitives.base import Linearity
from gradatim.primitives.elementwise import ANY, Elementwise, stop_gradient, variable
from gradatim.primitives.structural import (
    Linear,
    Reduction,
    aligned,
    broadcast,
    full,
    reshape,
    uniform_value,
)

__all__ = [
    "equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "not_equal",
    "signbit",
    "where",
]


class Where(Elementwise):
    """Select. Its rules select too: a product would let NaN in from the branch not taken."""

    linearity = Linearity.LINEAR
    jvp = Linear.jvp

    def result_type(self, condition: Type, a: Type, b: Type) -> Type:
        if condition.dtype != BOOL or condition.shape != a.shape:
            raise TypeError(f"{self.name}: {condition} is no condition for {a}.")
        return super().result_type(a, b)

    def simplify(self, type: Type, condition: Node, a: Node, b: Node) -> Node | None:
        known = uniform_value(condition)
        if known is not None:
            return a if known else b
        return super().simplify(type, condition, a, b)

    def taken(self, node: Node, index: int) -> Node:
        """Return where argument `index` is the one selected."""
        return node.args[0] if index == 1 else logical_not(node.args[0])

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(self.taken(node, index), cotangent, full(cotangent.type, 0))


class Predicate(Elementwise):
    def result_type(self, *types: Type) -> Type:
        return array_type(super().result_type(*types).shape, BOOL)


class Comparison(Predicate):
    """An array that is compared with its own maximum gives the selection mask, exactly."""

    def simplify(self, type: Type, a: Node, b: Node) -> Node | None:
        for side, (bound, x) in enumerate(((a, b), (b, a))):
            if (node := _reduction_of(x, bound)) and isinstance(node.op, Reduction):
                return node.op.compare(node, self, side)
        return super().simplify(type, a, b)


def _reduction_of(x: Node, bound: Node) -> Node | None:
    """Return the reduction of `x` that `bound` repeats along the reduced axes, if it does."""
    node = _unmarked(bound)
    if node.op is not broadcast or x.dtype.kind != "f":
        return None
    kept, node = aligned(node.args[0].shape, x.ndim), _unmarked(node.args[0])
    while node.op is reshape:
        node = _unmarked(node.args[0])
    if not isinstance(node.op, Reduction) or _unmarked(node.args[0]) is not _unmarked(x):
        return None
    lined_up = tuple(1 if axis in node.params["axes"] else n for axis, n in enumerate(x.shape))
    return node if kept == lined_up else None


def _unmarked(node: Node) -> Node:
    while node.op is stop_gradient or node.op is variable:
        node = node.args[0]
    return node


class And(Predicate):
    def simplify(self, type: Type, a: Node, b: Node) -> Node | None:
        for known, other in ((a, b), (b, a)):
            if (value := uniform_value(known)) is not None:
                return other if value else known
        return super().simplify(type, a, b)


def equals(x: Node, value: complex) -> Node:
    """Return `x == value`."""
    return equal(x, full(x.type, value))


where = Where("where", np.where, kinds=ANY)
equal = Comparison("equal", np.equal, kinds=ANY, commutative=True)
not_equal = Comparison("not_equal", np.not_equal, kinds=ANY, commutative=True)
less = Comparison("less", np.less, kinds="biuf")
less_equal = Comparison("less_equal", np.less_equal, kinds="biuf")
isnan = Predicate("isnan", np.isnan)
isinf = Predicate("isinf", np.isinf)
isfinite = Predicate("isfinite", np.isfinite)
signbit = Predicate("signbit", np.signbit, kinds="f")
logical_and = And("logical_and", np.logical_and, kinds="b", commutative=True)
logical_or = Predicate("logical_or", np.logical_or, kinds="b", commutative=True)
logical_not = Predicate("logical_not", np.logical_not, kinds="b")
