"""Choose the nodes that run row-major in their tiles, with features in the lanes and not rows.

A table's line then needs no transposing. It is read where it lies, and so is a whole array:

    a = gather of table, senders          for each edge, for each vector of features:
    b = mul of a, filters            →        sums[receivers] += table[senders] * filters
    sums = scatter_add of b, receivers
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import INSTRUCTIONS
from gradatim.compiler.lowerings import COMBINERS, JOINS
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.axes import Edge, labels_of, sizes_by_label
from gradatim.compiler.schedule.rows import Rows
from gradatim.compiler.schedule.tree import Tiles
from gradatim.compiler.target import Target
from gradatim.ir import Node

# Axes between the rows and the features are unrolled, into calls or into the terms of a sum.
_MOST_UNROLLED = 16
# The values of a longer tile would leave the first level of the cache.
_MOST_ROWS = 64
TABLES = (p.gather, p.scatter_add)


def row_major(
    edges: Mapping[Node, Sequence[Edge]],
    rows: Mapping[Node, Rows],
    materialised: Container[Node],
    target: Target,
) -> set[Node]:
    """Return those keys of `rows` that should run row-major."""
    lanes = target.vector_bytes // 4
    able = {node for node in rows if _fits(node, rows[node].label, lanes)}
    if not able:
        return able
    # For each group, what one of its rows saves.
    gains: dict[int, int] = defaultdict(int)
    for node in able:
        gains[rows[node].group] -= _wasted(node, rows[node].size, target)
    for group, entries in _looked_up(edges, rows, able):
        gains[group] += cost.LOOKUP * entries
    for group, entries in _transposed(edges, rows, able, materialised, lanes):
        gains[group] += cost.TRANSPOSITION * entries
    return {node for node in able if gains[rows[node].group] > 0}


def _looked_up(
    edges: Mapping[Node, Sequence[Edge]], rows: Mapping[Node, Rows], able: set[Node]
) -> Iterator[tuple[int, int]]:
    """Yield groups, each with entries that one of its rows moves to or from a table."""
    lookups = {node for node in able if node.op in TABLES}
    for node, own in edges.items() if lookups else ():
        for source, _ in own[:1] if node in lookups else ():
            yield rows[node].group, math.prod(node.shape[1:])
            if node.op is p.gather and source in rows:
                yield rows[source].group, source.type.size // rows[source].size
        for source, _ in own if node in rows else ():
            if source in lookups and source.op is p.scatter_add:
                yield rows[node].group, source.type.size // rows[node].size


def _transposed(
    edges: Mapping[Node, Sequence[Edge]],
    rows: Mapping[Node, Rows],
    able: set[Node],
    materialised: Container[Node],
    lanes: int,
) -> Iterator[tuple[int, int]]:
    """Yield groups, each with entries of a row that need no transposing if `able` are row-major.

    The number is negative for those that would need it only then.
    """
    signs: dict[tuple[int, Node, int], int] = {}
    for node, (group, size, label) in rows.items():
        for source, axes in edges[node]:
            if (axis := axes.get(label)) is None:
                continue
            if source in rows and rows[source].group == group:
                if (source in able) != (node in able):
                    signs[group, source, size] = -1
            elif node in able:
                signs[group, source, size] = 1 if axis < source.ndim - 1 else -1
        # With narrower vectors, a row-major sum over rows loses what its transposition costs.
        if node in able and label < 0 and node.op is p.contract and lanes >= cost.FULL_LANES:
            yield group, node.shape[-1]
        if node in able and label >= 0 and node in materialised:
            signs[group, node, size] = signs.get((group, node, size), 0) + 1
    for (group, value, size), sign in signs.items():
        # Narrower values are read through their strides.
        if (entries := value.type.size // size) >= lanes:
            yield group, sign * entries


def with_row_major(tiles: Tiles, nodes: Collection[Node]) -> Tiles:
    """Return the loop over tiles in which `nodes` run row-major."""
    if not nodes:
        return tiles
    size = min(tiles.size, _MOST_ROWS)
    # The passes are light, so a table is given the higher price of any other accumulator.
    entries = sum(node.type.size for node in tiles.accumulators)
    chunks = cost.tile_chunks(cost.total(tiles.reads), tiles.rows, size, entries, 0)
    return dataclasses.replace(
        tiles, size=size, filled=size, chunks=chunks, row_major=frozenset(nodes)
    )


def _wasted(node: Node, rows: int, target: Target) -> int:
    """Return the work for one row that is lost, in lanes past the last feature and otherwise."""
    lanes = target.vector_bytes // max(4, node.dtype.itemsize)
    features = sizes_by_label(node)[vector_label(node)]
    work = cost.cost_of(node) // rows
    idle = work * ((features + lanes - 1) // lanes * lanes - features) // features
    # Each piece of a join starts a line of its own.
    pieces = cost.LINE * cost.FULL_LANES * len(node.args) * (node.op in JOINS)
    # Products with the rows in the lanes are a little quicker, even where no lane is idle.
    return idle + pieces + work // 10 * (node.op is p.contract)


def vector_label(node: Node) -> int:
    """Return the label of the axis whose entries go in the lanes."""
    if node.op in COMBINERS and not is_matrix_product(node, 0):
        label, *others = {labels[-1] for labels in labels_of(node)}
        if not others and label is not None and label < 0:
            return label
    return node.ndim - 1


def _fits(node: Node, row: int, lanes: int) -> bool:
    """Whether there is a kernel for `node` with features in the lanes, and enough to fill them."""
    if row > 0 or node.ndim < 1 + (node.op in TABLES):
        return False
    vector, sizes, labels = vector_label(node), sizes_by_label(node), labels_of(node)
    if vector == row or sizes[vector] < lanes:
        return False
    if node.op in INSTRUCTIONS or node.op in JOINS:
        return True
    if not node.type.inexact:
        return False
    if node.op in TABLES:
        by_row = node.params["axis"] == 0 and math.prod(node.args[1].shape[1:]) == 1
        return by_row and (node.op is p.gather or row < 0)
    if node.op not in COMBINERS:
        return False
    others = [label for label, size in sizes.items() if label not in (row, vector) and size > 1]
    if not is_matrix_product(node, row):
        return math.prod(sizes[label] for label in others if label < 0) <= _MOST_UNROLLED
    holder, *more = [own for own in labels if vector in own]
    if more or vector < 0 or COMBINERS[node.op].op is not p.add or (row in holder) != (row < 0):
        return False
    unrolled = [label for label in others if label != scalar_label(node, row)]
    # Only a sum over the rows can be added to by a further call.
    once = row < 0 or all(label >= 0 for label in unrolled)
    return once and math.prod(sizes[label] for label in unrolled) <= _MOST_UNROLLED


def is_matrix_product(node: Node, row: int) -> bool:
    """Whether a reduction or a contraction sums over the rows, or has weights that they share."""
    return row < 0 or not all(row in own for own in labels_of(node))


def scalar_label(node: Node, row: int) -> int:
    """Return a matrix product's third axis, beside the rows and the lanes, or else a new label."""
    vector, sizes = vector_label(node), sizes_by_label(node)
    scalars = [own for own in labels_of(node) if vector not in own]
    vectors = [label for own in labels_of(node) if vector in own for label in own]
    candidates = [
        label
        for own in scalars
        for label in own
        if label is not None and (label < 0 if row >= 0 else label not in vectors)
    ]
    return max(candidates, key=sizes.__getitem__, default=node.ndim)
