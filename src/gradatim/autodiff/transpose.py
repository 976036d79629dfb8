"""Reverse mode: the transpose of a linear graph."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff import masks
from gradatim.autodiff.linearize import Shortcut, linearize
from gradatim.autodiff.masks import Mask
from gradatim.autodiff.size_constants import uniform_example
from gradatim.ir import Node, dependents, placeholder
from gradatim.ir.graph import PICK
from gradatim.ir.origins import attributed


class Cotangent(NamedTuple):
    """A cotangent that is a symbolic zero wherever `mask` is false, whatever `value` holds there.

    The mask keeps a NaN from reaching a gradient, if it is in a branch that was not taken or in an
    entry that indexing left out.
    """

    value: Node
    mask: Mask = None
    #: Whether `value` holds zeros outside the mask already, as the cotangent of a slice does.
    padded: bool = False

    def dense(self) -> Node:
        """Return the cotangent with real zeros."""
        return self.value if self.padded else masks.cleared(self.value, self.mask)

    def conjugated(self) -> Cotangent:
        return self._replace(value=p.conj(self.value))

    def plus(self, other: Cotangent | None) -> Cotangent:
        if other is None:
            return self
        if self.mask is other.mask:
            return Cotangent(p.add(other.value, self.value), self.mask, self.padded & other.padded)
        return Cotangent(
            p.add(other.dense(), self.dense()), masks.either(self.mask, other.mask), padded=True
        )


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
    picked: dict[Node, dict[int, p.Masked]] = {}
    for node in attributed(reversed(path)):
        if node in picked and isinstance(node.op, p.MultipleResults):
            flags = [arg in linear for arg in node.args]
            for index, masked in node.op.transposes(node, picked.pop(node), flags).items():
                arg = node.args[index]
                cotangents[arg] = Cotangent(*masked).plus(cotangents.get(arg))
        if node in ends or node not in cotangents:
            continue
        if node.op is PICK:
            picked.setdefault(node.args[0], {})[node.params["index"]] = cotangents.pop(node)[:2]
            continue
        if p.primitive_of(node).linearity is p.Linearity.BILINEAR and linear.issuperset(node.args):
            raise TypeError(f"{node.op.name} multiplies two tangents, so it has no transpose.")
        cotangent = cotangents.pop(node)
        for index, arg in enumerate(node.args):
            if arg in linear:
                cotangents[arg] = _step_back(node, cotangent, index).plus(cotangents.get(arg))
    return [cotangents.get(node) for node in inputs]


def _step_back(node: Node, cotangent: Cotangent, index: int) -> Cotangent:
    op, shape = p.primitive_of(node), node.args[index].shape
    value, mask, padded = cotangent
    if op is p.where:
        taken = p.where.taken(node, index)
        kept = masks.cleared(value, taken) if padded else value
        return Cotangent(kept, masks.both(mask, taken), padded)
    if op is p.slice_:
        read = masks.padded(mask, node.params["window"], shape)
        return Cotangent(op.transpose(node, value, index), read, padded or mask is None)
    if op is p.gather:
        read = masks.scattered(mask, node.args[1], node.params["axis"], shape)
        return Cotangent(op.transpose(node, cotangent.dense(), index), read, padded=True)
    if mask is None or isinstance(op, p.Elementwise):
        stays_zero = padded and (op is not p.mul or _is_finite_number(node.args[1 - index]))
        return Cotangent(op.transpose(node, value, index), mask, stays_zero)
    if op is p.scatter_add:
        read = masks.gathered(mask, node.args[1], node.params["axis"], shape)
        return Cotangent(op.transpose(node, value, index), read, padded)
    if op.transposes_masks:
        if op in (p.pad, p.concat):
            # It is cleared whole, once for all the neighbours of a stencil.
            value, padded = cotangent.dense(), True
        moved = masks.folded(op.transpose(node, mask, index))
        return Cotangent(op.transpose(node, value, index), moved, padded)
    # The rest add entries up, so what the mask hides is cleared first.
    value, read = cotangent.dense(), masks.sources(node, mask, index)
    if op is p.cumulative_sum:
        # Adding up booleans gives where any of the terms counts.
        read = masks.folded(op.transpose(node, mask, index))
    if op is p.contract and _can_clear(node, mask, 1 - index):
        # A row that isn't taken may be NaN, which zero times it would add to a weight's gradient.
        other = masks.cleared(node.args[1 - index], masks.sources(node, mask, 1 - index))
        return Cotangent(p.contract.transpose_against(node, value, index, other), read)
    return Cotangent(op.transpose(node, value, index), read, op in (p.broadcast, p.cumulative_sum))


def _is_finite_number(node: Node) -> bool:
    value = uniform_example(node)
    return value is not None and cmath.isfinite(value)


def _can_clear(product: Node, mask: Node, index: int) -> bool:
    """Whether what `mask` leaves of a factor is known without another pass over the rows."""
    small = p.unbroadcast(mask)
    given = not small.args or small.shape[:1] == (1,)
    return given or 0 in p.contract.labels(product)[index]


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
