"""Rewrites of sums: long ones keep their digits, and padded slices among terms are joined."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import PRODUCT_PLUS
from gradatim.ir import Node, array_type, consumers, rebuild, toposort

_FEWEST_JOINED = 4
# Spread over lanes and chunks, this many terms are up to a thousand additions in turn. Beside a
# network there are more chunks, each with an accumulator of its own.
_LONG, _LONG_BESIDE_PRODUCTS = 2**16, 2**19
# A product with so few results is bound by memory, so that double precision costs it little.
_THIN = 32


class SumTree(NamedTuple):
    terms: list[Node]
    #: The two factors of each further term that is fused with its addition.
    products: list[Sequence[Node]]


class SumTrees:
    """The trees of additions whose inner results nothing else reads."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._readers, self._results = consumers(toposort(outputs)), set(outputs)

    def is_only_added(self, node: Node) -> bool:
        readers = self._readers[node]
        return node not in self._results and len(readers) == 1 and node in _addends(readers[0])

    def at(self, node: Node) -> SumTree | None:
        """Return the sum whose root is `node`, if it is one."""
        if not _addends(node) or self.is_only_added(node) or not node.type.inexact:
            return None
        pending, found = [node], SumTree([], [])
        while pending:
            term = pending.pop()
            if term is node or (_addends(term) and self.is_only_added(term)):
                pending += reversed(_addends(term))
                if term.op is PRODUCT_PLUS:
                    found.products.append(term.args[:2])
            else:
                found.terms.append(term)
        return found


def _addends(node: Node) -> Sequence[Node]:
    return node.args if node.op is p.add else node.args[2:] if node.op is PRODUCT_PLUS else ()


def keep_digits_of_long_sums(outputs: Sequence[Node]) -> list[Node]:
    """Add up many terms in double precision, and along their longest axis last.

    sum(x, axes=(0, 1))  →  float32(sum(sum(float64(x), axes=(1,)), axes=(0,)))
    """
    products = any(
        node.op is p.contract and node.ndim > 1 and node.type.size > _THIN
        for node in toposort(outputs)
    )
    longest = _LONG_BESIDE_PRODUCTS if products else _LONG

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op not in (p.reduce_sum, p.contract) or node.dtype.kind != "f":
            return None
        axes = zip(args[0].shape, p.primitive_of(node).labels(node)[0], strict=True)
        terms = math.prod(size for size, label in axes if label is not None and label < 0)
        if (node.op is p.contract and node.type.size > _THIN) or terms <= longest:
            return None
        wide = [p.convert(arg, dtype=np.dtype(np.float64)) for arg in args]
        if node.op is p.contract:
            return p.convert(p.contract(*wide, **node.params), dtype=node.dtype)
        (x,), summed = wide, node.params["axes"]
        last = max(summed, key=x.shape.__getitem__)
        first = tuple(axis for axis in summed if axis != last)
        total = p.reduce_sum(p.reduce_sum(x, axes=first), axes=(last - summed.index(last),))
        return p.convert(total, dtype=node.dtype)

    return rebuild(outputs, replace)


def join_pads(outputs: Sequence[Node]) -> Sequence[Node]:
    """Put the gradients of many slices side by side, where padding each costs quadratically.

    pad(a, 0:2) + pad(b, 2:5) + pad(c, 5:6) + …  →  concat(a, b, c, …)
    """
    if sum(node.op is p.pad for node in toposort(outputs)) < _FEWEST_JOINED:
        return outputs
    trees, known = SumTrees(outputs), dict[Node, Node]()

    def join(node: Node, args: list[Node]) -> Node | None:
        if not (found := trees.at(node)):
            return None
        assert not found.products
        terms = [known[term] for term in found.terms]
        bands = {term: band for term in terms if (band := _band(term))}
        if len(bands) < _FEWEST_JOINED or len({band.axis for band in bands.values()}) > 1:
            return None
        others = [term for term in terms if term not in bands]
        pieces: list[Node] = []
        last, end = None, 0
        for term in sorted(filter(bands.__contains__, terms), key=bands.__getitem__):
            axis, start, count = band = bands[term]
            if band == last:
                pieces[-1] = p.add(pieces[-1], term.args[0])
            elif start < end:
                others.append(term)
            else:
                pieces += [_zeros(node, axis, start - end), term.args[0]]
                last, end = band, start + count
        joined = p.concat(*pieces, _zeros(node, axis, node.shape[axis] - end), axis=axis)
        return p.total([joined, *others])

    return rebuild(outputs, join, known)


class _Band(NamedTuple):
    axis: int
    start: int
    length: int


def _band(node: Node) -> _Band | None:
    """Return where `node` puts its argument, if it pads one unbroken range along one axis."""
    if node.op is not p.pad:
        return None
    spans = list(zip(node.params["window"], p.whole(node.shape), strict=True))
    axis, *others = [axis for axis, (span, whole) in enumerate(spans) if span != whole]
    start, count, step = spans[axis][0]
    return _Band(axis, start, count) if (step == 1 or count == 1) and not others else None


def _zeros(like: Node, axis: int, size: int) -> Node:
    return p.full(array_type(p.resized(like.shape, axis, size), like.dtype), 0)
