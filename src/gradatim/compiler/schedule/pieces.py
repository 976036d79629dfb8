"""Let fused kernels read a `pad` or a `concat` where its pieces lie: index-set splitting.

A stencil's lines are grouped in boxes, in each of which they pass through the same pieces.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence

from gradatim import primitives as p
from gradatim.compiler.lowerings import JOINS
from gradatim.compiler.schedule.tree import Fused, Piecewise, Single
from gradatim.compiler.views import source_of
from gradatim.ir import Node
from gradatim.ir.sizes import symbolic

# Enough for the neighbours four deep on both sides, in three dimensions.
_MOST_BOXES = 81
_SHORTEST_LINE, _MOST_SPANS_OF_A_LINE = 16, 9


def pieces_of(join: Node) -> list[tuple[Node, p.Window]]:
    """Return each argument of a join, with the window that it fills."""
    if join.op is p.pad:
        return [(join.args[0], join.params["window"])]
    return [(arg, p.concat.window(join, index)) for index, arg in enumerate(join.args)]


def _spans(joins: Sequence[Node]) -> list[list[tuple[int, int, int]]]:
    windows = [window for join in joins for _, window in pieces_of(join)]
    spans = []
    for axis, size in enumerate(joins[0].shape):
        ends = {0, size, *[end for w in windows for end in (w[axis][0], sum(w[axis][:2]))]}
        spans.append([(a, b - a, 1) for a, b in itertools.pairwise(sorted(ends))])
    return spans


def boxes(joins: Sequence[Node]) -> Iterator[p.Window]:
    """Yield windows that cover all but the last axis, and cross the edge of no piece."""
    return itertools.product(*_spans(joins)[:-1])


def _suit(joins: Sequence[Node]) -> bool:
    """Whether the boxes are few, and the lines fill vectors and have few edges."""
    if symbolic(joins[0].shape) or any(len(join.args) > _MOST_BOXES for join in joins):
        return False
    windows = tuple(window for join in joins for _, window in pieces_of(join))
    if symbolic(windows) or any(step != 1 for window in windows for _, _, step in window):
        return False
    few = next(itertools.islice(boxes(joins), _MOST_BOXES, None), None) is None
    spans = _spans(joins)[-1]
    longest = max(count for _, count, _ in spans)
    return few and longest >= _SHORTEST_LINE and len(spans) <= _MOST_SPANS_OF_A_LINE


def without_copies(
    statements: Sequence[Fused | Single], stored: Container[Node]
) -> Iterator[Fused | Piecewise | Single]:
    """Yield `statements`, less the joins that only fused kernels read, and read whole."""
    singles = [statement for statement in statements if isinstance(statement, Single)]
    kernels = [statement for statement in statements if isinstance(statement, Fused)]
    joins = {node for node, _ in singles if node.op in JOINS and node not in stored}
    for node, producer in singles:
        joins -= set(map(source_of, producer.inputs if producer else node.args))
    for fused in kernels:
        joins -= {source_of(x) for x in fused.inputs if x not in joins}
    for fused in kernels:
        if (own := [x for x in fused.inputs if x in joins]) and not _suit(own):
            joins -= set(own)
    for statement in statements:
        if isinstance(statement, Fused):
            own = [x for x in statement.inputs if x in joins]
            yield Piecewise(statement, own) if own else statement
        elif statement.node not in joins:
            yield statement
