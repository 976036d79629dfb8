"""Forward mode's symbolic zeros, which keep an infinite slope away from an entry that can't move.

The tangent of `sqrt(relu(x))` is `slope * where(x > 0, dx, 0)`, and the slope is infinite on the
flat side. The *support* of the second factor is `x > 0`, so the product becomes

    where(x > 0, slope * where(x > 0, dx, 0), 0)

A factor that is finite wherever the inputs are, as in most networks, needs no such guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff import masks
from gradatim.autodiff.activations import has_no_pole
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.masks import Mask
from gradatim.autodiff.size_constants import uniform_example
from gradatim.ir import CONSTANT, Graph, Node, pick, toposort
from gradatim.ir.bodies import bodies_in
from gradatim.ir.graph import PICK, result_types

#: Derivatives of some values, each by the position of its value and by which derivative it is.
Derivatives: TypeAlias = Mapping[tuple[int, Hashable], Node]
#: Gives the derivatives of a body's outputs from those of its inputs.
BodyRule: TypeAlias = Callable[["Supports", Graph, Derivatives], Derivatives]

_MOVES = (p.broadcast, p.reshape, p.permute, p.slice_)


def _first_order(tangents: p.Tangents) -> Derivatives:
    return {(index, 1): tangent for index, tangent in enumerate(tangents) if tangent}


def _linear_arguments(node: Node) -> Sequence[Node]:
    """Return the arguments whose zeros make zeros of `node`."""
    op = node.op
    if isinstance(op, p.LinearInRest):
        return [arg for arg in node.args[op.nonlinear(node) :] if arg.type.inexact]
    linear = isinstance(op, p.Primitive) and op.linearity is not p.Linearity.NONLINEAR
    # A variable is nudged, also where its value is zero.
    return [arg for arg in node.args if arg.type.inexact] if linear and op is not p.variable else ()


def _unweighted_arguments(node: Node) -> Sequence[Node]:
    """Return the arguments whose infinities are followed. A layer's result counts as finite."""
    return () if node.op is p.contract else [arg for arg in node.args if arg.type.inexact]


def _has_pole(node: Node) -> bool:
    if node.op is CONSTANT:
        return not np.isfinite(node.params["value"]).all()
    if bodies := bodies_in(node.params):
        return any(map(Supports().is_singular, [y for body in bodies for y in body.outputs]))
    return isinstance(node.op, p.Elementwise) and bool(node.op.partials) and not has_no_pole(node)


