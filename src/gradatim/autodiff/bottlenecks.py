"""In a reverse pass, go forward through a network whose input is one number for each row.

A force field's filters are such a network, of the distance r along each edge:

    δw = (act'(z) * (basis'(r) * δr) @ a) @ b   →   δw = w'(r) * δr

Forward mode finds w'(r) for the price of the way back, and in the same pass over the rows as w. A
later pass then needs those two alone, and none of the hidden layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.linearize import Shortcut, linearize
from gradatim.autodiff.support import Supports
from gradatim.ir import Node, Type, dependents

_LINEAR = (p.contract, p.reduce_sum, p.broadcast, p.reshape, p.permute, p.slice_, p.concat, p.pad)


class Origin(NamedTuple):
    """Each entry of a node depends on the inputs through one entry of `root`."""

    root: Node
    #: Where the node has the axes of `root`, less those of size one.
    axes: tuple[int, ...]
    #: Whether a matrix product lies between.
    layered: bool = False


def through_bottlenecks(outputs: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, Shortcut]:
    """Return a rule for each result of such a network, on the way from `inputs` to `outputs`."""
    given, origins, ends = set(inputs), dict[Node, Origin](), dict.fromkeys(outputs)
    for node in dependents(outputs, given):
        origins[node] = (None if node in given else inherited(node, origins)) or own_origin(node)
        if origins[node].root is node:
            ends |= dict.fromkeys(node.args)
    results: dict[Node, list[Node]] = defaultdict(list)
    for node in ends:
        if node in origins and origins[node].layered:
            results[origins[node].root].append(node)
    rules, supports = {}, Supports()
    for root, nodes in results.items():
        slopes = linearize(nodes, {root: p.full(root.type, 1)}, jvp=supports.jvp)
        for node, slope in zip(nodes, slopes, strict=True):
            rules[node] = Shortcut([root], partial(_tangent, slope, origins[node].axes))
    return rules


def own_origin(node: Node) -> Origin:
    real = node.dtype.kind == "f"
    return Origin(node, tuple(axis for axis, size in enumerate(node.shape) if real and size != 1))


def inherited(node: Node, origins: dict[Node, Origin]) -> Origin | None:
    """Return the origin that `node` shares with its arguments, if it keeps their rows apart."""
    plain = isinstance(node.op, p.Elementwise) and node.op is not p.variable
    if not (plain or node.op in _LINEAR) or node.dtype.kind != "f" or not node.op.differentiable:
        return None
    found, layered = set(), False
    for arg, labels in zip(node.args, p.primitive_of(node).labels(node), strict=True):
        if arg in origins and arg.type.inexact:
            root, axes, behind = origins[arg]
            found.add((root, tuple(labels[axis] for axis in axes)))
            layered |= behind
    if len(found) != 1 or (layered and node.op is p.broadcast):
        return None
    root, moved = found.pop()
    kept = tuple(label for label in moved if label is not None and label >= 0)
    if not kept or kept != moved or list(kept) != sorted(kept):
        return None
    return Origin(root, kept, layered or node.op is p.contract)


def _tangent(slope: Node | None, axes: tuple[int, ...], changes: p.Tangents) -> Node | None:
    (change,) = changes
    return slope and change and p.mul(slope, spread(change, axes, slope.type))


def spread(x: Node, axes: Sequence[int], type: Type) -> Node:
    """Repeat `x`, whose long axes are `axes` of an array of this `type`, along all the others."""
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(type.shape))
    return p.broadcast(p.reshape(p.convert(x, dtype=type.dtype), shape=shape), shape=type.shape)
