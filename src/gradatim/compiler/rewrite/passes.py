"""Changes to a graph that only matter to native code."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import (
    COPY,
    JOINT_SUM,
    MINUS_PRODUCT,
    PRODUCT_MINUS,
    PRODUCT_PLUS,
)
from gradatim.compiler.schedule.partition import Partition
from gradatim.compiler.views import VIEWS
from gradatim.ir import Node, array_type, consumers, rebuild, toposort

_FEWEST_JOINED = 4


def copy_before_reshapes(outputs: Sequence[Node]) -> list[Node]:
    """Make every reshape plain addressing: one that merges or splits axes reads a dense array."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        regroups = node.op is p.reshape and p.squeezed(node.shape) != p.squeezed(args[0].shape)
        return (
            p.reshape(COPY(args[0]), shape=node.shape) if regroups and args[0].op in VIEWS else None
        )

    return rebuild(outputs, replace)


def without_running_sums(outputs: Sequence[Node]) -> list[Node]:
    """Write each running sum as a few additions of itself, shifted twice as far each time."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is not p.cumulative_sum:
            return None
        (x,), axis = args, node.params["axis"]
        size = x.shape[axis]
        for shift in (1 << level for level in range(max(0, size - 1).bit_length())):
            done, earlier, later = (
                p.slice_(x, window=p.band(x.shape, axis, start, count))
                for start, count in ((0, shift), (0, size - shift), (shift, size - shift))
            )
            x = p.concat(done, p.add(earlier, later), axis=axis)
        return x

    return rebuild(outputs, replace)


def fuse_products(outputs: Sequence[Node]) -> list[Node]:
    """Join each product with the sum or difference that alone reads it.

    It is settled here, once, because a value may be computed in several kernels, and the gradient
    of a maximum looks for the argument that equals it.
    """
    readers, results = consumers(toposort(outputs)), set(outputs)

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op not in (p.add, p.sub) or node.dtype.kind != "f":
            return None
        # Equal products must cancel exactly, as in a cross product or a discriminant.
        if node.op is p.sub and all(arg.op is p.mul for arg in node.args):
            return None
        for side, (old, new) in enumerate(zip(node.args, args, strict=True)):
            if new.op is p.mul and len(readers[old]) == 1 and old not in results:
                op = PRODUCT_PLUS if node.op is p.add else (PRODUCT_MINUS, MINUS_PRODUCT)[side]
                return op(*new.args, args[1 - side])
        return None

    return rebuild(outputs, replace)


class _Sums:
    """Sees each tree of additions, whose inner results nothing else reads, as one sum."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._outputs = outputs
        self._readers, self._results = consumers(toposort(outputs)), set(outputs)
        #: The replacement of each node so far.
        self.known: dict[Node, Node] = {}

    def is_inner(self, node: Node) -> bool:
        return node not in self._results and [r.op for r in self._readers[node]] == [p.add]

    def rewritten(self, rewrite: Callable[[Node, list[Node]], Node | None]) -> list[Node]:
        """Return the outputs, with `rewrite(sum, terms)` in place of each sum that it answers."""

        def replace(node: Node, args: list[Node]) -> Node | None:
            if node.op is not p.add or self.is_inner(node) or not node.type.inexact:
                return None
            pending, terms = list(reversed(node.args)), []
            while pending:
                term = pending.pop()
                if term.op is p.add and self.is_inner(term):
                    pending += reversed(term.args)
                else:
                    terms.append(term)
            return rewrite(node, terms)

        return rebuild(self._outputs, replace, self.known)


def share_accumulators(outputs: Sequence[Node]) -> Sequence[Node]:
    """Gather the terms of each sum that add up the same rows, as a weight's gradient has many."""
    added = [arg for node in toposort(outputs) if node.op is p.add for arg in node.args]
    if sum(arg.op in (p.reduce_sum, p.contract) for arg in added) < 2:
        return outputs
    sums, partition = _Sums(outputs), Partition(outputs)

    def gather(node: Node, terms: list[Node]) -> Node | None:
        groups: dict[Hashable, list[Node]] = defaultdict(list)
        for index, term in enumerate(terms):
            rows = partition.summed_rows(term) if sums.is_inner(term) else None
            key = index if rows is None else (rows, partition.earliest[term])
            groups[key].append(sums.known[term])
        if node in partition.rows or len(groups) == len(terms):
            return None
        return p.total(
            JOINT_SUM(*group) if len(group) > 1 else group[0] for group in groups.values()
        )

    return sums.rewritten(gather)


def join_pads(outputs: Sequence[Node]) -> Sequence[Node]:
    """Put the gradients of many slices side by side, where padding each costs quadratically."""
    if sum(node.op is p.pad for node in toposort(outputs)) < _FEWEST_JOINED:
        return outputs
    sums = _Sums(outputs)

    def join(node: Node, terms: list[Node]) -> Node | None:
        terms = [sums.known[term] for term in terms]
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

    return sums.rewritten(join)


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
