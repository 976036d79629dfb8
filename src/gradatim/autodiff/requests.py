"""A gradient that was asked for while tracing, and is worked out once the trace is whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.bottlenecks import through_bottlenecks
from gradatim.autodiff.late_factors import transpose_with_late_factors
from gradatim.autodiff.linearize import Shortcut
from gradatim.autodiff.transpose import Cotangent, pull_back
from gradatim.ir import Node, Op, pick, rebuild
from gradatim.ir.graph import BUNDLE

GRADIENT = Op("gradient")


def reversed_since(outputs: Sequence[Node], first: Node) -> list[Node]:
    """Return `outputs` with each request that is younger than `first` bound to reverse mode."""

    def bind(node: Node, args: list[Node]) -> Node | None:
        if node.op is GRADIENT and node.serial > first.serial:
            return Node(GRADIENT, tuple(args), {**node.params, "reverse": True}, BUNDLE)
        return None

    return rebuild(outputs, bind)


class Request(NamedTuple):
    """The gradients of `outputs`, weighted by `seeds`, for `inputs`, not passing `cuts`."""

    outputs: Sequence[Node]
    seeds: Sequence[Node]
    inputs: Sequence[Node]
    cuts: Sequence[Node]

    def record(self, origin: str, differentiable: bool) -> list[Node]:
        """Return a node for each gradient. `origin` is the user's line, for reports."""
        params = {
            "counts": tuple(len(group) for group in self),
            "origin": origin,
            "differentiable": differentiable,
        }
        call = Node(GRADIENT, tuple(node for group in self for node in group), params, BUNDLE)
        return [pick(call, index, node.type) for index, node in enumerate(self.inputs)]

    @staticmethod
    def of(node: Node, args: Sequence[Node] | None = None) -> Request:
        """Return the request that `node` records, with `args` in place of its own if given."""
        rest = iter(node.args if args is None else args)
        return Request(*[[next(rest) for _ in range(count)] for count in node.params["counts"]])

    def in_reverse(self, shortcuts: Mapping[Node, Shortcut] | None = None) -> list[Node]:
        """Return the gradients by reverse mode."""
        seeds = [Cotangent(seed) for seed in self.seeds]
        if not self.cuts:
            shortcuts = {**(shortcuts or {}), **through_bottlenecks(self.outputs, self.inputs)}
        found = pull_back(
            self.outputs, seeds, self.inputs, set(self.cuts), shortcuts, transpose_with_late_factors
        )
        return [
            cotangent.dense() if cotangent else p.full(node.type, 0)
            for cotangent, node in zip(found, self.inputs, strict=True)
        ]
