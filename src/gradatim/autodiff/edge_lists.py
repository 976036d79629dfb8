"""Move work from the edges of a graph to its nodes, which are far fewer, before differentiating.

A layer on gathered rows is applied to their table, and gathered after:

    concat(h[i], h[j], r) @ w   →   (h @ w₁)[i] + (h @ w₂)[j] + r @ w₃

Features that are only read in bands are computed in bands, so that no gradient on the edges is
padded back to the full width:

    (h[j] * (r @ w))[:, :n]   →   h[:, :n][j] * (r @ w[:, :n])
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from gradatim import primitives as p
from gradatim.ir import Node, rebuild, toposort
from gradatim.ir.graph import reapply
from gradatim.ir.sizes import unguarded

#: A start and a length, along the last axis.
_Band: TypeAlias = tuple[int, int]

# Narrower values have their rows in the lanes, where a band costs nothing.
_LEAST_WIDE = 16
_FEWEST_LINES, _FEWEST_ROWS_PER_LINE = 16, 2


def move_work_to_nodes(outputs: Sequence[Node]) -> Sequence[Node]:
    nodes = toposort(outputs)
    if not any(map(_gathers_rows, nodes)) or any(unguarded(node.shape) for node in nodes):
        return outputs
    return _in_bands(rebuild(outputs, _layer_on_tables))


def _gathers_rows(node: Node) -> bool:
    if node.op is not p.gather or node.params["axis"] != 0 or node.ndim < 2:
        return False
    return node.type.inexact and math.prod(node.args[1].shape[1:]) == 1


def _is_layer(node: Node) -> bool:
    """Whether `node` is rows @ matrix, the matrix being either way round."""
    if node.op is not p.contract or node.ndim < 2:
        return False
    *rows, summed = node.params["left"] or [0]
    matrix = summed < 0 and {*node.params["right"]} == {summed, node.ndim - 1}
    return matrix and rows == [*range(node.ndim - 1)]


def _layer_on_tables(node: Node, args: list[Node]) -> Node | None:
    if not _is_layer(node) or node.shape[-1] < _LEAST_WIDE:
        return None
    x, weights = args
    x = _with_cut_inside(x)
    joined = x.op is p.concat and x.params["axis"] == x.ndim - 1
    pieces = list(map(_with_cut_inside, x.args)) if joined else [x]
    if not any(map(_repeats_lines, pieces)):
        return None
    axis, start, terms = node.params["right"].index(node.params["left"][-1]), 0, []
    for gathered, run in itertools.groupby(pieces, _repeats_lines):
        for piece in run if gathered else [p.concat(*run, axis=x.ndim - 1)]:
            part = p.narrow(weights, axis, start, piece.shape[-1])
            start += piece.shape[-1]
            product = reapply(node, [piece.args[0] if gathered else piece, part])
            terms.append(reapply(piece, [product, piece.args[1]]) if gathered else product)
    return p.total(terms)


def _with_cut_inside(node: Node) -> Node:
    """Move a `stop_gradient` of a join or a gather to its arguments."""
    inner = node.args[0] if node.op is p.stop_gradient else None
    if not inner or inner.op not in (p.concat, p.gather):
        return node
    return reapply(inner, [p.stop_gradient(x) if x.type.inexact else x for x in inner.args])


def _repeats_lines(node: Node) -> bool:
    if not _gathers_rows(node) or node.shape[-1] < _LEAST_WIDE:
        return False
    return _FEWEST_LINES <= node.args[0].shape[0] <= node.shape[0] // _FEWEST_ROWS_PER_LINE


def _in_bands(outputs: Sequence[Node]) -> Sequence[Node]:
    nodes, on_edges = toposort(outputs), set[Node]()
    for node in nodes:
        row_wise = isinstance(node.op, p.Elementwise) or node.op in _ROW_WISE
        if _gathers_rows(node) or (row_wise and not on_edges.isdisjoint(node.args)):
            on_edges.add(node)
    # The bands in which each node is read. `None` is the whole.
    read: dict[Node, set[_Band | None]] = {node: {None} for node in outputs}
    split: dict[Node, list[_Band]] = {}
    for node in reversed(nodes):
        bands = sorted(band for band in read[node] if band)
        apart = all(a + n <= b for (a, n), (b, _) in itertools.pairwise(bands))
        if None not in read[node] and apart and node in on_edges and _banded_arguments(node):
            split[node] = bands
        for index, arg in enumerate(node.args):
            inherits = node in split and index in _banded_arguments(node) and not _is_layer(node)
            read.setdefault(arg, set()).update(bands if inherits else [_band_read(node)])
    pieces: dict[tuple[Node, _Band], Node] = {}

    def piece(old: Node, new: Node, axis: int, band: _Band) -> Node:
        return pieces.get((old, band)) or p.narrow(new, axis, *band)

    def replace(node: Node, args: list[Node]) -> Node | None:
        for band in split.get(node, ()):
            parts = list(args)
            for index, axis in _banded_arguments(node).items():
                parts[index] = piece(node.args[index], args[index], axis, band)
            pieces[node, band] = reapply(node, parts)
        band_read = _band_read(node)
        return pieces.get((node.args[0], band_read)) if band_read else None

    return rebuild(outputs, replace) if split else outputs


_ROW_WISE = (p.contract, p.reduce_sum, p.broadcast, p.reshape, p.slice_, p.concat)


def _band_read(node: Node) -> _Band | None:
    """Return the band that `node` takes, if it is a slice of the last axis alone."""
    if node.op is not p.slice_:
        return None
    *others, (start, count, step) = node.params["window"]
    whole = tuple(others) == p.whole(node.args[0].shape[:-1])
    return (start, count) if others and whole and step == 1 and count >= _LEAST_WIDE else None


def _banded_arguments(node: Node) -> dict[int, int]:
    """Return the arguments of which a band of `node` needs that band alone, each with its axis."""
    if _is_layer(node):
        return {1: node.params["right"].index(node.ndim - 1)}
    if _gathers_rows(node):
        return {0: node.ndim - 1}
    plain = isinstance(node.op, p.Elementwise) and node.op is not p.variable
    return dict.fromkeys(range(len(node.args)), node.ndim - 1) if plain else {}
