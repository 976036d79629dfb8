"""Find the products that apply one matrix of weights along their leading axes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.ir import Node, Shape

# Fewer rows than this don't fill a vector, and need another axis beside them.
_FEWEST_ROWS = 8


class Layer(NamedTuple):
    #: The sizes of the leading axes of the result that only one side has.
    lead: Shape
    #: The other side.
    weights: Node


def layers_of(nodes: Iterable[Node]) -> dict[Node, Layer]:
    layers = {}
    for node in nodes:
        sides = p.contract.labels(node) if node.op is p.contract else []
        for own, other, weights in zip(sides, sides[::-1], node.args[::-1], strict=False):
            count = next((i for i, label in enumerate(own) if label != i or i in other), len(own))
            if count:
                layers[node] = Layer(node.shape[:count], weights)
    return layers


def tangent_layers(layers: Mapping[Node, Layer]) -> dict[Node, int]:
    """Return the layers that take stacks of tangents of many rows, each with the axis of those.

    The values go through the same weights, without the stack's axis: (rows, n) beside (rows, k, n).
    """
    leads: dict[Node, set[Shape]] = defaultdict(set)
    for lead, weights in layers.values():
        leads[weights].add(lead)
    return {
        node: 1 - axis
        for node, (lead, weights) in layers.items()
        for axis in range(2 if len(lead) > 1 else 0)
        if (rest := lead[:axis] + lead[axis + 1 :]) in leads[weights] and rest[0] >= _FEWEST_ROWS
    }
