"""Primitives with several results, whose rules take and give lists.

    t = qr(a);   q = pick(t, 0);   r = pick(t, 1)

Only `pick` reads a tuple. A call is differentiated once, however many of its results are read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from gradatim.ir import Node, TupleType, Type, pick, tuple_type
from gradatim.ir.graph import PACK, PICK, result_types
from gradatim.primitives.base import Labels, Primitive, Tangents, primitive_of

__all__ = ["Masked", "MultipleResults", "labelled_operands", "pack", "results"]

#: A tangent or a cotangent, and the mask outside which it is a symbolic zero, if it has one.
Masked: TypeAlias = tuple[Node, Node | None]


class MultipleResults(Primitive):
    """Its type is a `TupleType`, and its evaluator gives a sequence of arrays."""

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        found = self.jvps(node, tangents)
        return pack(found) if any(found) else None

    def jvps(self, node: Node, tangents: Tangents) -> Tangents:
        """Return the tangent of each result."""
        raise NotImplementedError(f"{self.name} has no derivative.")

    def transposes(
        self, node: Node, cotangents: Mapping[int, Masked], linear: Sequence[bool]
    ) -> Mapping[int, Masked | tuple[Node, Node | None, bool]]:
        """Return the cotangents of the `linear` arguments from those of the results, by index.

        A third entry says whether the value holds zeros outside its mask already.
        """
        raise TypeError(f"{self.name} is not linear, so it has no transpose.")

    def result_labels(self, node: Node, index: int) -> Sequence[tuple[Node, Labels]]:
        """Return each of the `sources` of one result, with the labels of its axes."""
        return list(zip(node.args, self.labels(node), strict=True))


def results(call: Node) -> list[Node]:
    """Return all the results of a primitive that has several."""
    return [pick(call, index) for index in range(len(result_types(call)))]


def pack(values: Sequence[Node | None]) -> Node:
    """Return a tuple that `pick` takes apart at once. `None` leaves a place empty."""
    present = {index: value for index, value in enumerate(values) if value}
    type = tuple_type(value.type for value in present.values())
    return Node(PACK, tuple(present.values()), {"indices": tuple(present)}, type)


def labelled_operands(node: Node) -> Sequence[tuple[Node, Labels]]:
    """Return the arrays that `node` is made of, with their labels. It looks through a tuple."""
    if isinstance(node.type, TupleType):
        return []
    if node.op is PICK:
        (call,) = node.args
        assert isinstance(call.op, MultipleResults)
        return call.op.result_labels(call, node.params["index"])
    return list(zip(node.args, primitive_of(node).labels(node), strict=True))
