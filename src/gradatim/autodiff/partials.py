"""Partial derivatives as symbols, so that sums and repeats of them merge before any is computed."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.activations import has_no_pole
from gradatim.autodiff.basis import Direction, Polynomial
from gradatim.autodiff.size_constants import uniform_example
from gradatim.ir import Node, Op, Shape, Type, rebuild
from gradatim.ir.graph import reapply
from gradatim.ir.origins import attributed

# Products of constants stay inside float32's range, where the user's own arithmetic might have.
_WEIGHT_RANGE = 10**15
_MOST_OPERANDS = 64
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


class Slope(p.Elementwise):
    """The same value, as a factor that may be infinite where the other factor, a tangent, is zero.

    Which zeros of that tangent are symbolic shows only once its partial derivatives are expanded.
    """

    linearity = p.Linearity.LINEAR

    def jvp(self, node: Node, tangents: p.Tangents) -> Node | None:
        return tangents[0] and self(tangents[0])

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return cotangent


PARTIAL = Partial("partial")
SLOPE = Slope("slope", lambda x: x)


def partial(base: Node, polynomial: Polynomial) -> Node:
    return PARTIAL(base, terms=tuple(sorted(polynomial.items())))


def polynomial_of(node: Node) -> Polynomial:
    return dict(node.params["terms"])


class _Operand(NamedTuple):
    """What an operator is applied to, and what the result is then multiplied by, if anything."""

    base: Node
    factor: Node | None = None
    #: If the result is then summed to one entry, the shape that this has.
    total: Shape | None = None

    def apply(self, polynomial: Polynomial) -> Node:
        derivative = partial(self.base, polynomial)
        result = p.mul(self.factor, derivative) if self.factor else derivative
        if self.total is None:
            return result
        return p.reshape(p.reduce_sum(result, axes=tuple(range(result.ndim))), shape=self.total)

    def like(self, node: Node) -> _Operand:
        """Return the operand for the reshape `node`, or for its sum to one entry."""
        if self.total is not None or node.op is p.reduce_sum:
            return self._replace(total=node.shape)
        factor = self.factor and p.reshape(self.factor, shape=node.shape)
        return _Operand(p.reshape(self.base, shape=node.shape), factor)


class _Sum(NamedTuple):
    """A node written as operators applied to some operands, plus a rest."""

    operators: Mapping[_Operand, Polynomial]
    rest: Node | None
    #: The scalars made of symbolic sizes whose examples are among the weights.
    examples: tuple[Node, ...] = ()

    def scaled(self, factor: Fraction) -> _Sum:
        if factor == 1:
            return self
        operators = {
            operand: {term: c * factor for term, c in polynomial.items()}
            for operand, polynomial in self.operators.items()
        }
        return _Sum(operators, self.rest and p.scale(self.rest, float(factor)), self.examples)

    def manageable(self) -> bool:
        # Each term of a long sum asks, and comparing fractions is slow.
        ratios = {c.as_integer_ratio() for terms in self.operators.values() for c in terms.values()}
        in_range = all(
            d <= _WEIGHT_RANGE * abs(n) and abs(n) <= _WEIGHT_RANGE * d for n, d in ratios
        )
        return in_range and 0 < len(self.operators) <= _MOST_OPERANDS


class Partials:
    """Builds graphs in which slices, multiples and sums of `PARTIAL` nodes are merged."""

    def __init__(self) -> None:
        self._sums: dict[Node, _Sum] = {}
        self._tidy: dict[Node, Node] = {}
        #: The scalars made of symbolic sizes whose examples it has taken for their values.
        self.examples: dict[Node, None] = {}
        #: Derivatives side by side, as in a gradient, and what is made of those entry by entry.
        self._joined: set[Node] = set()
        self._slices: dict[p.Window, dict[Node, Node]] = defaultdict(dict)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block raises, forget the examples that it took, and all that was made of them."""
        tables: Any = self.examples, self._tidy, self._sums
        lengths = list(map(len, tables))
        try:
            yield
        except Exception:
            if len(self.examples) > lengths[0]:
                self._slices.clear()
                for table, length in zip(tables, lengths, strict=True):
                    while len(table) > length:
                        table.popitem()
            raise

    def tidy(self, nodes: Sequence[Node]) -> list[Node]:
        return rebuild(nodes, lambda node, args: self.merge(reapply(node, args)), self._tidy)

    def merge(self, node: Node) -> Node:
        """Return `node`, whose arguments are tidy, with its partial derivatives merged."""
        merged = self._merge(node) if any(map(self._is_derived, node.args)) else node
        self._tidy[merged] = merged
        return merged

    def _like(self, node: Node, *args: Node) -> Node:
        return self.merge(node.op.with_args(node, args))

    def _is_derived(self, node: Node) -> bool:
        node = _uncut(node)
        return node.op is PARTIAL or node in self._sums or node in self._joined

    def _merge(self, node: Node) -> Node:
        first, terms = node.args[0], _linear_terms(node)
        # A sum to a scalar stays outside, where the next request looks for it.
        sums = node.op is p.reduce_sum
        totals = sums and node.type.size == 1
        moves = node.op in (p.reshape, p.slice_, p.permute)
        varying = [arg for _, arg in terms] or ([first] if moves or sums else [])
        varying = [arg for arg in varying if uniform_example(arg) is None]
        if varying and all(arg.op is p.stop_gradient for arg in varying):
            return p.stop_gradient(self._like(node, *map(_uncut, node.args)))
        if first.op is PARTIAL and (moves or sums) and not totals:
            return partial(node.op.with_args(node, first.args), polynomial_of(first))
        if first in self._joined and (moves or sums):
            return self._of_joined(node)
        if (first in self._sums or first.op is PARTIAL) and (node.op is p.reshape or totals):
            self._note_like(node, self._as_sum(first))
        entrywise = isinstance(node.op, p.Elementwise) and node.op is not p.variable
        if node.op is p.concat or (entrywise and not self._joined.isdisjoint(node.args)):
            self._joined.add(node)
        elif terms:
            return self._regrouped(node, [self._as_sum(arg).scaled(w) for w, arg in terms])
        elif node.op is p.mul and any(arg.op is PARTIAL for arg in node.args):
            # In div(k ∇u), each second derivative comes with the same factor.
            factor, derivative = sorted(node.args, key=_order)
            operand = _Operand(derivative.args[0], factor)
            self._sums[node] = _Sum({operand: polynomial_of(derivative)}, None)
        return node

    def _note_like(self, node: Node, whole: _Sum) -> None:
        operators = {operand.like(node): terms for operand, terms in whole.operators.items()}
        if len(operators) == len(whole.operators):
            rest = whole.rest and node.op.with_args(node, [whole.rest])
            self._sums[node] = _Sum(operators, rest, whole.examples)

    def _of_joined(self, node: Node) -> Node:
        """Take a slice, move or sum down to the columns, so that unread ones are never computed."""
        joined = node.args[0]
        if node.op is p.slice_ and joined.op is not p.concat:
            return self._sliced(joined, node.params["window"])
        if joined.op is not p.concat or node.op is p.slice_:
            return node
        axis = p.primitive_of(node).labels(node)[0][joined.params["axis"]]
        if axis is None:
            return node
        if axis < 0:
            summed = [self._like(node, piece) for piece in joined.args]
            if not all(term.op is PARTIAL or term in self._sums for term in map(_uncut, summed)):
                return node
            return functools.reduce(lambda a, b: self.merge(p.add(a, b)), summed)
        pieces = []
        for piece in joined.args:
            if node.op is p.reshape:
                size = piece.shape[joined.params["axis"]]
                shape = (*node.shape[:axis], size, *node.shape[axis + 1 :])
                pieces.append(self.merge(p.reshape(piece, shape=shape)))
            else:
                pieces.append(self._like(node, piece))
        return self.merge(p.concat(*pieces, axis=axis))

    def _sliced(self, top: Node, window: p.Window) -> Node:
        known = self._slices[window]
        pending = [top]
        while pending:
            node = pending[-1]
            if node not in self._joined or node.op is p.concat:
                known[node] = self.merge(p.slice_(node, window=window))
            elif missing := [arg for arg in node.args if arg not in known]:
                pending += missing
                continue
            else:
                known[node] = self._like(node, *[known[arg] for arg in node.args])
            pending.pop()
        return known[top]

    def _regrouped(self, node: Node, parts: Sequence[_Sum]) -> Node:
        operators: dict[_Operand, Polynomial] = {}
        for part in parts:
            for operand, polynomial in part.operators.items():
                known = operators.get(operand, {})
                added = {term: known.get(term, 0) + c for term, c in polynomial.items()}
                operators[operand] = {**known, **added}
        examples = [x for x in node.args if p.uniform_value(x) is None and uniform_example(x)]
        examples += [x for part in parts for x in part.examples]
        whole = _Sum(operators, p.total(part.rest for part in parts), (*dict.fromkeys(examples),))
        # A term that cancels must still pass on a NaN, so it is left as written too.
        if not whole.manageable():
            return node
        shares_a_base = len(operators) < sum(len(part.operators) for part in parts)
        # The divisor of a mean stays outside its sum, so that the number of rows may vary.
        is_one = whole.rest is None and [operand.total for operand in operators] == [None]
        if shares_a_base or is_one:
            self.examples.update(dict.fromkeys(examples))
            node = (
                p.total([whole.rest, *[o.apply(terms) for o, terms in operators.items()]]) or node
            )
        self._sums[node] = whole
        return node

    def _as_sum(self, node: Node) -> _Sum:
        if node.op is PARTIAL:
            return _Sum({_Operand(node.args[0]): polynomial_of(node)}, None)
        return self._sums.get(node) or _Sum({}, node)


