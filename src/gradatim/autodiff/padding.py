"""Rules that keep the padding of a derivative a symbolic zero.

That saves the work, and keeps an infinite slope in one column out of the derivative along another.
`derived` says of each factor whether it is a derivative, since a value's padding is a real zero.
"""

from gradatim import primitives as p
from gradatim.autodiff.support import Supports
from gradatim.ir import Node


def linear_tangent(node: Node, tangents: list[Node | None]) -> Node | None:
    result = p.primitive_of(node).jvp(node, tangents)
    source = tangents[0]
    if node.op is p.slice_ and source and source.op is p.pad:
        misses = p.uniform_value(source.args[0]) != 0 and result and p.uniform_value(result) == 0
        return None if misses else result
    present = [tangent for tangent in tangents if tangent]
    padded_alike = all(t.op is p.pad and t.params == present[0].params for t in present)
    selects = node.op is p.where or isinstance(node.op, p.Extremum)
    if padded_alike and isinstance(node.op, p.Elementwise) and not selects:
        inner = node.op.jvp(node, [t and t.args[0] for t in tangents])
        return inner and p.pad(inner, **present[0].params)
    return result


def sparse_mul(a: Node, b: Node, derived: tuple[bool, bool], supports: Supports) -> Node:
    for sparse, other, flags in ((a, b, derived), (b, a, (derived[1], derived[0]))):
        if flags[0] and sparse.op is p.pad:
            part = p.slice_(other, window=sparse.params["window"])
            return p.pad(supports.times(sparse.args[0], part, flags), **sparse.params)
    return supports.times(a, b, derived)


def sparse_product(
    node: Node, a: Node, b: Node, derived: tuple[bool, bool], supports: Supports
) -> Node:
    if node.op is p.mul:
        return sparse_mul(a, b, derived, supports)
    args = [a, b]
    if node.op is p.contract:
        labels = p.contract.labels(node)
        for side, sparse in enumerate(args):
            if derived[side] and sparse.op is p.pad:
                spans = dict(zip(labels[side], sparse.params["window"], strict=True))
                other = zip(labels[1 - side], args[1 - side].shape, strict=True)
                part = tuple(spans.get(label, (0, size, 1)) for label, size in other)
                args[side], args[1 - side] = sparse.args[0], p.slice_(args[1 - side], window=part)
                window = tuple(spans.get(axis, (0, n, 1)) for axis, n in enumerate(node.shape))
                return p.pad(p.contract(*args, **node.params), window=window, shape=node.shape)
    return node.op.with_args(node, args)
