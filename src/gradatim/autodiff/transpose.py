"""Reverse mode: the transpose of a linear graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.linearize import Shortcut, linearize
from gradatim.ir import Node, dependents, placeholder


class Cotangent(NamedTuple):
    """A cotangent that is a symbolic zero wherever `mask` is false, whatever `value` holds there.

    The mask is what keeps a NaN in a branch that was not taken from reaching a gradient.
    """

    value: Node
    mask: Node | None = None

    def dense(self) -> Node:
        """Return the cotangent with real zeros."""
        if self.mask is None:
            return self.value
        return p.where(self.mask, self.value, p.full(self.value.type, 0))

    def conjugated(self) -> Cotangent:
        return Cotangent(p.conj(self.value), self.mask)

    def plus(self, other: Cotangent | None) -> Cotangent:
        if other is None:
            return self
        if self.mask is other.mask:
            return Cotangent(p.add(other.value, self.value), self.mask)
        mask = self.mask and other.mask and p.logical_or(self.mask, other.mask)
        return Cotangent(p.add(other.dense(), self.dense()), mask)


def transpose(
    outputs: Sequence[Node | None], seeds: Sequence[Cotangent | None], inputs: Sequence[Node]
) -> list[Cotangent | None]:
    """Return the cotangents of `inputs`, in which `outputs` must be linear."""
    cotangents: dict[Node, Cotangent] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        if output and seed:
            cotangents[output] = seed.plus(cotangents.get(output))
    ends = set(inputs)
    path = dependents(list(cotangents), ends)
    linear = set(path)
    for node in reversed(path):
        if node in ends or node not in cotangents:
            continue
        if p.primitive_of(node).linearity is p.Linearity.BILINEAR and linear.issuperset(node.args):
            raise TypeError(f"{node.op.name} multiplies two tangents, so it has no transpose.")
        cotangent = cotangents.pop(node)
        for index, arg in enumerate(node.args):
            if arg in linear:
                cotangents[arg] = _step_back(node, cotangent, index).plus(cotangents.get(arg))
    return [cotangents.get(node) for node in inputs]


def _step_back(node: Node, cotangent: Cotangent, index: int) -> Cotangent:
    op = p.primitive_of(node)
    value, mask = cotangent
    if op is p.where:
        taken = p.where.taken(node, index)
        return Cotangent(value, p.logical_and(mask, taken) if mask else taken)
    if mask is None or isinstance(op, p.Elementwise):
        return Cotangent(op.transpose(node, value, index), mask)
    if op.transposes_masks:
        return Cotangent(op.transpose(node, value, index), op.transpose(node, mask, index))
    # The rest add entries up, so what the mask hides is cleared first.
    if op in (p.broadcast, p.gather, p.cumulative_sum):
        # These have no weights, and adding up booleans gives where any of the terms counts.
        return Cotangent(
            op.transpose(node, cotangent.dense(), index), op.transpose(node, mask, index)
        )
    if op is p.contract and 0 in op.labels(node)[1 - index]:
        # A row that isn't taken may be NaN, which zero times it would add to a weight's gradient.
        other = Cotangent(node.args[1 - index], _reached(node, mask, 1 - index)).dense()
        summed = p.contract.transpose_against(node, cotangent.dense(), index, other)
    else:
        summed = op.transpose(node, cotangent.dense(), index)
    return Cotangent(summed, _reached(node, mask, index))


def _reached(node: Node, mask: Node, index: int) -> Node:
    """Return the rows, lines or matrices of argument `index` that go into some entry in `mask`."""
    labels, shape = p.primitive_of(node).labels(node)[index], node.args[index].shape
    axes = [label if label is not None and label >= 0 else None for label in labels]
    kept = [axis for axis in axes if axis is not None]
    others = [axis for axis in range(node.ndim) if axis not in kept]
    small = p.unbroadcast(mask)
    found = p.reduce_sum(small, axes=tuple(others))
    ordered = p.permute(found, axes=tuple(sorted(kept).index(axis) for axis in kept))
    sizes = tuple(1 if axis is None else small.shape[axis] for axis in axes)
    return p.broadcast(p.reshape(ordered, shape=sizes), shape=shape)


def pull_back(
    outputs: Sequence[Node],
    seeds: Sequence[Cotangent | None],
    inputs: Sequence[Node],
    cuts: Container[Node] = (),
    shortcuts: Mapping[Node, Shortcut] | None = None,
    transposer: Callable[..., list[Cotangent | None]] = transpose,
) -> list[Cotangent | None]:
    """Return the cotangents of `inputs`: linearize, then transpose."""
    tangents = {node: placeholder(node.type) for node in inputs}
    # Rules are complex-linear. Conjugating on both sides gives PyTorch's convention.
    found = transposer(
        linearize(outputs, tangents, cuts, shortcuts),
        [seed and seed.conjugated() for seed in seeds],
        [tangents[x] for x in inputs],
    )
    return [cotangent and cotangent.conjugated() for cotangent in found]
