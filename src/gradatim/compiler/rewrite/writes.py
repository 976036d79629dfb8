"""Keep an array that is written part by part as its parts, so that no write copies the rest.

    u1 = where(pad(true, 1), pad(f(u0[0]), 1), u0)         a = f(u0[0])
    u2 = where(pad(true, 2), pad(f(u1[1]), 2), u1)    →    b = f(a)
    return u2                                              return concat(u0[:1], a, b, u0[3:])

This is scalar replacement of aggregates, along one axis. It serves the gradient too, which clears
one part of a cotangent and adds to another at each step. An array is a persistent binary tree over
the intervals between the ends of all the windows, so a write takes logarithmic time to compile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.ir import BOOL, CONSTANT, Array, Graph, Node, Shape, toposort
from gradatim.ir.graph import reapply
from gradatim.ir.origins import attributed
from gradatim.ir.sizes import symbolic

# With fewer windows, copying the array for each costs little.
_FEWEST_WINDOWS = 8
# An operation that would be repeated for more parts than this is done on the whole array.
_MOST_PARTS = 4
# If the whole array is needed at most steps, the parts to join outnumber the nodes by this much.
_MOST_GROWTH = 4
_BY_PARTS = (p.where, p.add, p.sub, p.neg, p.logical_and, p.logical_or, p.logical_not)


class _Part(NamedTuple):
    """The entries of `node`, which begins at `start` along the axis. It may reach further."""

    node: Node
    start: int
    #: Whether it is a pad's zeros, which add nothing.
    padding: bool = False


class _Halves(NamedTuple):
    first: _Tree
    second: _Tree


_Tree: TypeAlias = "_Part | _Halves"


class _TooManyParts(Exception):
    pass


def split_written_arrays(graph: Graph) -> Graph:
    """Return `graph`, with each array that is written in many windows kept as its parts."""
    outputs: Sequence[Node] = graph.outputs
    nodes = toposort(outputs)
    writes = [n for n in nodes if n.op is p.where and n.args[0].op is p.pad]
    if len(writes) < _FEWEST_WINDOWS:
        return graph
    windows: dict[Shape, set[p.Window]] = defaultdict(set)
    for node in nodes:
        if node.op is p.pad:
            windows[node.shape].add(node.params["window"])
    for shape in dict.fromkeys(node.shape for node in writes):
        by_axis = zip(*windows[shape], strict=True)
        spans = [{span[:2] for span in own if _is_band(span)} for own in by_axis]
        axis = max(range(len(shape)), key=lambda axis: len(spans[axis]))
        if len(spans[axis]) >= _FEWEST_WINDOWS:
            ends = {0, shape[axis], *[end for a, count in spans[axis] for end in (a, a + count)]}
            outputs = _Splitter(shape, axis, sorted(ends), len(nodes)).rewritten(outputs)
    return Graph(graph.inputs, tuple(outputs))


def _is_band(span: tuple[int, int, int]) -> bool:
    return span[2] == 1 or span[1] == 1


def _extent(span: tuple[int, int, int]) -> tuple[int, int]:
    start, count, step = span
    first, last = sorted([start, start + (count - 1) * step])
    return first, last + 1


def _grown(leaf: Callable[[int, int], _Part | None], low: int, high: int) -> _Tree:
    """Return the tree that is halved until `leaf` gives a part."""
    middle = (low + high) // 2
    return leaf(low, high) or _Halves(_grown(leaf, low, middle), _grown(leaf, middle, high))


class _Splitter:
    """Rewrites the arrays of one shape. A tree covers the intervals from `low` to `high`."""

    def __init__(self, shape: Shape, axis: int, ends: list[int], nodes: int) -> None:
        self._shape, self._axis, self._ends = shape, axis, ends
        self._numbers = {end: number for number, end in enumerate(ends)}
        self._count = len(ends) - 1
        self._trees: dict[Node, _Tree] = {}
        self._copies: dict[Node, Node] = {}
        #: For each array, the range along the axis outside which nothing reads it.
        self._live: dict[Node, tuple[int, int]] = {}
        #: For some arrays, a mask outside which they are known to be zero.
        self._supports: dict[Node, Array] = {}
        self._budget = _MOST_GROWTH * nodes
        self._allowance = 0

    def rewritten(self, outputs: Sequence[Node]) -> Sequence[Node]:
        nodes = toposort(outputs)
        self._find_live_ranges(nodes, outputs)
        try:
            for node in attributed(nodes):
                self._add(node)
            return list(map(self._whole, outputs))
        except _TooManyParts:
            return outputs

    def _find_live_ranges(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        everything, live = (0, self._shape[self._axis]), self._live
        live |= dict.fromkeys(outputs, everything)
        for node in reversed(nodes):
            for arg in (arg for arg in node.args if arg.shape == self._shape):
                start, stop = live[node] if node.op in _BY_PARTS else everything
                if node.op is p.slice_:
                    start, stop = _extent(node.params["window"][self._axis])
                first, last = live.get(arg, (start, stop))
                live[arg] = min(first, start), max(last, stop)

    def _add(self, node: Node) -> None:
        if node.op is p.slice_ and node.args[0] in self._trees:
            self._copies[node] = self._read(node.args[0], node.params["window"])
        elif node.shape == self._shape and (tree := self._by_parts(node)):
            self._trees[node] = tree
            self._note_support(node)
        else:
            self._copies[node] = reapply(node, list(map(self._whole, node.args)))

    def _by_parts(self, node: Node) -> _Tree | None:
        if node.op is p.pad:
            return self._padded(node)
        if node.op not in _BY_PARTS or not any(arg in self._trees for arg in node.args):
            return None
        trees = [self._operand(arg, node) for arg in node.args]
        self._allowance = _MOST_PARTS
        return self._combined(node, trees, 0, self._count)

    def _padded(self, node: Node) -> _Tree | None:
        window, axis = node.params["window"], self._axis
        start, count, _ = window[axis]
        first, last = self._numbers.get(start), self._numbers.get(start + count)
        if first is None or last is None or not _is_band(window[axis]):
            return None
        shape = p.resized(self._shape, axis, count)
        inner = (*window[:axis], (0, count, 1), *window[axis + 1 :])
        part = _Part(p.pad(self._whole(node.args[0]), window=inner, shape=shape), start)

        def leaf(low: int, high: int) -> _Part | None:
            if high <= first or last <= low:
                return _Part(p.full(node.type, 0), 0, padding=True)
            return part if first <= low and high <= last else None

        return _grown(leaf, 0, self._count)

    def _operand(self, arg: Node, reader: Node) -> _Tree:
        """Return the tree of `arg`. A gradient's masks are constants, true over long ranges."""
        if arg in self._trees:
            return self._trees[arg]
        whole, value = _Part(self._copies[arg], 0), _known_mask(arg)
        if value is None or symbolic(self._shape[self._axis]):
            return whole
        if _clears(reader) and arg is reader.args[0] and reader.args[1] in self._supports:
            # What is zero already needs no clearing.
            value = value | ~self._supports[reader.args[1]]
        lines = np.moveaxis(value, self._axis, 0).reshape(value.shape[self._axis], -1)
        if len(lines) == 1:
            return whole
        trues, falses = (np.append(0, np.cumsum(x)) for x in (lines.all(1), ~lines.any(1)))

        def leaf(low: int, high: int) -> _Part | None:
            start, stop = self._ends[low], self._ends[high]
            counts = trues[stop] - trues[start], falses[stop] - falses[start]
            if stop - start in counts:
                return _Part(p.full(arg.type, bool(counts[0])), 0)
            final = high - low == 1 or not any(counts) or self._is_dead(reader, low, high)
            return whole if final else None

        return _grown(leaf, 0, self._count)

    def _note_support(self, node: Node) -> None:
        if symbolic(self._shape):
            return
        if _clears(node) and (mask := _known_mask(node.args[0])) is not None:
            # A mask of whole lines needs none, as its tree has few parts.
            if mask.size > self._shape[self._axis]:
                self._supports[node] = mask
        elif node.op is p.add and any(arg in self._supports for arg in node.args):
            support = np.zeros(self._shape, BOOL)
            for arg in node.args:
                if arg.op is p.pad:
                    p.slice_.evaluator(arg.type, window=arg.params["window"])(support)[...] = True
                else:
                    support |= self._supports.get(arg, True)
            self._supports[node] = support

    def _is_dead(self, node: Node, low: int, high: int) -> bool:
        start, stop = self._live[node]
        return self._ends[high] <= start or stop <= self._ends[low]

    def _combined(self, node: Node, trees: Sequence[_Tree], low: int, high: int) -> _Tree | None:
        """Apply the operation of `node`, or return `None` if that takes too many new parts."""
        if self._is_dead(node, low, high):
            return _Part(p.full(node.type, 0), 0)
        if (known := _shortcut(node, trees)) is not None:
            return known
        parts = [tree for tree in trees if isinstance(tree, _Part)]
        if len(parts) == len(trees):
            self._allowance -= 1
            start, stop = self._ends[low], self._ends[high]
            result = p.primitive_of(node)(*[self._cut(part, start, stop) for part in parts])
            return _Part(result, start) if self._allowance >= 0 else None
        firsts, seconds = zip(
            *[t if isinstance(t, _Halves) else (t, t) for t in trees], strict=True
        )
        middle = (low + high) // 2
        first = self._combined(node, firsts, low, middle)
        second = first and self._combined(node, seconds, middle, high)
        if not first or not second:
            return None
        return first if isinstance(first, _Part) and first == second else _Halves(first, second)

    def _cut(self, part: _Part, start: int, stop: int) -> Node:
        return p.narrow(part.node, self._axis, start - part.start, stop - start)

    def _runs(
        self, tree: _Tree, low: int, high: int, start: int, stop: int
    ) -> Iterator[tuple[_Part, int, int]]:
        """Yield the parts from `start` to `stop` along the axis, each with its own two ends."""
        first, last = max(start, self._ends[low]), min(stop, self._ends[high])
        if first >= last:
            return
        if isinstance(tree, _Part):
            yield tree, first, last
        else:
            yield from self._runs(tree.first, low, middle := (low + high) // 2, start, stop)
            yield from self._runs(tree.second, middle, high, start, stop)

    def _joined(self, node: Node, start: int, stop: int) -> Node:
        runs: list[tuple[_Part, int, int]] = []
        for part, first, last in self._runs(self._trees[node], 0, self._count, start, stop):
            runs.append((part, runs.pop()[1] if runs and runs[-1][0] == part else first, last))
        self._budget -= len(runs)
        if self._budget < 0:
            raise _TooManyParts
        return p.concat(*[self._cut(*run) for run in runs], axis=self._axis)

    def _read(self, node: Node, window: p.Window) -> Node:
        axis = self._axis
        start, count, step = window[axis]
        first, stop = _extent(window[axis])
        inner = (*window[:axis], (start - first, count, step), *window[axis + 1 :])
        return p.slice_(self._joined(node, first, stop), window=inner)

    def _whole(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._joined(node, 0, self._shape[self._axis])
        return self._copies[node]


def _known_mask(node: Node) -> Array | None:
    mask = node.args[0] if node.op is p.broadcast else node
    if mask.op is not CONSTANT or mask.dtype != BOOL:
        return None
    value: Array = mask.params["value"].reshape(p.aligned(mask.shape, node.ndim))
    return value


def _clears(node: Node) -> bool:
    return node.op is p.where and p.uniform_value(node.args[2]) == 0


def _uniform(tree: _Tree) -> object:
    return p.uniform_value(tree.node) if isinstance(tree, _Part) else None


def _shortcut(node: Node, trees: Sequence[_Tree]) -> _Tree | None:
    """Return the result of `node` for `trees`, where that takes no work."""
    first, last = trees[0], trees[-1]
    first_pads, last_pads = (isinstance(tree, _Part) and tree.padding for tree in (first, last))
    if node.op is p.where:
        known = _uniform(first)
        return None if known is None else trees[1 if known else 2]
    if node.op is p.logical_not:
        known = _uniform(first)
        return None if known is None else _Part(p.full(node.type, not known), 0)
    if node.op in (p.logical_and, p.logical_or):
        for tree, other in ((first, last), (last, first)):
            if (known := _uniform(tree)) is not None:
                return tree if known == (node.op is p.logical_or) else other
        return None
    return first if last_pads else last if first_pads and node.op is p.add else None
