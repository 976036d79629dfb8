"""Taylor mode: derivatives of any order, carried forward by the first-order rules alone."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, TypeAlias

from gradatim import primitives as p
from gradatim.autodiff.activations import Activations
from gradatim.autodiff.basis import Basis, Component, Direction, Polynomial
from gradatim.autodiff.custom import without_markers
from gradatim.autodiff.linearize import Shortcut
from gradatim.autodiff.padding import linear_tangent, sparse_mul, sparse_product
from gradatim.autodiff.support import Derivatives, Supports
from gradatim.ir import INPUT, Graph, Node, array_type, rebuild
from gradatim.ir.graph import PICK
from gradatim.ir.origins import on_behalf_of

_Key: TypeAlias = tuple[Node, Component | None]
#: A derivation yields each derivative that it needs and is sent it, so that nothing recurses.
_Derivation: TypeAlias = Generator[_Key, Node | None, Node | None]
#: Gives each component of the slope for one argument. `None` asks for the slope itself.
_Slope: TypeAlias = Callable[[Component | None], Node | None]

# Faà di Bruno's formula grows as the cube of the order, and the recurrences as its square.
_HIGHEST_BY_FORMULA = 6


class Taylor:
    """Builds derivatives of nodes, each once. `variables` gives the node for each tag."""

    def __init__(self, variables: Mapping[int, Node], supports: Supports | None = None) -> None:
        self._variables = variables
        self._known: dict[_Key, Node | None] = {}
        self._oldest: dict[Component, int] = {}
        self._single_terms = Basis()
        #: For a reverse pass over the results, which needn't go back through each formula.
        self.shortcuts: dict[Node, Shortcut] = {}
        self.supports = supports or Supports()
        self.activations = Activations()
        self._towers: dict[Node, _Tower] = {}
        self._bell: dict[tuple[Node, int, Component], Node | None] = {}

    def apply(self, polynomial: Polynomial, node: Node, basis: Basis) -> Node | None:
        """Return the operator `polynomial` applied to `node`. `None` is a symbolic zero."""
        return weighted_sum((w, self._solve((node, c))) for w, c in basis.express(polynomial))

    def slope(self, node: Node, root: Node, order: int) -> Node | None:
        """Return a derivative of f at `root`, where `node` is the activation f(root)."""
        if root not in self._towers:
            self._towers[root] = _Tower(root, self.supports)
        return self._towers[root].derivative(node, order)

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
                    (derived, _), derivation = stack[-1]
                    key = on_behalf_of(derived, derivation.send, answer)
                    break
                except StopIteration as done:
                    answer = self._known[stack.pop()[0]] = done.value
            else:
                return answer

    def _may_depend(self, node: Node, component: Component) -> bool:
        carries = node.type.inexact and node.op.differentiable and bool(node.args)
        return carries and node.serial >= self._oldest_variable(component)

    def _oldest_variable(self, component: Component) -> int:
        if component in self._oldest:
            return self._oldest[component]
        tags = {direction.tag for term in component.terms for direction in term}
        known = [self._variables[tag].serial for tag in tags if tag in self._variables]
        # A variable that hasn't been met yet may turn out to be older than these.
        if len(known) == len(tags):
            self._oldest[component] = min(known)
        return min(known, default=0)

    def _derive(self, node: Node, component: Component) -> _Derivation:
        root = self.activations.argument(node) if component.order <= _HIGHEST_BY_FORMULA else None
        return self._activation(node, root, component) if root else self._by_rule(node, component)

    def _by_rule(self, node: Node, component: Component) -> _Derivation:
        op = p.primitive_of(node)
        if op.linearity is p.Linearity.LINEAR or isinstance(op, p.Extremum):
            return self._linear(node, component)
        if op.linearity is p.Linearity.BILINEAR:
            return self._product(node, component)
        if isinstance(op, p.Elementwise) and op.partials:
            return self._composition(node, op, component)
        if node.op is PICK and isinstance(node.args[0].op, p.ControlFlow):
            return self._through_bodies(node, component)
        return self._repeated(node, component)

    def _through_bodies(self, node: Node, component: Component) -> _Derivation:
        """Push a component through a loop or a branch, together with all those that it needs."""
        (call,) = node.args
        components, carried = [component], 0

        def rule(supports: Supports, body: Graph, seeds: Derivatives) -> Derivatives:
            known: dict[Any, Node] = {(body.inputs[i], c): seed for (i, c), seed in seeds.items()}
            inner = _InBody(known, self._single_terms, supports, components)
            found = {
                (index, c): derivative
                for c in components[:carried]
                for index, output in enumerate(body.outputs)
                if (derivative := inner._solve((output, c)))
            }
            plain = without_markers(list(found.values()), (p.variable,))
            return dict(zip(found, plain, strict=True))

        given: dict[tuple[int, Hashable], Node] = {}
        while carried < len(components):
            for part in itertools.islice(components, carried, None):
                lower = dict.fromkeys(c for _, c, _ in part.product_rule if c)
                components += [c for c in lower if c not in components]
                for index, arg in enumerate(call.args):
                    if derivative := (yield arg, part):
                        given[index, part] = derivative
            carried = len(components)
            results = self.supports.through(call, given, rule) if given else {}
        for index, result in enumerate(p.results(call)):
            for part in components:
                self._known.setdefault((result, part), results.get((index, part)))
        return results.get((node.params["index"], component))

    def _linear(self, node: Node, component: Component) -> _Derivation:
        tangents = []
        for arg in node.args:
            tangents.append((yield arg, component))
        result = linear_tangent(node, tangents) if any(tangents) else None
        if node.op is not p.variable:
            return result
        return p.total([result, *nudges(node, component)])

    def _product(self, node: Node, component: Component) -> _Derivation:
        terms = []
        for weight, first, second in component.product_rule:
            a = yield node.args[0], first
            b = (yield node.args[1], second) if a else None
            if a and b:
                derived = (first is not None, second is not None)
                terms.append((weight, sparse_product(node, a, b, derived, self.supports)))
        return weighted_sum(terms)

    def _composition(self, node: Node, op: p.Elementwise, component: Component) -> _Derivation:
        terms = []
        for index, arg in enumerate(node.args):
            first_order = None
            for weight, first, second in component.chain_rule:
                tangent = yield arg, second
                if tangent:
                    first_order = first_order or op.partial(node, index)
                    slope = yield first_order, first
                    if slope:
                        term = sparse_mul(slope, tangent, (bool(first), True), self.supports)
                        terms.append((weight, term))
        result = weighted_sum(terms)

        def slope_for(index: int, part: Component | None) -> Node | None:
            return self._solve((op.partial(node, index), part))

        slopes = [(arg, partial(slope_for, index)) for index, arg in enumerate(node.args)]
        self._add_shortcut(result, component, slopes)
        return result

    def _activation(self, node: Node, root: Node, component: Component) -> _Derivation:
        """Differentiate f(root) by Faà di Bruno's formula, which costs the same for any f."""
        inner = []
        for _, _, part in component.chain_rule:
            inner.append((yield root, part))
        if not any(inner):
            return None
        if any(tangent and tangent.op is p.pad for tangent in inner):
            return (yield from self._by_rule(node, component))
        result = self._formula(node, root, 0, component)
        slopes = [(root, partial(self._slope, node, root))]
        self._add_shortcut(node, None, slopes)
        self._add_shortcut(result, component, slopes)
        return result

    def _formula(self, node: Node, root: Node, skip: int, part: Component | None) -> Node | None:
        """Return a component of f's derivative number `skip` at `root`, where `node` is f(root)."""
        if part is None:
            return self.slope(node, root, skip)
        terms = []
        for k in range(1, part.order + 1):
            bell = self._bell_polynomial(root, k, part)
            slope = bell and self.slope(node, root, skip + k)
            terms.append(bell and slope and self.supports.times(slope, bell))
        return p.total(terms)

    def _slope(self, node: Node, root: Node, part: Component | None) -> Node | None:
        """Return a component of f′(root), from those of f(root) if they are at hand.

        The next layer's gradient needs those anyway, so the components of `root` needn't be kept.
        """
        pairs = [(w, a, b) for w, a, b in part.product_rule if a and b] if part else []
        at_hand = part and all((node, c) in self._known for c in (part, *[a for _, a, _ in pairs]))
        if not at_hand or not (equation := self.activations.riccati(node, root)):
            return self._formula(node, root, 1, part)
        own = self._known[node, part]
        terms = [(Fraction(1), own and self.supports.times(equation.linear, own))]
        for weight, first, second in pairs:
            a, b = self._known[node, first], self._known[node, second]
            terms.append((weight * equation.quadratic, a and b and p.mul(a, b)))
        return weighted_sum(terms)

    def _bell_polynomial(self, root: Node, k: int, component: Component) -> Node | None:
        """Return a component of (z - z₀)ᵏ / k!, where z₀ is the value of `root`."""
        if k == 1:
            return self._solve((root, component))
        if (root, k, component) not in self._bell:
            terms = []
            for weight, first, second in component.chain_rule:
                if first and first.order >= k - 1 and (tangent := self._solve((root, second))):
                    lower = self._bell_polynomial(root, k - 1, first)
                    terms.append((weight, lower and p.mul(lower, tangent)))
            self._bell[root, k, component] = weighted_sum(terms)
        return self._bell[root, k, component]

    def _add_shortcut(
        self,
        result: Node | None,
        component: Component | None,
        slopes: Sequence[tuple[Node, _Slope]],
    ) -> None:
        """Record that a change δy = slope · δz has its derivatives by Leibniz's rule."""
        rule = component.product_rule if component else [(Fraction(1), None, None)]
        terms = [
            (weight, partial(slope, first), source)
            for arg, slope in slopes
            for weight, first, second in rule
            if (source := self._solve((arg, second)))
        ]
        sources = [source for _, _, source in terms]
        # Padding is a symbolic zero, which only the rules that made `result` know to skip.
        if not result or any(s.serial >= result.serial or s.op is p.pad for s in sources):
            return

        def tangent(changes: p.Tangents) -> Node | None:
            return weighted_sum(
                (weight, p.mul(factor, change))
                for (weight, slope, _), change in zip(terms, changes, strict=True)
                if change and (factor := slope())
            )

        self.shortcuts.setdefault(result, Shortcut(sources, tangent))

    def _repeated(self, node: Node, component: Component) -> _Derivation:
        """Apply the first-order rule along one direction, and differentiate that for the rest."""
        terms = []
        call = node.args[0] if node.op is PICK else node
        for term, weight in component.terms.items():
            tangents = []
            for arg in call.args:
                tangents.append((yield arg, self._single_terms.owner(term[:1])))
            result = self.supports.jvp(call, tangents) if any(tangents) else None
            if call is not node:
                result = p.primitive_of(node).jvp(node, [result])
            if result and len(term) > 1:
                result = yield result, self._single_terms.owner(term[1:])
            terms.append((weight, result))
        return weighted_sum(terms)


