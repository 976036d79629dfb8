"""Cut a graph into segments that run in turn: compiled ones, and calls of the host between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.rewrite.constants import is_constant
from gradatim.compiler.schedule import cost
from gradatim.compiler.views import source_of
from gradatim.ir import Graph, Node, placeholder, rebuild
from gradatim.ir.graph import PICK
from gradatim.primitives.logic import Predicate

# Fewer entries stay in the cache, and don't repay a longer compilation.
_FEWEST_STORED = 2**16
# How many nodes a segment may repeat for each of its own.
_MOST_GROWTH = 2


class Segment(NamedTuple):
    on_host: bool
    #: The nodes of the whole that the inputs and the outputs of `graph` stand for.
    reads: list[Node]
    makes: list[Node]
    graph: Graph


def cut_in_segments(
    graph: Graph, nodes: Sequence[Node], obstacles: Container[Node], recompute: bool = False
) -> list[Segment]:
    """Cut the graph, so that the segments on the host have the obstacles, and the others the rest.

    With `recompute`, a compiled one repeats earlier work where that is quicker than storing it.
    """
    numbers, last = _numbered(nodes, obstacles)
    members: dict[int, list[Node]] = defaultdict(list)
    for node, index in numbers.items():
        members[index].append(node)
    makes: dict[int, dict[Node, None]] = defaultdict(dict)
    for node in graph.outputs:
        makes[numbers.get(node, last)][node] = None
    recomputation = _Recomputation(numbers)
    segments = []
    # From the end, since a segment makes only what the later ones turn out to read.
    for index in range(last, -1, -1):
        if not (made := list(makes[index])):
            continue
        here = _needed(made, members[index])
        if recompute and index % 2 == 0:
            here += recomputation.worthwhile(here, index)
        inside, used = set(here), [*made, *[arg for node in here for arg in node.args]]
        earlier = [node for node in used if not is_constant(node) and node not in inside]
        inputs = {node: placeholder(node.type) for node in earlier}
        for node in filter(numbers.__contains__, inputs):
            makes[numbers[node]][node] = None
        part = Graph(tuple(inputs.values()), tuple(rebuild(made, known=dict(inputs))))
        segments.append(Segment(index % 2 == 1, list(inputs), made, part))
    return segments[::-1]


def _numbered(nodes: Sequence[Node], obstacles: Container[Node]) -> tuple[dict[Node, int], int]:
    """Return the segment of each node that computes, odd on the host, and a last odd number."""
    numbers: dict[Node, int] = {}
    for node in nodes:
        if node.args:
            ready = max(numbers.get(arg, 0) for arg in node.args)
            numbers[node] = ready + (ready % 2 != (node in obstacles))
    # Other work waits for its first reader, so that it stays in one piece.
    last = max(numbers.values(), default=0) + 1 | 1
    needed: dict[Node, int] = {}
    for node in reversed(numbers):
        if node not in obstacles:
            numbers[node] = needed.get(node, last) // 2 * 2
        for arg in node.args:
            needed[arg] = min(needed.get(arg, last), numbers[node])
    # No tuple crosses from one segment to another.
    numbers.update({node: numbers[node.args[0]] for node in numbers if node.op is PICK})
    return numbers, last


def _needed(made: Sequence[Node], members: Sequence[Node]) -> list[Node]:
    """Return those of `members`, which are in order, that lead to `made`."""
    wanted = set(made)
    for node in reversed(members):
        if node in wanted:
            wanted.update(node.args)
    return [node for node in members if node in wanted]


class _Recomputation:
    """Decides whether a compiled segment computes again what an earlier one could store for it.

    Where NumPy cuts a training step in two, the backward half reads every layer's values. Inside
    its tiles it can often make them in less time than they take to go through memory.
    """

    def __init__(self, numbers: Mapping[Node, int]) -> None:
        self._numbers = numbers
        self._comparisons: dict[Node, list[Node]] = defaultdict(list)
        for node in numbers:
            if isinstance(node.op, Predicate) and node.args[0].type.inexact:
                sides = set(map(source_of, node.args))
                if len(sides) == 2 and not any(map(is_constant, sides)):
                    for side in sides:
                        self._comparisons[side].append(node)

    def worthwhile(self, own: Sequence[Node], index: int) -> list[Node]:
        """Return the nodes that segment `index` should repeat: all the native work, or none.

        A repeated value may be rounded otherwise. Were a median kept and its arguments repeated,
        the user's `x <= median` might miss the entry that it came from.
        """
        seen = set(own)
        pending = list(dict.fromkeys(a for node in own for a in node.args if a not in seen))
        seen.update(pending)
        stored = list(filter(self._is_native, pending))
        repeated: list[Node] = []
        from_host: list[Node] = []
        while pending:
            if not self._is_native(node := pending.pop()):
                continue
            repeated.append(node)
            new = [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(new)
            pending += new
            from_host += filter(self._is_on_host, new)
            if len(repeated) > _MOST_GROWTH * len(own):
                return []
        # Without a product there are no tiles, and the values would go through memory anyway.
        if not any(node.op is p.contract for node in repeated):
            return []
        again = cost.total(repeated) + cost.IN_ARRAY * sum(node.type.size for node in from_host)
        if cost.worth_storing(stored, cost.IN_ARRAY, again):
            return []
        large = sum(node.type.size for node in stored) >= _FEWEST_STORED
        return repeated if large and self._compares_alike(repeated, index) else []

    def _compares_alike(self, repeated: Sequence[Node], index: int) -> bool:
        """Whether no repeated value is compared with one that may come of its first version."""
        return not any(
            self._numbers[test] > index or any(self._is_on_host(source_of(a)) for a in test.args)
            for node in repeated
            for test in self._comparisons.get(node, ())
        )

    def _is_native(self, node: Node) -> bool:
        return self._numbers.get(node, 1) % 2 == 0

    def _is_on_host(self, node: Node) -> bool:
        return self._numbers.get(node, 0) % 2 == 1
