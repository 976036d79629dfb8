"""Partial derivatives as symbols, so that sums and repeats of them merge before any is computed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.basis import Direction, Polynomial
from gradatim.ir import Node, Op, Type, rebuild
from gradatim.ir.graph import reapply

# Products of constants stay inside float32's range, where the user's own arithmetic might have.
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 1e-15, 1e15
_SIGNS: dict[Op, tuple[int, ...]] = {p.add: (1, 1), p.sub: (1, -1), p.neg: (-1,)}


class Partial(p.Primitive):
    """A differential operator with constant coefficients, applied to a node that holds none.

    A direction nudges all rows at once, so this commutes with every linear primitive.
    """

    def result_type(self, x: Type, *, terms: object) -> Type:
        return x

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def labels(self, node: Node) -> list[p.Labels]:
        return [tuple(range(node.ndim))]


PARTIAL = Partial("partial")


def partial(base: Node, polynomial: Polynomial) -> Node:
    return PARTIAL(base, terms=tuple(sorted(polynomial.items())))


def polynomial_of(node: Node) -> Polynomial:
    return dict(node.params["terms"])


class _Sum(NamedTuple):
    """A node written as operators applied to some bases, plus a rest."""

    operators: Mapping[Node, Polynomial]
    rest: Node | None

    def scaled(self, factor: Fraction) -> _Sum:
        operators = {
            base: {term: c * factor for term, c in polynomial.items()}
            for base, polynomial in self.operators.items()
        }
        return _Sum(operators, self.rest and p.scale(self.rest, float(factor)))

    def in_range(self) -> bool:
        weights = [abs(c) for polynomial in self.operators.values() for c in polynomial.values()]
        return all(_SMALLEST_WEIGHT <= weight <= _LARGEST_WEIGHT for weight in weights)


class Partials:
    """Builds graphs in which slices, multiples and sums of `PARTIAL` nodes are merged."""

    def __init__(self) -> None:
        self._sums: dict[Node, _Sum] = {}
        self._tidy: dict[Node, Node] = {}

    def tidy(self, nodes: Sequence[Node]) -> list[Node]:
        return rebuild(nodes, lambda node, args: self.merge(reapply(node, args)), self._tidy)

    def merge(self, node: Node) -> Node:
        """Return `node`, whose arguments are tidy, with its partial derivatives merged."""
        merged = self._merge(node)
        self._tidy[merged] = merged
        return merged

    def _merge(self, node: Node) -> Node:
        if not any(arg.op is PARTIAL or arg in self._sums for arg in node.args):
            return node
        first = node.args[0]
        moves = node.op in (p.reshape, p.slice_, p.permute)
        # A sum to a scalar stays outside, where the next request looks for it.
        if first.op is PARTIAL and (moves or (node.op is p.reduce_sum and node.type.size != 1)):
            return partial(node.op.with_args(node, first.args), polynomial_of(first))
        parts = [self._as_sum(arg).scaled(weight) for weight, arg in _linear_terms(node)]
        if not parts:
            return node
        operators: dict[Node, Polynomial] = {}
        for part in parts:
            for base, polynomial in part.operators.items():
                known = operators.get(base, {})
                operators[base] = {
                    **known,
                    **{t: known.get(t, 0) + c for t, c in polynomial.items()},
                }
        whole = _Sum(operators, p.total(part.rest for part in parts))
        # A term that cancels must still pass on a NaN, so it is left as written too.
        if not operators or not whole.in_range():
            return node
        shares_a_base = len(operators) < sum(len(part.operators) for part in parts)
        if shares_a_base or (whole.rest is None and len(operators) == 1):
            node = p.total([whole.rest, *map(partial, operators, operators.values())]) or node
        self._sums[node] = whole
        return node

    def _as_sum(self, node: Node) -> _Sum:
        if node.op is PARTIAL:
            return _Sum({node.args[0]: polynomial_of(node)}, None)
        return self._sums.get(node) or _Sum({}, node)


def _linear_terms(node: Node) -> list[tuple[Fraction, Node]]:
    """Write `node` as a sum of constant multiples of its arguments, if it is one."""
    signs = _SIGNS.get(node.op)
    if signs:
        return [(Fraction(sign), arg) for sign, arg in zip(signs, node.args, strict=True)]
    if node.op in (p.mul, p.div):
        for index in (0, 1) if node.op is p.mul else (1,):
            value = p.uniform_value(node.args[index])
            if isinstance(value, float) and value and math.isfinite(value):
                factor = Fraction(value) if node.op is p.mul else 1 / Fraction(value)
                return [(factor, node.args[1 - index])]
    return []


class Path:
    """The nodes between a variable and some ends, split at the `PARTIAL` nodes among them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.members = set(nodes)
        self.partials = [node for node in nodes if node.op is PARTIAL]

    def order(self) -> int:
        """Return the highest order of derivative on the path."""
        return max((len(t) for node in self.partials for t in polynomial_of(node)), default=0)

    def terms(self) -> int:
        """Return how many partial derivatives are written on the path."""
        return sum(len(node.params["terms"]) for node in self.partials)

    def tags(self) -> set[int]:
        """Return the variables that those derivatives are taken for."""
        return {d.tag for node in self.partials for term in polynomial_of(node) for d in term}

    def along(
        self, direction: Direction, ends: Sequence[Node], plain: set[Node]
    ) -> list[Node | None]:
        """Return the derivatives of `ends`. Nodes in `plain` hold no `PARTIAL` node."""
        tangents: dict[Node, Node | None] = {}

        def tangent(node: Node) -> Node | None:
            if node not in self.members:
                return None
            return partial(node, {(direction,): Fraction(1)}) if node in plain else tangents[node]

        for node in self.nodes:
            if node in plain:
                continue
            if node.op is PARTIAL:
                terms = polynomial_of(node).items()
                raised = {tuple(sorted((*term, direction))): c for term, c in terms}
                tangents[node] = partial(node.args[0], raised)
            else:
                incoming = [tangent(arg) for arg in node.args]
                tangents[node] = p.primitive_of(node).jvp(node, incoming) if any(incoming) else None
        return [tangent(end) for end in ends]
