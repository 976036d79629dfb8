"""How a derivative crosses into or out of a body: as its value, and its mask if it may have one.

Without the mask, a step or a branch that is not taken could let a NaN into the derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff import masks
from gradatim.ir import BOOL, Node, Shape, Type, array_type, placeholder


class Slot(NamedTuple):
    type: Type
    #: The shape in which the mask is passed, with ones where it repeats.
    mask: Shape | None

    @staticmethod
    def holding(*values: p.Masked | None) -> Slot:
        """Return the smallest slot for each of `values`. `None` is a symbolic zero."""
        type = next(value[0].type for value in values if value)
        shapes = [p.unbroadcast(value[1]).shape for value in values if value and value[1]]
        if not shapes and all(values):
            return Slot(type, None)
        varies = [any(shape[axis] != 1 for shape in shapes) for axis in range(len(type.shape))]
        return Slot(type, tuple(n if v else 1 for n, v in zip(type.shape, varies, strict=True)))

    def stacked(self, length: int) -> Slot:
        """Return the slot for this value at every step."""
        type = array_type((length, *self.type.shape), self.type.dtype)
        return Slot(type, None if self.mask is None else (length, *self.mask))

    def sliced(self) -> Slot:
        """Return the slot for one step of this value."""
        type = array_type(self.type.shape[1:], self.type.dtype)
        return Slot(type, None if self.mask is None else self.mask[1:])

    def placeholders(self) -> list[Node]:
        mask = [] if self.mask is None else [placeholder(array_type(self.mask, BOOL))]
        return [placeholder(self.type), *mask]

    def flatten(self, value: p.Masked | None) -> list[Node]:
        node, mask = value or (p.full(self.type, 0), None)
        if self.mask is None:
            return [node]
        small = p.unbroadcast(mask) if mask else masks.uniform((), value is not None)
        return [node, p.broadcast(small, shape=self.mask)]


def flatten(value: p.Masked) -> list[Node]:
    return Slot.holding(value).flatten(value)


def entering(operands: dict[Node, Node], value: p.Masked, stacked: bool = False) -> p.Masked:
    """Add a derivative to the `operands`, and return it as a body sees it: whole, or one slice."""
    slot = Slot.holding(value)
    if stacked:
        slot = slot.sliced().stacked(value[0].shape[0])
    inputs = (slot.sliced() if stacked else slot).placeholders()
    operands.update(zip(inputs, slot.flatten(value), strict=True))
    return unflatten(inputs)


def unflatten(nodes: Sequence[Node]) -> p.Masked:
    """Return the derivative in the one or two nodes of a slot."""
    value, *mask = nodes
    return value, masks.folded(p.broadcast(mask[0], shape=value.shape)) if mask else None
