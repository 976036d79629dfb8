"""Under `vmap`, examples that diverge all run every branch and step, under a mask."""

from collections.abc import Iterable

from gradatim import primitives as p
from gradatim.control.failures import FAIL_IF
from gradatim.ir import Node
from gradatim.ir.bodies import with_nested

_INDEXING = (p.position, p.gather, p.scatter_add, p.scatter_max, p.last_write)


def may_fail(nodes: Iterable[Node]) -> bool:
    """Whether these nodes may raise, or never end, on values that they were not meant for."""
    return any(
        node.op in (*_INDEXING, FAIL_IF, p.sparse_solve)
        or isinstance(node.op, p.CustomCall)
        or (node.op is p.pow_ and not node.type.inexact)
        or node.params.get("conditional")
        or any(map(callable, node.params.values()))
        for node in with_nested(nodes)
    )


def any_of(active: Node) -> Node:
    return p.reduce_sum(active, axes=(0,))


def select(active: Node, a: Node, b: Node) -> Node:
    """Return `a` for the `active` examples, and `b` for the others."""
    lined_up = p.reshape(active, shape=(*active.shape, *[1] * (a.ndim - 1)))
    return p.where(p.broadcast(lined_up, shape=a.shape), a, b)


def harmless(active: Node, x: Node) -> Node:
    """Give the idle examples of `x` the value of an active one, so they fail only if it does."""
    if active.shape == (0,):
        return x
    numbers = p.iota(active)
    last = p.reduce_max(p.where(active, numbers, p.full(numbers.type, 0)), axes=(0,))
    example = p.gather(p.stop_gradient(x), p.reshape(last, shape=(1,) * x.ndim), axis=0)
    return select(active, x, p.broadcast(example, shape=x.shape))
