"""The tangent of a `custom_vjp` whose backward function isn't linear, as one that clips isn't.

    reverse_only(*residuals, *tangents)      body: (*residuals, *cotangents) -> an array per tangent

It can't be computed, but its transpose is the body, and that is all that reverse mode needs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.batching import batch
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control.base import WithBodies
from gradatim.ir import Array, Node, Type, placeholder, rebuild, tuple_type
from gradatim.ir.bodies import Body, body_of


def _residuals(node: Node) -> int:
    return len(node.args) - len(node.params["body"].outputs)


class ReverseOnly(WithBodies):
    has_forward_mode = False

    def result_type(self, *types: Type, body: Body, sizes: tuple[int, ...]) -> Type:
        return tuple_type(x.type for x in body.inputs[len(types) - len(body.outputs) :])

    def _runner(self, compile: p.BodyCompiler, **params: Any) -> Callable[..., Any]:
        body = params["body"]

        def run(*arrays: Array) -> list[Array]:
            count = len(arrays) - len(body.outputs)
            # The tape runs a rule on zeros, to learn what to transpose.
            if any(tangent.any() for tangent in arrays[count:]):
                raise TypeError(
                    "Forward mode through a custom_vjp transposes its backward function, which "
                    "must be made of operators that are linear in the cotangent, with no loop or "
                    "callback on it. Use reverse mode, or gd.func.custom_jvp."
                )
            return [np.zeros(x.shape, x.dtype) for x in body.inputs[count:]]

        return run

    def jvps(self, node: Node, tangents: p.Tangents) -> p.Tangents:
        body, count = node.params["body"], _residuals(node)
        residuals, terms = node.args[:count], []
        if any(tangents[count:]):
            pairs = zip(node.args[count:], tangents[count:], strict=True)
            terms.append(self(*residuals, *[t or p.full(x.type, 0) for x, t in pairs], body=body))
        if moving := {x: t for x, t in zip(body.inputs, tangents[:count], strict=False) if t}:
            seeds = {x: placeholder(x.type) for x in moving}
            changes = zip(body.outputs, linearize(body.outputs, seeds), strict=True)
            derived = body_of(
                [*seeds.values(), *body.inputs], [t or p.full(y.type, 0) for y, t in changes]
            )
            terms.append(self(*moving.values(), *node.args, body=derived))
        return [p.total(parts) for parts in zip(*map(p.results, terms), strict=True)]

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, p.Masked]:
        body, count = node.params["body"], _residuals(node)
        seeds = [
            Cotangent(*cotangents[index]).dense() if index in cotangents else p.full(x.type, 0)
            for index, x in enumerate(body.inputs[count:])
        ]
        if not any(linear[:count]):
            outputs = enumerate(body.apply([*node.args[:count], *seeds]), count)
            return {index: (value, None) for index, value in outputs if linear[index]}
        # It is the derivative for a residual, in whose tangent the body is linear.
        own = {index: placeholder(node.args[index].type) for index in range(count) if linear[index]}
        args = [own.get(index, arg) for index, arg in enumerate(node.args[:count])]
        results = rebuild(body.outputs, known=dict(zip(body.inputs, args + seeds, strict=True)))
        found = transpose(results, list(map(Cotangent, node.args[count:])), list(own.values()))
        return {index: c[:2] for index, c in zip(own, found, strict=True) if c}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        body = node.params["body"]
        graph = batch(body, [True] * len(body.inputs), size)
        pairs = zip(args, node.args, strict=True)
        whole = [p.broadcast(new, shape=(size, *old.shape)) for new, old in pairs]
        return self(*whole, body=body_of(graph.inputs, graph.outputs))


REVERSE_ONLY = ReverseOnly("reverse_only")
