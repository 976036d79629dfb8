"""Where joins and lookups move their entries, in a tile and in whole arrays alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.kernels.gathering import SCATTERS, Access
from gradatim.compiler.codegen.layout import Place
from gradatim.compiler.lowerings import LOOKUPS
from gradatim.compiler.rewrite.constants import counting
from gradatim.ir import Array, Node, Shape

T = TypeVar("T")


def copies(
    node: Node, place: Place, sources: Sequence[T]
) -> Iterator[tuple[Shape, T | Array, Place]]:
    """Yield the copies that make a `concat` or a `pad`, each as its shape, source and target."""
    if node.op is p.pad:
        yield node.shape, np.zeros((), node.dtype), place
        yield node.args[0].shape, sources[0], place.window(node.params["window"])
        return
    axis, start = node.params["axis"], 0
    for arg, source in zip(node.args, sources, strict=True):
        yield arg.shape, source, place.window(p.band(node.shape, axis, start, arg.shape[axis]))
        start += arg.shape[axis]


def filling(node: Node) -> Array | None:
    """Return what the result of a lookup must be filled with first, if anything."""
    start = LOOKUPS[node.op].start
    return None if start is None else np.array(max(start, p.lowest(node.dtype)), node.dtype)


def access(
    node: Node, result: Place, args: Sequence[Place], place: Callable[[Node], Place]
) -> Access:
    """Describe the work of a lookup. `place` gives a constant its place."""
    axis = node.params.get("axis", node.args[0].ndim - 1)
    keys, key_shape = args[-1], node.args[-1].shape
    if node.op is p.last_write:
        order = counting(key_shape)
        table, entries, shape, size = result, place(order), key_shape, node.shape[axis]
    elif node.op in SCATTERS:
        table, entries, shape, size = result, args[0], node.args[0].shape, node.shape[axis]
    else:
        table, entries, shape, size = args[0], result, node.shape, node.args[0].shape[axis]
    # A search has a table with fewer axes than its keys.
    strides = [*table.strides[:axis], 0, *table.strides[axis + 1 :], *[0] * len(shape)]
    repeated = [0 if n == 1 else stride for n, stride in zip(key_shape, keys.strides, strict=True)]
    lines = table.with_strides(strides[: len(shape)])
    return Access(
        node.op, shape, lines, keys.with_strides(repeated), entries, size, table.strides[axis]
    )
