"""Forward mode along many directions at once, with a sparse `Stack` of tangents for each value.

    y = tanh(z) @ w   →   J(y) = (tanh′(z) · J(z)) @ w

The size of the graph doesn't depend on the number of directions.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff import masks, patterns, stacks
from gradatim.autodiff.activations import has_no_pole
from gradatim.autodiff.basis import Direction
from gradatim.autodiff.batching import batched
from gradatim.autodiff.bottlenecks import Origin, inherited, own_origin, spread
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.masks import Mask
from gradatim.autodiff.patterns import EMPTY
from gradatim.autodiff.stacks import Stack
from gradatim.autodiff.taylor import Taylor
from gradatim.ir import BOOL, Array, Node, array_type, constant, pick, placeholder, toposort
from gradatim.ir.graph import PICK
from gradatim.ir.origins import attributed
from gradatim.primitives.linalg.systems import inverse

_MOVES = (p.concat, p.reshape, p.slice_, p.gather)


def call_of(node: Node) -> Node:
    return node.args[0] if node.op is PICK else node


def is_constant(node: Node) -> bool:
    return not (node.type.inexact and node.op.differentiable and node.args and node.type.size)


def is_log_determinant(node: Node) -> bool:
    call = call_of(node)
    return call.op is p.slogdet and node.params["index"] == 1 and call.args[0].dtype.kind == "f"


def _is_smooth(node: Node) -> bool:
    """Whether the bare derivatives of `node` select nothing, and are finite."""
    if not isinstance(node.op, p.Elementwise):
        return True
    return has_no_pole(node) if node.op.partials else node.op in (p.add, p.sub, p.neg, p.mul)


class StackedMode:
    """Builds the stack of each node once. `variables` has the node for each tag met so far."""

    def __init__(
        self, directions: Sequence[Direction], variables: Mapping[int, Node], taylor: Taylor
    ) -> None:
        self._numbers = {direction: number for number, direction in enumerate(directions)}
        self._variables, self._taylor, self._supports = variables, taylor, taylor.supports
        self._tags = {direction.tag for direction in directions}
        self._stacks: dict[Node, Stack | None] = {}
        #: For each node that may move, among those `_seen`, the value through which it does.
        self._origins: dict[Node, Origin] = {}
        self._seen: set[Node] = set()

    def _pending(self, node: Node, known: Container[Node]) -> list[Node]:
        """Return what `node` needs that isn't `known`, arguments first."""
        self._find_origins(node)
        return toposort([node], known, lambda x: self._sources(x) if x in self._origins else ())

    def _find_origins(self, node: Node) -> None:
        met = [self._variables[tag].serial for tag in self._tags if tag in self._variables]
        oldest = min(met, default=0)

        def reads(step: Node) -> Sequence[Node]:
            return () if is_constant(step) or step.serial < oldest else call_of(step).args

        for step in toposort([node], self._seen, reads):
            self._seen.add(step)
            seeded = step.op is p.variable and step.params["tag"] in self._tags
            if seeded or any(arg in self._origins for arg in reads(step)):
                shared = inherited(step, self._origins) if _is_smooth(step) else None
                self._origins[step] = shared or own_origin(step)

    def _function_of(self, node: Node) -> Origin | None:
        """Return z, if each entry of `node` is a smooth function of one entry of z.

        That is so for an activation, and for a whole network of a distance, which then needs just
        its own first two derivatives, whatever the directions.
        """
        origin = self._origins.get(node)
        if origin is None or origin.layered:
            return origin
        root = self._taylor.activations.argument(node)
        return own_origin(root) if root else None

    def _sources(self, node: Node) -> Sequence[Node]:
        origin = self._function_of(node)
        return [origin.root] if origin else call_of(node).args

    def _chained(self, node: Node, order: int, factor: Node, mask: Mask) -> Node | None:
        """Return a derivative of `node` for its `_function_of`, times a `factor` with a `mask`."""
        origin = self._function_of(node)
        assert origin
        if not (slope := self._taylor.slope(node, origin.root, order)):
            return None
        slots = factor.shape[: factor.ndim - origin.root.ndim]
        axes = [*range(len(slots)), *[axis + len(slots) for axis in origin.axes]]
        shape = (*slots, *node.shape)
        product = p.mul(
            p.broadcast(slope, shape=shape), spread(factor, axes, array_type(shape, node.dtype))
        )
        singular = any(map(self._supports.is_singular, (slope, origin.root)))
        if not singular or not mask:
            return product
        return masks.cleared(product, masks.folded(spread(mask, axes, array_type(shape, BOOL))))

    def _stack(self, node: Node) -> Stack | None:
        for step in attributed(() if node in self._stacks else self._pending(node, self._stacks)):
            if step not in self._stacks:
                self._stacks[step] = None if is_constant(step) else self._first(step)
        return self._stacks[node]

    def _first(self, node: Node) -> Stack | None:
        given, op = [self._stacks.get(arg) for arg in self._sources(node)], node.op
        if op is p.variable:
            return stacks.total([*given, *self._seeds(node)])
        moving = {index: x for index, x in enumerate(given) if x}
        if not moving:
            return None
        if origin := self._function_of(node):
            x, long = moving[0], own_origin(origin.root).axes
            labels = [
                origin.axes[long.index(i)] if i in long else None for i in range(len(x.shape))
            ]
            values = self._chained(node, 1, x.values, self._support(x))
            pattern = patterns.onto(x.pattern, labels, range(node.ndim))
            return Stack(values, pattern) if values else None
        if op is p.mul:
            return stacks.total(self._terms(node))
        if isinstance(op, p.Elementwise) and op.partials:
            return stacks.total([self._scaled(x, op.partial(node, i)) for i, x in moving.items()])
        if op is p.contract:
            sides = node.params["left"], node.params["right"]
            terms = [(x, sides[i], node.args[1 - i], sides[1 - i]) for i, x in moving.items()]
            return stacks.total([stacks.contracted(*term, node.ndim) for term in terms])
        if op is p.reduce_sum:
            # Summed apart, a sparse term is never widened to the pattern of a dense one.
            parts = self._terms(node.args[0])
            return stacks.total([stacks.summed(x, node.params["axes"]) for x in parts if x])
        if is_log_determinant(node):
            left, right = (*range(node.ndim), -1, -2), (*range(node.ndim), -2, -1)
            return stacks.contracted(moving[0], left, self._inverse(node), right, node.ndim)
        return (stacks.moved(node, given) if op in _MOVES else None) or self._by_rule(node)

    def _seeds(self, variable: Node) -> list[Stack | None]:
        tables: dict[tuple[int, ...], Array] = {}
        for (tag, position), number in self._numbers.items():
            if tag == variable.params["tag"]:
                pairs = zip(position, variable.shape, strict=True)
                shape = tuple(1 if index < 0 else int(size) for index, size in pairs)
                tables.setdefault(shape, np.full(shape, EMPTY))[position] = number
        seeds = []
        for table in tables.values():
            ones = constant(masks.without_repeats(table != EMPTY), variable.dtype)
            seeds.append(Stack.of(p.broadcast(ones, shape=(1, *variable.shape)), table[None]))
        return seeds

    def _terms(self, node: Node) -> list[Stack | None]:
        """Return stacks whose sum is that of `node`: for a product, one for each factor."""
        if node.op is not p.mul or self._function_of(node):
            return [self._stacks[node]]
        pairs = zip(map(self._stacks.get, node.args), reversed(node.args), strict=True)
        return [self._scaled(x, other) for x, other in pairs if x]

    def _support(self, x: Stack) -> Mask:
        return masks.both(self._supports.of(x.values), x.filled())

    def _scaled(self, x: Stack, factor: Node) -> Stack:
        product = p.mul(p.broadcast(factor, shape=x.values.shape), x.values)
        mask = self._support(x) if self._supports.is_singular(factor) else None
        return Stack(masks.cleared(product, mask), x.pattern)

    def _inverse(self, node: Node) -> Node:
        """Return the inverses for a log-determinant. A matrix that can't move may be singular."""
        (a,) = call_of(node).args
        x = self._stacks[a]
        assert x
        axes = [*range(1, node.ndim + 1), None, None]
        return masks.cleared(inverse(a), masks.projected(self._support(x), axes, a.shape))

    def _by_rule(self, node: Node, weights: Array | None = None) -> Stack | None:
        """Batch the primitive's own rule. With `weights`, give weighted second derivatives."""
        call, operands = call_of(node), p.labelled_operands(node)
        moving = [(arg, own, x) for arg, own in operands if (x := self._stacks.get(arg))]
        if not moving:
            return None
        # The pattern may vary only along the axes that all the arguments keep.
        axes = [i if all(i in own for _, own, _ in moving) else None for i in range(node.ndim)]
        pattern = patterns.union([patterns.onto(x.pattern, own, axes) for _, own, x in moving])
        pattern = pattern if weights is None else patterns.weighted(pattern, weights)
        if not len(pattern):
            return None
        # The rule is taken on placeholders, since simplifying it could otherwise skip an argument.
        args, seeds, again, known, reached = list(call.args), {}, {}, dict[Node, Node](), []
        for arg, labels, x in moving:
            x = x.on(patterns.onto(pattern, axes, labels))
            primal, tangent, weighted = (placeholder(arg.type) for _ in range(3))
            args[args.index(arg)], seeds[primal], again[primal] = primal, tangent, weighted
            known[primal], known[tangent] = arg, x.values
            known[weighted] = x.values if weights is None else x.times(weights)
            along = [labels.index(i) + 1 if i in labels else None for i in range(node.ndim)]
            reached.append((x, [0, *along]))
        copy = call.op.with_args(call, args)
        copy = copy if call is node else pick(copy, node.params["index"])
        (rule,) = linearize([copy], seeds, jvp=self._supports.jvp)
        if rule and weights is not None:
            (rule,) = linearize([rule], again, jvp=self._supports.jvp)
        if rule is None:
            return None
        shape = (len(pattern), *node.shape)
        values = p.broadcast(batched([rule], known, len(pattern))[0], shape=shape)
        if p.primitive_of(call).linearity is p.Linearity.NONLINEAR:
            reach = [masks.projected(self._support(x), along, shape) for x, along in reached]
            values = masks.cleared(values, functools.reduce(masks.either, reach))
        return Stack(values, pattern)
