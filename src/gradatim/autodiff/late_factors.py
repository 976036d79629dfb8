"""Multiply by a scalar after the backward pass, if it isn't known until all the rows are summed.

The gradient of log(mean(r²)) is that of mean(r²) over the mean. Taken in that order, it needs one
pass over the rows and not two.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.ir import Node, dependents, toposort

# These give no entry a symbolic zero, which an infinite factor would turn into NaN.
_DENSE = (
    *(p.add, p.sub, p.neg, p.mul, p.convert, p.contract, p.reduce_sum),
    *(p.broadcast, p.reshape, p.permute, p.concat, p.pad),
)
_MOST_SUMS = 16


def transpose_with_late_factors(
    outputs: Sequence[Node | None], seeds: Sequence[Cotangent | None], inputs: Sequence[Node]
) -> list[Cotangent | None]:
    """Return what `transpose` does."""
    sums = _separable_sums([output for output in outputs if output], inputs)
    found = transpose(outputs, seeds, [*inputs, *sums])
    totals = found[: len(inputs)]
    for total, factor in zip(sums, found[len(inputs) :], strict=True):
        if factor and factor.mask is None:
            unscaled = transpose([total], [Cotangent(p.full(total.type, 1))], inputs)
            parts = [part and _scaled(part, factor.value) for part in unscaled]
        else:
            parts = transpose([total], [factor], inputs)
        totals = [new.plus(old) if new else old for new, old in zip(parts, totals, strict=True)]
    return totals


def _scaled(part: Cotangent, factor: Node) -> Cotangent:
    scalar = p.convert(p.reshape(factor, shape=()), dtype=part.value.dtype)
    return Cotangent(p.mul(p.broadcast(scalar, shape=part.value.shape), part.dense()))


def _reaches_every_entry(nodes: set[Node]) -> bool:
    whole = {arg for node in nodes if node.op in _DENSE for arg in node.args}
    return all(
        node.dtype.kind == "f"
        and (not node.args or node.op in _DENSE or (node.op is p.slice_ and node.args[0] in whole))
        for node in nodes
    )


def _separable_sums(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """Return the scalars that meet a late factor, and whose products nothing else shares."""
    path = dependents(outputs, set(inputs))
    linear = set(path)
    if not any(node.op is p.contract for node in path):
        return []
    late: set[Node] = set()
    for node in toposort(outputs):
        if node.type.size != 1 or not late.isdisjoint(node.args):
            late.add(node)
    scaled = {
        node.args[side]: node
        for node in path
        if node.op is p.mul and node.type.size == 1
        for side in (0, 1)
        if node.args[side] in linear and node.args[1 - side] in late
    }
    if len(scaled) > _MOST_SUMS:
        return []
    beneath = {total: set(dependents([total], set(inputs))) for total in scaled}
    sums = [
        total
        for total, nodes in beneath.items()
        if nodes.isdisjoint(scaled.values())
        and any(node.op is p.contract for node in nodes)
        and _reaches_every_entry(nodes)
    ]
    parts = [*[beneath[total] for total in sums], set(toposort(outputs, set(sums))) & linear]
    products = [node for nodes in parts for node in nodes if node.op is p.contract]
    return sums if len(products) == len(set(products)) else []
