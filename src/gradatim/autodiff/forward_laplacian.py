"""Second-order Taylor mode along many directions, with the directions as an axis.

Each value carries a sparse stack J of its first derivatives, and one array L for each sum of second
derivatives. It is the forward Laplacian of Li et al. (arXiv 2307.08214):

    y = tanh(z)   →   J(y) = tanh′(z) · J(z);   L(y) = tanh′(z) · L(z) + tanh″(z) · Σₖ J(z)ₖ²
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff import patterns, stacks
from gradatim.autodiff.basis import Basis, Component, Direction, Polynomial
from gradatim.autodiff.bottlenecks import own_origin
from gradatim.autodiff.custom import without_markers
from gradatim.autodiff.stacked_mode import StackedMode, call_of, is_constant, is_log_determinant
from gradatim.autodiff.stacks import Stack
from gradatim.autodiff.support import Derivatives, Supports
from gradatim.autodiff.taylor import Taylor, nudges, weighted_sum
from gradatim.ir import Array, Graph, Node
from gradatim.ir.bodies import bodies_in
from gradatim.ir.graph import PICK
from gradatim.ir.origins import attributed

#: Among the derivatives that cross into a body, the key of the stack. The others are components.
_STACK = "stack"


def directions_of(basis: Basis) -> list[Direction]:
    """Return the directions to stack. There are none if a mixed or a third derivative is needed."""
    terms = [term for component in basis.components() for term in component.terms]
    if any(term[1:] not in ((), term[:1]) for term in terms):
        return []
    return sorted({term[0] for term in terms if len(term) == 2})


class ForwardLaplacian(StackedMode):
    """Builds the derivatives in one `basis`, each once."""

    def __init__(self, basis: Basis, variables: Mapping[int, Node], taylor: Taylor) -> None:
        super().__init__(directions_of(basis), variables, taylor)
        self._basis = basis
        #: The components that aren't in the stack, each with its value for each node.
        self._sums: dict[Component, dict[Node, Node | None]] = {
            c: {} for c in basis.components() if c.order > 1 or c.leader[0] not in self._numbers
        }
        self._tags |= {d.tag for component in self._sums for term in component.terms for d in term}

    def apply(self, polynomial: Polynomial, node: Node) -> Node | None:
        """Return the operator `polynomial` applied to `node`. `None` is a symbolic zero."""
        return weighted_sum(
            (weight, self._sum(c, node) if c in self._sums else self._along(c.leader[0], node))
            for weight, c in self._basis.express(polynomial)
        )

    def _along(self, direction: Direction, node: Node) -> Node | None:
        x, pattern = self._stack(node), np.full((1,) * (node.ndim + 1), self._numbers[direction])
        if x is None or not (x.pattern == pattern).any():
            return None
        return p.reshape(x.on(pattern).values, shape=node.shape)

    def _sum(self, component: Component, node: Node) -> Node | None:
        known, weights = self._sums[component], np.zeros(len(self._numbers))
        for term, weight in component.terms.items():
            if len(term) == 2:
                weights[self._numbers[term[0]]] = weight
        for step in attributed(self._pending(node, known)):
            if is_constant(step):
                known[step] = None
            elif _has_plain_bodies(call_of(step)) and self._moves(call_of(step), known):
                self._through_bodies(call_of(step))
            else:
                curvature = self._curvature(step, weights) if component.order > 1 else None
                known[step] = p.total([self._linear_part(step, component), curvature])
        return known[node]

    def _linear_part(self, node: Node, component: Component) -> Node | None:
        """Return the terms of a sum of derivatives that hold the same sum for the arguments."""
        given = [self._sums[component].get(arg) for arg in self._sources(node)]
        if node.op is p.variable:
            return p.total([*given, *nudges(node, component)])
        if not any(given):
            return None
        if self._function_of(node):
            return self._times_slope(node, 1, given[0])
        result = self._supports.jvp(call_of(node), given)
        return p.primitive_of(node).jvp(node, [result]) if node.op is PICK else result

    def _times_slope(self, node: Node, order: int, factor: Node | None) -> Node | None:
        return factor and self._chained(node, order, factor, self._supports.of(factor))

    def _curvature(self, node: Node, weights: Array) -> Node | None:
        """Return the terms of a sum of second derivatives that are quadratic in first ones."""
        origin = self._function_of(node)
        if not origin and p.primitive_of(call_of(node)).linearity is p.Linearity.LINEAR:
            return None
        given, op = [self._stack(arg) for arg in self._sources(node)], node.op
        if not any(given):
            return None
        same, inner = tuple(range(node.ndim)), functools.partial(self._inner, weights, node.ndim)
        if origin:
            own = tuple(range(origin.root.ndim))
            squares = self._inner(weights, len(own), given[0], own, given[0], own)
            return self._times_slope(node, 2, squares)
        if op is p.mul or op is p.contract:
            left, right = node.params.get("left", same), node.params.get("right", same)
            cross = inner(given[0], left, given[1], right)
            return cross and p.scale(cross, 2)
        if isinstance(op, p.Elementwise) and op.partials:
            slopes = [(self._stack(op.partial(node, i)), x) for i, x in enumerate(given) if x]
            return p.total(inner(slope, same, x, same) for slope, x in slopes)
        if is_log_determinant(node) and given[0]:
            # The second derivative is -tr(B B), with B = dA A⁻¹ or A⁻¹ dA: whichever stays sparse.
            row, column = node.ndim, node.ndim + 1
            sides = [(*same, row, -1), (*same, -1, column)]
            left, right = sides[::-1] if given[0].varies_along([column]) else sides
            b = stacks.contracted(given[0], left, self._inverse(node), right, node.ndim + 2)
            trace = inner(b, (*same, -1, -2), b, (*same, -2, -1))
            return trace and p.neg(trace)
        each = self._by_rule(node, weights)
        return p.reduce_sum(each.values, axes=(0,)) if each else None

    def _inner(
        self,
        weights: Array,
        ndim: int,
        a: Stack | None,
        left: Sequence[int],
        b: Stack | None,
        right: Sequence[int],
    ) -> Node | None:
        """Return Σₖ weights[k] · aₖ · bₖ, for a product with the labels of `contract`."""
        if not a or not b:
            return None
        shared = [label for label in left if label in right]
        both = patterns.onto(a.pattern, left, shared), patterns.onto(b.pattern, right, shared)
        common = patterns.weighted(patterns.intersection(*both), weights)
        if not len(common):
            return None
        x = a.on(patterns.onto(common, shared, left)).times(weights)
        y = b.on(patterns.onto(common, shared, right)).values
        if left == right == tuple(range(ndim)):
            guarded = self._supports.times(x, y, (True, True))
            if guarded.op is p.where:
                return p.reduce_sum(guarded, axes=(0,))
        return p.contract_as(x, (ndim, *left), y, (ndim, *right), range(ndim))

    # Loops and branches

    def _first(self, node: Node) -> Stack | None:
        if not _has_plain_bodies(call := call_of(node)) or not self._moves(call, {}):
            return super()._first(node)
        self._through_bodies(call)
        return self._stacks[node]

    def _moves(self, call: Node, sums: Mapping[Node, Node | None]) -> bool:
        return any(sums.get(arg) or self._stack(arg) for arg in call.args)

    def _through_bodies(self, call: Node) -> None:
        """Carry the stack, made dense, and all the sums to the results of a loop or a branch."""
        results, (body, *_) = p.results(call), bodies_in(call.params)
        if all(y in known and y in self._stacks for known in self._sums.values() for y in results):
            return

        def rule(supports: Supports, graph: Graph, seeds: Derivatives) -> Derivatives:
            inner = ForwardLaplacian(self._basis, {}, Taylor({}, supports))
            for (index, key), seed in seeds.items():
                x = graph.inputs[index]
                inner._origins[x] = own_origin(x)
                if isinstance(key, Component):
                    inner._sums[key][x] = seed
                else:
                    inner._stacks[x] = Stack(seed, self._every(x))
            found = inner._dense(graph.outputs, graph.outputs)
            return dict(zip(found, without_markers([*found.values()], (p.variable,)), strict=True))

        found = self._supports.through(call, self._dense(call.args, body.inputs), rule)
        for index, (y, inside) in enumerate(zip(results, body.outputs, strict=True)):
            values = found.get((index, _STACK))
            self._stacks[y] = (
                Stack(_by_steps(values, y, inside), self._every(y)) if values else None
            )
            for component, known in self._sums.items():
                known[y] = found.get((index, component))

    def _every(self, node: Node) -> Array:
        """Return the pattern in which each entry has every direction."""
        return np.arange(len(self._numbers)).reshape(-1, *[1] * node.ndim)

    def _dense(self, nodes: Sequence[Node], insides: Sequence[Node]) -> Derivatives:
        """Return all the derivatives of `nodes`, each of which a body sees as one of `insides`."""
        found: dict[tuple[int, Hashable], Node | None] = {}
        for index, (node, inside) in enumerate(zip(nodes, insides, strict=True)):
            found |= {(index, c): self._sum(c, node) for c in self._sums}
            if x := self._stack(node):
                found[index, _STACK] = _by_steps(x.on(self._every(node)).values, node, inside)
        return {key: value for key, value in found.items() if value}


def _has_plain_bodies(call: Node) -> bool:
    """Whether derivatives of any shape can enter its bodies, as they can't a mapped loop's."""
    return isinstance(call.op, p.ControlFlow) and "examples" not in call.params


def _by_steps(values: Node, node: Node, inside: Node) -> Node:
    """Exchange the axes of directions and of steps, if a loop takes `node` step by step."""
    order = (1, 0, *range(2, values.ndim))
    return p.permute(values, axes=order) if node.ndim > inside.ndim else values
