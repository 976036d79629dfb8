"""Taylor mode: derivatives of any order, carried forward by the first-order rules alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from fractions import Fraction
from typing import TypeAlias

from gradatim import primitives as p
from gradatim.autodiff.basis import Basis, Component, Direction, Polynomial
from gradatim.ir import Node, array_type

_Key: TypeAlias = tuple[Node, Component | None]
#: A derivation yields each derivative that it needs and is sent it, so that nothing recurses.
_Derivation: TypeAlias = Generator[_Key, Node | None, Node | None]


class Taylor:
    """Builds derivatives of nodes, each once. `variables` gives the node for each tag."""

    def __init__(self, variables: Mapping[int, Node]) -> None:
        self._variables = variables
        self._known: dict[_Key, Node | None] = {}
        self._oldest: dict[Component, int] = {}
        self._single_terms = Basis()

    def apply(self, polynomial: Polynomial, node: Node, basis: Basis) -> Node | None:
        """Return the operator `polynomial` applied to `node`. `None` is a symbolic zero."""
        return _weighted_sum((w, self._solve((node, c))) for w, c in basis.express(polynomial))

    def _solve(self, goal: _Key) -> Node | None:
        stack: list[tuple[_Key, _Derivation]] = []
        key = goal
        while True:
            node, component = key
            answer: Node | None = None
            if component is None:
                answer = node
            elif key in self._known:
                answer = self._known[key]
            elif self._may_depend(node, component):
                stack.append((key, self._derive(node, component)))
            while stack:
                try:
                    key = stack[-1][1].send(answer)
                    break
                except StopIteration as done:
                    answer = self._known[stack.pop()[0]] = done.value
            else:
                return answer

    def _may_depend(self, node: Node, component: Component) -> bool:
        if component not in self._oldest:
            tags = {direction.tag for term in component.terms for direction in term}
            known = [self._variables[tag].serial for tag in tags if tag in self._variables]
            self._oldest[component] = min(known, default=0)
        carries = node.type.inexact and node.op.differentiable and bool(node.args)
        return carries and node.serial >= self._oldest[component]

    def _derive(self, node: Node, component: Component) -> _Derivation:
        op = p.primitive_of(node)
        if op.linearity is p.Linearity.LINEAR:
            return self._linear(node, component)
        if op.linearity is p.Linearity.BILINEAR:
            return self._product(node, component)
        if isinstance(op, p.Elementwise) and op.partials:
            return self._composition(node, op, component)
        return self._repeated(node, component)

    def _linear(self, node: Node, component: Component) -> _Derivation:
        tangents = []
        for arg in node.args:
            tangents.append((yield arg, component))
        result = _linear_tangent(node, tangents) if any(tangents) else None
        if node.op is not p.variable:
            return result
        nudges = [
            _nudge(node, term[0], weight)
            for term, weight in component.terms.items()
            if len(term) == 1 and term[0].tag == node.params["tag"]
        ]
        return p.total([result, *nudges])

    def _product(self, node: Node, component: Component) -> _Derivation:
        terms = []
        for weight, first, second in component.product_rule:
            a = yield node.args[0], first
            b = (yield node.args[1], second) if a else None
            if a and b:
                derived = (first is not None, second is not None)
                terms.append((weight, _sparse_product(node, a, b, derived)))
        return _weighted_sum(terms)

    def _composition(self, node: Node, op: p.Elementwise, component: Component) -> _Derivation:
        terms = []
        for index, arg in enumerate(node.args):
            partial = None
            for weight, first, second in component.chain_rule:
                tangent = yield arg, second
                if tangent:
                    partial = partial or op.partial(node, index)
                    slope = yield partial, first
                    if slope:
                        terms.append((weight, _sparse_mul(slope, tangent, (bool(first), True))))
        return _weighted_sum(terms)

    def _repeated(self, node: Node, component: Component) -> _Derivation:
        """Apply the first-order rule along one direction, and differentiate that for the rest."""
        terms = []
        for term, weight in component.terms.items():
            tangents = []
            for arg in node.args:
                tangents.append((yield arg, self._single_terms.owner(term[:1])))
            result = p.primitive_of(node).jvp(node, tangents) if any(tangents) else None
            if result and len(term) > 1:
                result = yield result, self._single_terms.owner(term[1:])
            terms.append((weight, result))
        return _weighted_sum(terms)


def _weighted_sum(terms: Iterable[tuple[Fraction, Node | None]]) -> Node | None:
    weights: dict[Node, Fraction] = defaultdict(Fraction)
    for weight, term in terms:
        if term:
            weights[term] += weight
    by_weight: dict[Fraction, list[Node]] = defaultdict(list)
    for term, weight in weights.items():
        by_weight[weight].append(term)
    sums = [(weight, p.total(group)) for weight, group in by_weight.items()]
    return p.total(term and p.scale(term, float(weight)) for weight, term in sums)


def _nudge(variable: Node, direction: Direction, weight: Fraction) -> Node:
    spans = zip(direction.position, variable.shape, strict=True)
    window = tuple((0, size, 1) if index < 0 else (index, 1, 1) for index, size in spans)
    entries = p.full(array_type(p.counts(window), variable.dtype), float(weight))
    return p.pad(entries, window=window, shape=variable.shape)


# The padding of a derivative is a symbolic zero. The functions below keep it one, which saves
# the work, and keeps an infinite slope in one column out of the derivative along another.


def _linear_tangent(node: Node, tangents: list[Node | None]) -> Node | None:
    result = p.primitive_of(node).jvp(node, tangents)
    source = tangents[0]
    if node.op is p.slice_ and source and source.op is p.pad:
        misses = p.uniform_value(source.args[0]) != 0 and result and p.uniform_value(result) == 0
        return None if misses else result
    present = [tangent for tangent in tangents if tangent]
    padded_alike = all(t.op is p.pad and t.params == present[0].params for t in present)
    if padded_alike and isinstance(node.op, p.Elementwise) and node.op is not p.where:
        inner = node.op.jvp(node, [t and t.args[0] for t in tangents])
        return inner and p.pad(inner, **present[0].params)
    return result


def _sparse_mul(a: Node, b: Node, derived: tuple[bool, bool]) -> Node:
    for sparse, other, is_derivative in ((a, b, derived[0]), (b, a, derived[1])):
        if is_derivative and sparse.op is p.pad:
            part = p.slice_(other, window=sparse.params["window"])
            return p.pad(p.mul(sparse.args[0], part), **sparse.params)
    return p.mul(a, b)


def _sparse_product(node: Node, a: Node, b: Node, derived: tuple[bool, bool]) -> Node:
    if node.op is p.mul:
        return _sparse_mul(a, b, derived)
    args = [a, b]
    if node.op is p.contract:
        labels = p.contract.labels(node)
        for side, sparse in enumerate(args):
            if derived[side] and sparse.op is p.pad:
                spans = dict(zip(labels[side], sparse.params["window"], strict=True))
                other = zip(labels[1 - side], args[1 - side].shape, strict=True)
                part = tuple(spans.get(label, (0, size, 1)) for label, size in other)
                args[side], args[1 - side] = sparse.args[0], p.slice_(args[1 - side], window=part)
                window = tuple(spans.get(axis, (0, n, 1)) for axis, n in enumerate(node.shape))
                return p.pad(p.contract(*args, **node.params), window=window, shape=node.shape)
    return node.op.with_args(node, args)
