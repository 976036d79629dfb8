"""The proof that a function is row-wise: row i of its result depends on row i of x alone."""

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.autodiff.transpose import Cotangent, pull_back
from gradatim.ir import Node


def peel(
    outputs: Sequence[Node], seeds: Sequence[Node], x: Node, path: Sequence[Node]
) -> dict[Node, Node]:
    """Go back through the closing sums and scalings, as in `u.mean()`, which join the rows.

    Return the nodes where that stops, each with the weight that it has in the outputs.
    """
    on_path = set(path)
    reached = on_path.intersection(outputs)
    ends = []
    for node in reversed(path):
        if node in reached:
            if node is not x and x.type.size > 1 and _closes(node, on_path):
                reached.update(on_path.intersection(node.args))
            else:
                ends.append(node)
    weights = pull_back(outputs, [Cotangent(seed) for seed in seeds], ends, set(ends))
    return {end: weight.dense() for end, weight in zip(ends, weights, strict=True) if weight}


def _closes(node: Node, on_path: set[Node]) -> bool:
    if node.op is p.reduce_sum:
        return True
    varying = [arg in on_path for arg in node.args]
    scales = (node.op is p.mul and not all(varying)) or (node.op is p.div and not varying[1])
    return node.type.size == 1 and (scales or node.op in (p.add, p.sub, p.neg, p.reshape))


def row_axes(x: Node, path: Sequence[Node]) -> dict[int, dict[Node, int]]:
    """Return the axes of `x` whose entries never meet on `path`, and where each node has them."""
    found = {axis: {x: axis} for axis, size in enumerate(x.shape) if size > 1}
    for node in path:
        if node is x:
            continue
        labels = p.primitive_of(node).labels(node)
        for axis, at in list(found.items()):
            label, *others = {ls[at[a]] for a, ls in zip(node.args, labels, strict=True) if a in at}
            if others or label is None or label < 0:
                del found[axis]
            else:
                at[node] = label
    return found
