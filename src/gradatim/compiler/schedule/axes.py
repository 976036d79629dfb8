"""Axis labels as the scheduler reads them: through views, and with sums into tables."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.lowerings import COMBINERS, CONTROL_FLOW, MOST_MATRICES
from gradatim.compiler.views import VIEWS
from gradatim.ir import Node

# Each chunk has its own copy of a table that rows are added into, so it must be small.
_FEWEST_ROWS_PER_LINE, _LARGEST_TABLE = 4, 2**23


class Edge(NamedTuple):
    """An argument, followed through its views to the node that holds the data."""

    source: Node
    #: For each label of the reader, the axis of `source` that runs along it.
    axes: dict[int, int]


def labels_of(node: Node) -> list[p.Labels]:
    """Return the primitive's labels. Adding many rows into a table counts as a sum over them."""
    if node.op in CONTROL_FLOW:
        return [(None,) * arg.ndim for arg in node.args]
    labels = p.primitive_of(node).labels(node)
    if not _adds_rows(node):
        return labels
    axis = node.params["axis"]
    return [(*own[:axis], -1, *own[axis + 1 :]) for own in labels]


def _adds_rows(node: Node) -> bool:
    if node.op is not p.scatter_add or not node.type.inexact:
        return False
    axis, (values, index) = node.params["axis"], node.args
    rows = values.shape[axis]
    if index.type.size != rows or math.prod(values.shape[:axis]) != 1:
        return False
    return node.type.size <= _LARGEST_TABLE and rows >= _FEWEST_ROWS_PER_LINE * node.shape[axis]


def reduces(node: Node) -> bool:
    """Whether some of the node's labels are below zero."""
    return node.op in COMBINERS or _adds_rows(node)


def sizes_by_label(node: Node) -> dict[int, int]:
    """Return the size of each of a node's axes, and of each axis that it sums over."""
    sizes = dict(enumerate(node.shape))
    if reduces(node):
        for arg, labels in zip(node.args, labels_of(node), strict=True):
            sizes |= {i: size for i, size in zip(labels, arg.shape, strict=True) if i is not None}
    return sizes


def edges_of(nodes: Iterable[Node]) -> dict[Node, list[Edge]]:
    """Return the edges of those of `nodes` that compute something, in the same order."""
    return {
        node: list(map(_edge, node.args, labels_of(node)))
        for node in nodes
        if node.args and node.op not in VIEWS
    }


def _edge(arg: Node, labels: p.Labels) -> Edge:
    while arg.op in VIEWS:
        labels = tuple(
            None if axis is None else labels[axis] for axis in p.primitive_of(arg).labels(arg)[0]
        )
        arg = arg.args[0]
    axes = {
        label: axis
        for axis, label in enumerate(labels)
        if label is not None and arg.shape[axis] > 1
    }
    return Edge(arg, axes)


class Roles(NamedTuple):
    """The labels of a product that only one side has, that both keep, and that both sum over."""

    left: list[int]
    right: list[int]
    batch: list[int]
    summed: list[int]

    @staticmethod
    def of(sizes: dict[int, int], a: p.Labels, b: p.Labels) -> Roles:
        left, right = ([i for i in x if i is not None and sizes.get(i, 1) > 1] for x in (a, b))
        both = [label for label in left if label in right]
        left, right = ([label for label in own if label not in both] for own in (left, right))
        return Roles(left, right, [i for i in both if i >= 0], [i for i in both if i < 0])

    def few_matrices(self, sizes: dict[int, int]) -> bool:
        return math.prod(sizes[label] for label in self.batch) <= MOST_MATRICES