class Supports:
    """Finds where nodes may be other than zero, and applies rules there alone. It remembers."""

    def __init__(self) -> None:
        self._masks: dict[Node, Mask] = {}
        self._singular: dict[Node, bool] = {}

    def is_singular(self, node: Node) -> bool:
        """Whether `node` may be infinite or NaN, though the inputs are finite."""
        for step in toposort([node], self._singular, _unweighted_arguments):
            behind = _unweighted_arguments(step)
            self._singular[step] = _has_pole(step) or any(self._singular[arg] for arg in behind)
        return self._singular[node]

    def of(self, node: Node) -> Mask:
        """Return where `node` is not a symbolic zero."""
        for step in toposort([node], self._masks, _linear_arguments):
            self._masks[step] = self._support(step)
        return self._masks[node]

    def _support(self, node: Node) -> Mask:
        if uniform_example(node) == 0:
            return masks.uniform(node.shape, False)
        op, linear = node.op, set(_linear_arguments(node))
        first = op.nonlinear(node) if isinstance(op, p.LinearInRest) else 0
        given = {i: self._masks[a] for i, a in enumerate(node.args[first:], first) if a in linear}
        if op is p.pad:
            return masks.padded(given[0], node.params["window"], node.shape)
        if not any(given.values()):
            return None
        if op is p.where:
            taken = [masks.both(p.where.taken(node, i), mask) for i, mask in given.items()]
            return masks.either(*taken)
        if op in _MOVES:
            return given[0] and masks.folded(op.with_args(node, [given[0]]))
        if op is p.concat:
            pieces = [mask or masks.uniform(node.args[i].shape) for i, mask in given.items()]
            return masks.joined(pieces, node.params["axis"], node.shape)
        if op in (p.gather, p.scatter_add):
            move = masks.gathered if op is p.gather else masks.scattered
            return move(given[0], node.args[1], node.params["axis"], node.shape)
        adds = p.primitive_of(node).linearity is p.Linearity.LINEAR
        reached = [masks.results(node, mask, index) for index, mask in given.items()]
        return functools.reduce(masks.either if adds else masks.both, reached)

    def times(self, a: Node, b: Node, derived: tuple[bool, bool] = (False, True)) -> Node:
        """Return `a * b`. `derived` says which factors are derivatives, whose zeros count."""
        mask = None
        for factor, other, is_derivative in ((a, b, derived[0]), (b, a, derived[1])):
            if is_derivative and self.is_singular(other):
                mask = masks.both(mask, self.of(factor))
        return masks.cleared(p.mul(a, b), mask)

    def jvp(self, node: Node, tangents: p.Tangents) -> Node | None:
        """Return what the primitive's own rule does, but zero where no argument moves."""
        op = p.primitive_of(node)
        present = {index: tangent for index, tangent in enumerate(tangents) if tangent}
        if op is p.mul:
            (a, b), (da, db) = node.args, tangents
            return p.total([da and self.times(da, b, (True, False)), db and self.times(a, db)])
        if isinstance(op, p.Elementwise) and op.partials:
            return p.total(self.times(op.partial(node, i), t) for i, t in present.items())
        if isinstance(op, p.MultipleResults):
            return self._of_results(node, op, tangents)
        result = op.jvp(node, tangents)
        selects = isinstance(op, p.Elementwise | p.Reduction) or node.op is PICK
        if result is None or selects or op.linearity is not p.Linearity.NONLINEAR:
            return result
        reached = [masks.results(node, self.of(t), index) for index, t in present.items()]
        return masks.cleared(result, functools.reduce(masks.either, reached))

    def through(self, node: Node, given: Derivatives, rule: BodyRule) -> Derivatives:
        """Carry derivatives through a loop or a branch, and their supports with them."""

        def with_supports(body: Graph, seeds: p.Jets) -> p.Jets:
            inner = Supports()
            inner._masks.update(seeds.values())
            inner._singular.update(zip(body.inputs, map(self.is_singular, node.args), strict=True))
            found = rule(inner, body, {key: seed for key, (seed, _) in seeds.items()})
            return {key: (value, inner.of(value)) for key, value in found.items()}

        assert isinstance(node.op, p.ControlFlow)
        results = node.op.push(node, {k: (t, self.of(t)) for k, t in given.items()}, with_supports)
        for value, mask in results.values():
            self._masks.setdefault(value, mask)
        return {key: value for key, (value, _) in results.items()}

    def _tangents_of_body(self, body: Graph, seeds: Derivatives) -> Derivatives:
        moving = {body.inputs[index]: seed for (index, _), seed in seeds.items()}
        return _first_order(linearize(body.outputs, moving, jvp=self.jvp))

    def _of_results(self, node: Node, op: p.MultipleResults, tangents: p.Tangents) -> Node | None:
        if isinstance(op, p.ControlFlow):
            found = self.through(node, _first_order(tangents), Supports._tangents_of_body)
            return p.pack([found.get((index, 1)) for index in range(len(result_types(node)))])
        moving = {arg: self.of(t) for arg, t in zip(node.args, tangents, strict=True) if t}

        def cleared(result: Node, tangent: Node) -> Node:
            reached = [
                masks.projected(
                    moving[arg],
                    [labels.index(axis) if axis in labels else None for axis in range(result.ndim)],
                    result.shape,
                )
                for arg, labels in p.labelled_operands(result)
                if arg in moving
            ]
            return masks.cleared(tangent, functools.reduce(masks.either, reached))

        return p.pack(
            [t and cleared(pick(node, i), t) for i, t in enumerate(op.jvps(node, tangents))]
        )