def _uncut(node: Node) -> Node:
    return node.args[0] if node.op is p.stop_gradient else node


def _order(node: Node) -> int:
    return max(map(len, polynomial_of(node))) if node.op is PARTIAL else 0


def _linear_terms(node: Node) -> list[tuple[Fraction, Node]]:
    """Write `node` as a sum of constant multiples of its arguments, if it is one."""
    signs = _SIGNS.get(node.op)
    if signs:
        return [(Fraction(sign), arg) for sign, arg in zip(signs, node.args, strict=True)]
    if node.op in (p.mul, p.div):
        for index in (0, 1) if node.op is p.mul else (1,):
            value = uniform_example(node.args[index])
            if isinstance(value, float) and value and math.isfinite(value):
                factor = Fraction(value) if node.op is p.mul else 1 / Fraction(value)
                return [(factor, node.args[1 - index])]
    return []


def _tangent(node: Node, tangents: p.Tangents) -> Node | None:
    op = p.primitive_of(node)
    if not isinstance(op, p.Elementwise) or not op.partials or has_no_pole(node):
        return op.jvp(node, tangents)
    return p.total(t and p.mul(SLOPE(op.partial(node, i)), t) for i, t in enumerate(tangents))


class Path:
    """The nodes between a variable and some ends, split at the `PARTIAL` nodes among them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.members = set(nodes)
        self.partials = [node for node in nodes if node.op is PARTIAL]

    def order(self) -> int:
        """Return the highest order of derivative on the path."""
        return max(map(_order, self.partials), default=0)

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

        for node in attributed(self.nodes):
            if node in plain:
                continue
            if node.op is PARTIAL:
                terms = polynomial_of(node).items()
                raised = {tuple(sorted((*term, direction))): c for term, c in terms}
                tangents[node] = partial(node.args[0], raised)
            else:
                incoming = [tangent(arg) for arg in node.args]
                tangents[node] = _tangent(node, incoming) if any(incoming) else None
        return [tangent(end) for end in ends]