class _InBody(Taylor):
    """Derivatives inside a body, from the `seeds` of its inputs.

    If it needs a component of an input that isn't among `components`, it adds it there.
    """

    def __init__(
        self,
        seeds: Mapping[tuple[Node, Component], Node],
        single_terms: Basis,
        supports: Supports,
        components: list[Component],
    ) -> None:
        super().__init__({}, supports)
        self._known.update(seeds.items())
        self._meanings = {seed: key for key, seed in seeds.items()}
        self._single_terms, self._components = single_terms, components

    def _may_depend(self, node: Node, component: Component) -> bool:
        if node in self._meanings:
            return True
        if node.op is INPUT and component not in self._components:
            self._components.append(component)
        return super()._may_depend(node, component)

    def _derive(self, node: Node, component: Component) -> _Derivation:
        if node not in self._meanings:
            return (yield from super()._derive(node, component))
        # The derivative of a seed is a higher one of its input.
        (x, own), terms = self._meanings[node], []
        for (a, v), (b, w) in itertools.product(own.terms.items(), component.terms.items()):
            terms.append((v * w, (yield x, self._single_terms.owner(tuple(sorted(a + b))))))
        return weighted_sum(terms)


class _Tower(Taylor):
    """The derivatives of elementwise functions of `root`, for `root` itself."""

    def __init__(self, root: Node, supports: Supports) -> None:
        self._direction = Direction(-1 - root.serial, (-1,) * root.ndim)
        self._copies = {root: p.variable(root, tag=self._direction.tag)}
        super().__init__({self._direction.tag: self._copies[root]}, supports)

    _derive = Taylor._by_rule

    def derivative(self, node: Node, order: int) -> Node | None:
        (copy,) = rebuild([node], known=self._copies)
        return self._solve((copy, self._single_terms.owner((self._direction,) * order)))


def weighted_sum(terms: Iterable[tuple[Fraction, Node | None]]) -> Node | None:
    weights: dict[Node, Fraction] = defaultdict(Fraction)
    for weight, term in terms:
        if term:
            weights[term] += weight
    by_weight: dict[Fraction, list[Node]] = defaultdict(list)
    for term, weight in weights.items():
        by_weight[weight].append(term)
    sums = [(weight, p.total(group)) for weight, group in by_weight.items()]
    return p.total(term and p.scale(term, float(weight)) for weight, term in sums)


def nudges(variable: Node, component: Component) -> list[Node]:
    """Return the terms of a component of `variable` that come from its own directions."""
    return [
        _nudge(variable, term[0], weight)
        for term, weight in component.terms.items()
        if len(term) == 1 and term[0].tag == variable.params["tag"]
    ]


def _nudge(variable: Node, direction: Direction, weight: Fraction) -> Node:
    spans = zip(direction.position, variable.shape, strict=True)
    window = tuple((0, size, 1) if index < 0 else (index, 1, 1) for index, size in spans)
    entries = p.full(array_type(p.counts(window), variable.dtype), float(weight))
    return p.pad(entries, window=window, shape=variable.shape)
