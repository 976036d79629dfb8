"""Take a range of rows before the network, not after it.

Then interior and boundary points that were stacked in one array each get only the derivatives that
they need, and the backward pass of each row follows its forward pass at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from gradatim import primitives as p
from gradatim.autodiff.partials import PARTIAL
from gradatim.ir import Node, rebuild, toposort
from gradatim.ir.graph import reapply
from gradatim.ir.origins import on_behalf_of
from gradatim.ir.sizes import unguarded

_Span: TypeAlias = tuple[int, int, int]

_FEWEST_ROWS = 32
_MOST_RANGES = 16
# Ranges that overlap repeat work. A second forward pass, which this avoids, would add a third.
_MOST_PERCENT = 130


def take_ranges_first(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return `outputs` with slices of leading axes moved toward the inputs, if that pays."""
    nodes = toposort(outputs)
    if any(unguarded(node.shape) for node in nodes):
        return outputs
    costly: set[Node] = set()
    for node in nodes:
        if node.op is p.contract or not costly.isdisjoint(node.args):
            costly.add(node)
    ranges = {node for node in costly if _is_range(node)}
    if not 0 < len({node.params["window"][0] for node in ranges}) <= _MOST_RANGES:
        return outputs
    known: dict[tuple[Node, int, _Span], Node] = {}

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node not in ranges:
            return None
        span, *rest = node.params["window"]
        return p.slice_(_rows_of(args[0], span, known), window=((0, span[1], 1), *rest))

    moved = rebuild(outputs, replace)
    return moved if 100 * _work(toposort(moved)) <= _MOST_PERCENT * _work(nodes) else outputs


def _is_range(node: Node) -> bool:
    shape = node.args[0].shape
    return node.op is p.slice_ and bool(shape) and shape[0] >= max(_FEWEST_ROWS, node.shape[0] + 1)


def _work(nodes: Sequence[Node]) -> int:
    return sum(p.contract.multiply_adds(node) for node in nodes if node.op is p.contract)


def _rows_of(goal: Node, span: _Span, known: dict[tuple[Node, int, _Span], Node]) -> Node:
    """Return the `span` of `goal`'s leading axis, computed from the same span of what it reads."""
    pending = [(goal, 0)]
    while pending:
        node, axis = pending[-1]
        axes = _axes_read(node, axis)
        reads = [(arg, at) for arg, at in zip(node.args, axes, strict=False) if at is not None]
        if missing := [read for read in reads if (*read, span) not in known]:
            pending += missing
            continue
        pending.pop()
        if reads:
            pairs = zip(node.args, axes, strict=True)
            args = [arg if at is None else known[arg, at, span] for arg, at in pairs]
            known[node, axis, span] = on_behalf_of(node, _shortened, node, args, axis, span[1])
        else:
            known[node, axis, span] = p.narrow(node, axis, *span)
    return known[goal, 0, span]


def _axes_read(node: Node, axis: int) -> list[int | None]:
    """Return the axis of each argument that runs along `axis`, if `node` works on any length."""
    op = node.op
    moves = op in (p.broadcast, p.reshape, p.permute, p.slice_, p.pad, p.concat)
    computes = op in (p.contract, PARTIAL) or isinstance(op, p.Elementwise | p.Reduction)
    # A variable must stay whole, since derivatives are taken for it.
    if op is p.variable or not (moves or computes):
        return []
    return [own.index(axis) if axis in own else None for own in p.primitive_of(node).labels(node)]


def _shortened(node: Node, args: list[Node], axis: int, count: int) -> Node:
    params = p.resized_params(node, axis, count)
    return reapply(node, args) if params == node.params else p.primitive_of(node)(*args, **params)
