"""Find which entries of a tangent each entry of a linear graph can depend on.

    t            {0} {1} {2}
    t[1:]        {1} {2}
    a * t[1:] - t[:-1]      {0, 1} {1, 2}

A primitive with no rule here links all that its axis labels don't keep apart, so every primitive
has a pattern that is safe.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.control.loops import LOOP, MAPPED_LOOP
from gradatim.control.per_order import PER_ORDER
from gradatim.control.reverse_only import REVERSE_ONLY
from gradatim.control.switches import SWITCH
from gradatim.ir import Array, Node, TupleType, array_type, dependents, placeholder
from gradatim.ir.graph import PICK
from gradatim.sparse._known import Known
from gradatim.sparse._loops import through_loop
from gradatim.sparse._sets import (
    MOST_ENTRIES,
    Pattern,
    Sets,
    incidence,
    merged,
    product,
    union,
)

_MOVES = (p.broadcast, p.permute, p.slice_, p.pad, p.concat)
_RUNNING = (p.cumulative_sum, p.recurrence)


def pattern_of(output: Node, tangent: Node, known: Known) -> Pattern:
    """Return the pattern of the matrix that takes `tangent` to `output`, both flattened."""
    sets = Sets(tangent.type.size)
    (found,) = patterns([output], {tangent: sets.identity(sets.columns)}, sets, known)
    pattern = sets.expanded(found)
    # The matrices are declared canonical, so that SciPy need not check each one.
    pattern.sum_duplicates()
    return pattern


def patterns(
    outputs: Sequence[Node], sources: Mapping[Node, Pattern], sets: Sets, known: Known
) -> list[Pattern]:
    """Return the pattern of each output, from those of the `sources`."""
    path = [node for node in dependents(outputs, sources) if node not in sources]
    last_readers = {arg: node for node in path for arg in _read_by(node)}
    last_readers.update((output, output) for output in outputs)
    walk = _Walk(sources, sets, known)
    for node in path:
        walk.visit(node)
        for arg in _read_by(node):
            if last_readers[arg] is node:
                walk.found.pop(arg, None)
    return list(map(walk.of, outputs))


def _read_by(node: Node) -> Sequence[Node]:
    return node.args[0].args if node.op is PICK else node.args


def _numbered(shape: Sequence[int], first: int = 0) -> Array:
    return np.arange(first, first + math.prod(shape)).reshape(shape)


class _Walk:
    def __init__(self, sources: Mapping[Node, Pattern], sets: Sets, known: Known) -> None:
        self.found = dict(sources)
        self._sets, self._known = sets, known
        self._results: dict[Node, Sequence[Pattern]] = {}

    def of(self, node: Node) -> Pattern:
        return self.found[node] if node in self.found else self._sets.empty(node.type.size)

    def visit(self, node: Node) -> None:
        if node.op is LOOP:
            given = {i: self.found[arg] for i, arg in enumerate(node.args) if arg in self.found}
            self._results[node] = through_loop(node, given, self._sets, self._known, patterns)
        elif node.op is MAPPED_LOOP:
            self._results[node] = self._inside(
                node, lambda args: p.results(MAPPED_LOOP.in_lockstep(node, args))
            )
        elif node.op is PER_ORDER:
            self._results[node] = self._inside(node, PER_ORDER.graph(node).apply)
        elif node.op is SWITCH:
            branches = [self._inside(node, body.apply) for body in node.params["branches"]]
            self._results[node] = list(map(union, zip(*branches, strict=True)))
        elif node.op is REVERSE_ONLY:
            self._results[node] = self._through_transpose(node)
        elif not isinstance(node.type, TupleType):
            self.found[node] = self._pattern(node)

    def _pattern(self, node: Node) -> Pattern:
        op, args = node.op, node.args
        if node.type.size == 0:
            return self._sets.empty(0)
        if op is PICK and args[0] in self._results:
            return self._results[args[0]][node.params["index"]]
        if op is p.reshape:
            return self.of(args[0])
        if op in _MOVES:
            return self._moved(node)
        if op in (p.gather, p.scatter_add):
            index = self._known.value(args[1], pin=True)
            if index is not None:
                return self._moved(node, index) if op is p.gather else self._added(node, index)
        if op is p.where and (taken := self._known.value(args[0])) is not None:
            return union([self._only(args[1], taken), self._only(args[2], ~taken)])
        if op is p.mul:
            x, factor = args if args[0] in self.found else args[::-1]
            if not p.uniform_value(factor) and (value := self._known.value(factor)) is not None:
                return self._only(x, value != 0)
        if op in _RUNNING and node.type.size * node.shape[node.params["axis"]] < MOST_ENTRIES // 4:
            return self._running(node)
        operands = [pair for pair in p.labelled_operands(node) if pair[0] in self.found]
        return union([self._by_labels(node, *pair) for pair in operands] or [self.of(node)])

    def _moved(self, node: Node, *index: Array) -> Pattern:
        """Run the primitive on the entries' numbers. They start at 1, since it pads with 0."""
        args = node.args[: len(node.args) - len(index)]
        firsts = np.cumsum([1, *[arg.type.size for arg in args]])
        numbers = [_numbered(arg.shape, first) for arg, first in zip(args, firsts, strict=False)]
        types = [array_type(arg.shape, p.INDEX) for arg in node.args]
        moved = p.primitive_of(node).evaluator(*types, **node.params)(*numbers, *index)
        return self._sets.taken(self._sets.stacked(list(map(self.of, args))), np.asarray(moved) - 1)

    def _added(self, node: Node, index: Array) -> Pattern:
        targets = np.take_along_axis(_numbered(node.shape), index, node.params["axis"])
        return merged(self.of(node.args[0]), targets, node.type.size)

    def _only(self, x: Node, mask: Array) -> Pattern:
        if x not in self.found or mask.all():
            return self.of(x)
        return self._sets.taken(self.found[x], np.where(mask, _numbered(x.shape), -1))

    def _running(self, node: Node) -> Pattern:
        lines = np.moveaxis(_numbered(node.shape), node.params["axis"], -1)
        later, earlier = np.tril_indices(lines.shape[-1])
        links = incidence(lines[..., later], lines[..., earlier], (lines.size, lines.size))
        return product(links, union(list(map(self.of, node.args))))

    def _by_labels(self, node: Node, x: Node, labels: p.Labels) -> Pattern:
        """Unite the entries of `x` along the axes that mix, and repeat that over the result."""
        if labels == tuple(range(node.ndim)) and x.shape == node.shape:
            return self.found[x]
        kept = {to: axis for axis, to in enumerate(labels) if to is not None and to >= 0}
        groups = _numbered([n if axis in kept.values() else 1 for axis, n in enumerate(x.shape)])
        united = merged(self.found[x], np.broadcast_to(groups, x.shape), groups.size)
        order = [kept[to] for to in sorted(kept)]
        groups = groups.transpose(*order, *[axis for axis in range(x.ndim) if axis not in order])
        shape = [x.shape[kept[to]] if to in kept else 1 for to in range(node.ndim)]
        return self._sets.taken(united, np.broadcast_to(groups.reshape(shape), node.shape))

    def _inside(self, node: Node, build: Callable[[list[Node]], list[Node]]) -> list[Pattern]:
        """Return the patterns of what `build` makes of the arguments of `node`."""
        args = [placeholder(arg.type) if arg in self.found else arg for arg in node.args]
        sources = {x: self.of(arg) for x, arg in zip(args, node.args, strict=True) if x is not arg}
        return patterns(build(args), sources, self._sets, self._known)

    def _through_transpose(self, node: Node) -> list[Pattern]:
        """Turn round the pattern of a rule that only reverse mode can apply."""
        body = node.params["body"]
        count = len(node.args) - len(body.outputs)
        seeds = [placeholder(x.type) for x in body.inputs[count:]]
        firsts = np.cumsum([0, *[seed.type.size for seed in seeds]]).tolist()
        inner = Sets(firsts[-1])
        sources = {x: inner.identity(x.type.size, at) for x, at in zip(seeds, firsts, strict=False)}
        pulled = patterns(body.apply([*node.args[:count], *seeds]), sources, inner, self._known)
        links = inner.expanded(inner.stacked(pulled)).T.tocsr()
        whole = product(links, self._sets.stacked(list(map(self.of, node.args[count:]))))
        if any(arg in self.found for arg in node.args[:count]):
            # It is the derivative of the rule for a residual, of which nothing more is known.
            residuals = self._sets.stacked(list(map(self.of, node.args[:count])))
            everything = merged(residuals, np.zeros(residuals.shape[0], int), 1)
            whole = whole + self._sets.taken(everything, np.zeros(firsts[-1], int))
        return [whole[start:stop] for start, stop in itertools.pairwise(firsts)]
