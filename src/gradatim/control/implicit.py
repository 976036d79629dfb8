"""The solution of an equation, with derivatives from the implicit function theorem.

    implicit(*args) -> (x,)

Its bodies are:

    solve       (*args) -> x
    residual    (*args, x) -> r, which is zero at the solution
    linear      (*args, x, b) -> the v with J v = b, where J is the residual's Jacobian for x
    transposed  (*args, x, b) -> the v with Jᵀ v = b

A tangent or a cotangent solves a linear equation, so it is the same primitive, and no derivative
of any order passes through the steps of a solver. All of `x`, `r` and `b` have one real type.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradatim import primitives as p
from gradatim.autodiff.batching import batch
from gradatim.autodiff.custom import labels_between
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control.base import WithBodies
from gradatim.ir import Graph, Node, Type, pick, placeholder, toposort, tuple_type
from gradatim.ir.bodies import Body, body_of


class Implicit(WithBodies, p.CustomCall):
    def result_type(self, *types: Type, branches: tuple[Body, ...], sizes: tuple[int, ...]) -> Type:
        return tuple_type([branches[0].outputs[0].type])

    def graph(self, node: Node) -> Graph:
        solve: Body = node.params["branches"][0]
        return solve

    def result_labels(self, node: Node, index: int) -> Sequence[tuple[Node, p.Labels]]:
        """An axis goes where it does in the residual, if the equations don't couple along it."""
        residual: Body = node.params["branches"][1]
        (*inputs, x), (r,) = residual.inputs, residual.outputs
        apart = {a for a, to in enumerate(labels_between(x, r, (None,) * x.ndim)) if a == to}
        return [
            (arg, tuple(to if to in apart else None for to in labels))
            for arg, own in zip(node.args, inputs, strict=True)
            for labels in [labels_between(own, r, (None,) * own.ndim)]
            if arg in self.sources(node, index)
        ]

    def sources(self, node: Node, index: int) -> Sequence[Node]:
        residual: Body = node.params["branches"][1]
        read = set(residual.nodes)
        return [arg for arg, x in zip(node.args, residual.inputs, strict=False) if x in read]

    def jvps(self, node: Node, tangents: p.Tangents) -> p.Tangents:
        _, residual, linear, transposed = node.params["branches"]
        point = [*node.args, pick(node, 0)]
        moving = {x: t for x, t in zip(residual.inputs, tangents, strict=False) if t}
        seeds = {x: placeholder(x.type) for x in moving}
        (change,) = linearize(residual.outputs, seeds)
        if change is None:
            return [None]
        rule = Graph((*residual.inputs, *seeds.values()), (p.neg(change),))
        (b,), v = rule.apply([*point, *moving.values()]), placeholder(change.type)
        (product,) = linearize(residual.outputs, {residual.inputs[-1]: v})
        matvec = Graph((*residual.inputs, v), (product or p.full(v.type, 0),))
        return [self._linear_solve(matvec, linear, transposed, point, b)]

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, p.Masked]:
        """Only what `_linear_solve` made is linear, and only in its last argument."""
        _, residual, forward, backward = node.params["branches"]
        *inputs, v = residual.inputs
        w = placeholder(v.type)
        (product,) = transpose(residual.outputs, [Cotangent(w)], [v])
        matvec = Graph((*inputs, v, w), (product.dense() if product else p.full(v.type, 0),))
        point, b = [*node.args, pick(node, 0)], Cotangent(*cotangents[0]).dense()
        return {len(inputs) - 1: (self._linear_solve(matvec, backward, forward, point, b), None)}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        flags = [new.type is not old.type for new, old in zip(args, node.args, strict=True)]
        graphs = [
            batch(body, [*flags, True, True][: len(body.inputs)], size)
            for body in node.params["branches"]
        ]
        return self(*args, branches=tuple(body_of(g.inputs, g.outputs) for g in graphs))

    def _linear_solve(
        self, matvec: Graph, linear: Graph, transposed: Graph, point: Sequence[Node], b: Node
    ) -> Node:
        """Return the v with `matvec(*point, v) = b`. It reads only what it needs of `point`."""
        inputs = [placeholder(x.type) for x in point]
        right, v, other = (placeholder(b.type) for _ in range(3))
        residual = p.sub(matvec.apply([*inputs, v])[0], right)
        solves = [graph.apply([*inputs, other]) for graph in (linear, transposed)]
        read = set(toposort([residual, *solves[0], *solves[1]]))
        kept = {x: arg for x, arg in zip(inputs, point, strict=True) if x in read}
        bodies = (
            body_of([*kept, other], solves[0]),
            body_of([*kept, right, v], [residual]),
            *[body_of([*kept, right, v, other], outputs) for outputs in solves],
        )
        return pick(self(*kept.values(), b, branches=bodies), 0)


IMPLICIT = Implicit("implicit")
