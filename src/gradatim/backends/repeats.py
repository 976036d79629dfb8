"""Decide whether a native part computes again what an earlier one could hand to it.

Where NumPy cuts a training step in two, the backward half reads every layer's values. Inside
its tiles it can often make them in less time than they take to go through memory.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.views import VIEWS, source_of
from gradatim.ir import CONSTANT, Node
from gradatim.primitives.logic import Predicate

# Costs for each entry, in multiply-adds of a matrix product.
_STORED, _COMPUTED = 80, 6
# Fewer entries stay in the cache, and don't repay a longer compilation.
_FEWEST_STORED = 2**16
# How many nodes a part may repeat for each of its own.
_MOST_GROWTH = 2


class Repeats:
    """`turn` numbers the part of each node that computes. Odd parts run on the host."""

    def __init__(self, turn: Mapping[Node, int]) -> None:
        self._turn = turn
        self._comparisons: dict[Node, list[Node]] = defaultdict(list)
        for node in turn:
            if isinstance(node.op, Predicate) and node.args[0].type.inexact:
                sides = set(map(source_of, node.args))
                if len(sides) == 2 and all(side.op is not CONSTANT for side in sides):
                    for side in sides:
                        self._comparisons[side].append(node)

    def worthwhile(self, own: Sequence[Node], index: int) -> list[Node]:
        """Return the nodes that part `index` should repeat: all the native work it reads, or none.

        A repeated value may be rounded otherwise. Were a maximum kept and its arguments repeated,
        its gradient might find no argument equal to it.
        """
        seen = set(own)
        pending = list(dict.fromkeys(a for node in own for a in node.args if a not in seen))
        seen.update(pending)
        stored = sum(node.type.size for node in pending if self._is_native(node))
        if stored < _FEWEST_STORED:
            return []
        budget, repeated = _STORED * stored, []
        while pending:
            if not self._is_native(node := pending.pop()):
                continue
            repeated.append(node)
            new = [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(new)
            pending += new
            budget -= _work(node) + _STORED * sum(a.type.size for a in new if self._is_on_host(a))
            if budget < 0 or len(repeated) > _MOST_GROWTH * len(own):
                return []
        has_tiles = any(node.op is p.contract for node in repeated)
        return repeated if has_tiles and self._compares_alike(repeated, index) else []

    def _compares_alike(self, repeated: Sequence[Node], index: int) -> bool:
        """Whether no repeated value is compared with one that may come of its first version."""
        return not any(
            self._turn[test] > index or any(self._is_on_host(source_of(a)) for a in test.args)
            for node in repeated
            for test in self._comparisons.get(node, ())
        )

    def _is_native(self, node: Node) -> bool:
        return self._turn.get(node, 1) % 2 == 0

    def _is_on_host(self, node: Node) -> bool:
        return self._turn.get(node, 0) % 2 == 1


def _work(node: Node) -> int:
    if node.op is p.contract:
        return p.contract.multiply_adds(node)
    return 0 if node.op in VIEWS else _COMPUTED * max(node.type.size, node.args[0].type.size)
