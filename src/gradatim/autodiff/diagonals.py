"""Take a matrix's entries from a cheaper formula for its diagonal, if no others are read.

    h = with_diagonal(hessian, d);  h[0, 0] + h[1, 1]   →   d[0] + d[1]
    h = with_diagonal(hessian, d);  h @ v               →   hessian @ v

So the trace of a large Hessian is a Laplacian, and the matrix is never computed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.ir import Array, Node, Op, constant, consumers, rebuild, toposort

#: The name of an operator that gives its first argument, whose diagonal is its second. The planner
#: keeps it as a node of `WITH_DIAGONAL` until the rest is decomposed.
NAME = "gradatim.with_diagonal"
WITH_DIAGONAL = Op(NAME)

_VIEWS = (p.reshape, p.permute, p.slice_, p.stop_gradient)


class _View(NamedTuple):
    matrix: Node
    #: For each entry, its place on the diagonal, or -1.
    places: Array
    cut: bool = False


def read_diagonals(outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` with no node of `WITH_DIAGONAL` left."""
    nodes = toposort(outputs)
    views: dict[Node, _View] = {}
    for node in nodes:
        if node.op is WITH_DIAGONAL:
            places = np.diag(np.arange(1, node.args[1].shape[0] + 1)) - 1
            views[node] = _View(node, places.reshape(node.shape))
        elif node.op in _VIEWS and node.args[0] in views:
            matrix, places, cut = views[node.args[0]]
            move = p.primitive_of(node).evaluator(node.args[0].type, **node.params)
            views[node] = _View(matrix, move(places), cut or node.op is p.stop_gradient)
    if not views:
        return list(outputs)
    readers = consumers(nodes)
    ends = {n for n in views if n in outputs or any(r not in views for r in readers[n])}
    whole = {views[node].matrix for node in ends if (views[node].places < 0).any()}
    known: dict[Node, Node] = {}

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node not in ends or views[node].matrix in whole:
            return args[0] if node.op is WITH_DIAGONAL else None
        matrix, places, cut = views[node]
        entries = p.gather(known[matrix.args[1]], constant(np.ravel(places), p.INDEX), axis=0)
        return p.reshape(p.stop_gradient(entries) if cut else entries, shape=node.shape)

    return rebuild(outputs, replace, known)
