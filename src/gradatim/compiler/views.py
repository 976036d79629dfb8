"""Views, which only say where in another node's data their entries lie."""

from gradatim import primitives as p
from gradatim.ir import Node

VIEWS = (p.broadcast, p.reshape, p.permute, p.slice_)


def regroups(node: Node) -> bool:
    """Whether `node` is a reshape that merges or splits axes."""
    return node.op is p.reshape and p.squeezed(node.shape) != p.squeezed(node.args[0].shape)


def source_of(node: Node) -> Node:
    """Return the node that holds the data of `node`."""
    while node.op in VIEWS:
        node = node.args[0]
    return node


def views_of(node: Node) -> list[Node]:
    """Return the views between `node` and the node that holds its data, innermost first."""
    views = []
    while node.op in VIEWS:
        views.append(node)
        node = node.args[0]
    return views[::-1]
