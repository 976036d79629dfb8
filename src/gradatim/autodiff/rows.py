"""The proof that a function is row-wise: row i of its result depends on row i of x alone."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.ir import Node


def weights_of(
    outputs: Sequence[Node], seeds: Sequence[Node], path: Container[Node]
) -> dict[Node, Node]:
    """Return the outputs that lie on `path`, each with the sum of its seeds."""
    weights: dict[Node, Node] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        if output in path:
            _add(weights, output, seed)
    return weights


def _add(weights: dict[Node, Node], node: Node, weight: Node) -> None:
    weights[node] = p.add(weights[node], weight) if node in weights else weight


def peel(
    outputs: Sequence[Node], seeds: Sequence[Node], x: Node, path: Sequence[Node]
) -> dict[Node, Node]:
    """Go back through the closing sums and scalings, as in `u.mean()`, which join the rows.

    Return the nodes where that stops, each with the weight that it has in the outputs.
    """
    on_path = set(path)
    weights = weights_of(outputs, seeds, on_path)
    for node in reversed(path):
        if node in weights and node is not x and x.type.size > 1 and _closes(node, on_path):
            op, weight = p.primitive_of(node), weights.pop(node)
            for index, arg in enumerate(node.args):
                if arg in on_path and op is p.div:
                    _add(weights, arg, p.div(weight, node.args[1]))
                elif arg in on_path:
                    _add(weights, arg, op.transpose(node, weight, index))
    return weights


def _closes(node: Node, on_path: set[Node]) -> bool:
    if node.op is p.reduce_sum:
        return True
    varying = [arg in on_path for arg in node.args]
    scales = (node.op is p.mul and not all(varying)) or (node.op is p.div and not varying[1])
    return node.type.size == 1 and (scales or node.op in (p.add, p.sub, p.neg, p.reshape))


class RowAxes(NamedTuple):
    #: The axes of x whose entries never meet, and where each node has them.
    apart: dict[int, dict[Node, int]]
    #: The other axes, each with the first node that moves or joins its entries.
    mixed: dict[int, Node]


def row_axes(x: Node, path: Sequence[Node]) -> RowAxes:
    """Follow each axis of `x` along `path`."""
    rows = RowAxes({axis: {x: axis} for axis, size in enumerate(x.shape) if size > 1}, {})
    for node in path:
        if node is x or not (operands := p.labelled_operands(node)):
            continue
        for axis, at in list(rows.apart.items()):
            label, *others = {ls[at[a]] for a, ls in operands if a in at}
            if others or label is None or label < 0:
                del rows.apart[axis]
                rows.mixed[axis] = node
            else:
                at[node] = label
    return rows
