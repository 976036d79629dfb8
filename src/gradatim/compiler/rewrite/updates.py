"""Update in place a carry of which each step changes only a few lines, as `u[i] = v` does.

    where(last_write(i) >= 0, v, u)  →  update(u, v, i)
    g + scatter_add(v, i)            →  update(g, gather(g, i) + v, i)

An array is seen as (before, size, after), with its lines along the middle axis. One that is made of
a scatter equals a simpler array except at a few keys, so it is computed only there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.rewrite.expansions import from_the_front
from gradatim.compiler.views import VIEWS
from gradatim.control.base import Structured, has_control_flow
from gradatim.control.loops import LOOP
from gradatim.control.mapped import MOST_ENTRIES
from gradatim.control.update import UPDATE
from gradatim.ir import Graph, Node, Shape, constant, rebuild, toposort
from gradatim.ir.graph import reapply

# Each key is compared with all the others.
_MOST_KEYS, _LINES_FOR_EACH = 16, 8
_WINDOWS = (p.broadcast, p.slice_, p.pad)


def update_in_place(outputs: Sequence[Node]) -> list[Node]:
    """Rewrite the loops at any depth. Their indices must have been checked."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if not isinstance(node.op, Structured):
            return None

        def rewrite(body: Graph) -> Sequence[Node]:
            inner = Graph(body.inputs, tuple(update_in_place(body.outputs)))
            if node.op is not LOOP:
                return inner.outputs
            return _updated(inner, node.params["consts"], len(node.params["reverse"]))

        return node.op.mapped(node, args, rewrite)

    return rebuild(outputs, replace) if has_control_flow(outputs) else list(outputs)


def _updated(body: Graph, first: int, carries: int) -> list[Node]:
    found = _Scattered()
    outputs = rebuild(body.outputs, found.rewritten)
    for index, (x, new) in enumerate(zip(body.inputs[first:], outputs[:carries], strict=False)):
        # A carry that is passed on is only an address, so it would see the update.
        if new in found.sparse and found.sparse[new].rest is x and x not in outputs[:carries]:
            outputs[index] = UPDATE(x, *found.differences(new))
    return outputs


class _Sparse(NamedTuple):
    """It equals `rest`, but for the lines that `keys` name."""

    before: int
    size: int
    keys: tuple[Node, ...]
    rest: Node


def _span(shape: Shape, before: int, size: int) -> slice | None:
    """Return the axes that make up the middle one."""
    for start in reversed(range(len(shape))):
        for stop in range(start + 1, len(shape) + 1) if math.prod(shape[:start]) == before else ():
            if math.prod(shape[start:stop]) == size:
                return slice(start, stop)
    return None


def _is_a_list(index: Node, axis: int) -> bool:
    return index.type.size == index.shape[axis]


def _listed(index: Node, size: int) -> Node:
    return from_the_front(p.reshape(index, shape=(index.type.size,)), size)


def _along(vector: Node, axis: int, shape: Shape) -> Node:
    return p.broadcast(
        p.reshape(vector, shape=p.resized((1,) * len(shape), axis, vector.shape[0])), shape=shape
    )


def _kept_span(node: Node, before: int, size: int) -> slice | None:
    """Return the middle axes of a broadcast, a slice or a pad, if it leaves them as they are."""
    span, shape = _span(node.shape, before, size), p.aligned(node.args[0].shape, node.ndim)
    window = node.params.get("window", p.whole(shape))
    kept = span and shape[span] == node.shape[span] and window[span] == p.whole(shape)[span]
    return span if kept else None


class _Scattered:
    """Follows the results of small scatters through a body."""

    def __init__(self) -> None:
        self.sparse: dict[Node, _Sparse] = {}

    def rewritten(self, old: Node, args: list[Node]) -> Node:
        node = reapply(old, args)
        if node.op is p.gather:
            node = self._looked_up(node) or node
        elif node.op is p.reduce_sum:
            node = self._summed(node) or node
        if node not in self.sparse and (found := self._sparse(node)):
            count = sum(key.shape[0] for key in found.keys)
            self.sparse.update({node: found} if _are_few(count, found.size) else {})
        return node

    def _sparse(self, node: Node) -> _Sparse | None:
        op, sparse = node.op, [self.sparse[arg] for arg in node.args if arg in self.sparse]
        if op in (p.scatter_add, p.last_write):
            index, axis = node.args[-1], node.params.get("axis", node.ndim - 1)
            if not _is_a_list(index, axis):
                return None
            size, rest = node.shape[axis], p.full(node.type, -1 if op is p.last_write else 0)
            return _Sparse(math.prod(node.shape[:axis]), size, (_listed(index, size),), rest)
        if not sparse or any(other[:2] != sparse[0][:2] for other in sparse):
            return None
        before, size = sparse[0][:2]
        if op in _WINDOWS:
            span = _span(p.aligned(node.args[0].shape, node.ndim), before, size)
            before = math.prod(node.shape[: span.start]) if span else 0
            if not span or _kept_span(node, before, size) != span:
                return None
        elif op is p.gather:
            (table, index), axis = node.args, node.params["axis"]
            if table in self.sparse or not _is_a_list(index, axis) or index.type.size != size:
                return None
            before = math.prod(node.shape[:axis])
        elif op is not p.reshape and not isinstance(op, p.Elementwise):
            return None
        rests = [self.sparse[arg].rest if arg in self.sparse else arg for arg in node.args]
        terms = [x for x in rests if p.uniform_value(x) != 0]
        if op in (p.add, p.logical_or) and len(terms) == 1:
            rest = terms[0]
        else:
            rest = p.full(node.type, 0) if op is p.pad and not terms else reapply(node, rests)
        return _Sparse(before, size, tuple(dict.fromkeys(k for x in sparse for k in x.keys)), rest)

    def _looked_up(self, node: Node) -> Node | None:
        (x, index), axis = node.args, node.params["axis"]
        before, size = math.prod(x.shape[:axis]), x.shape[axis]
        if not _is_a_list(index, axis) or not _are_few(index.type.size, size):
            return None
        if x.op not in VIEWS and self.sparse.get(x, ())[:2] != (before, size):
            return None
        return p.reshape(self.lines(x, before, size, _listed(index, size)), shape=node.shape)

    def _summed(self, node: Node) -> Node | None:
        (x,), axes = node.args, node.params["axes"]
        if x not in self.sparse or p.uniform_value(self.sparse[x].rest) != 0:
            return None
        span = _span(x.shape, *self.sparse[x][:2])
        if not span or not set(axes) >= set(range(span.start, span.stop)):
            return None
        lines, keys = self.differences(x)
        once = p.where(_along(_first_of_each(keys), 1, lines.shape), lines, p.full(lines.type, 0))
        kept = (*x.shape[: span.start], *[1] * len(x.shape[span]), *x.shape[span.stop :])
        return p.reduce_sum(p.reshape(p.reduce_sum(once, axes=(1,)), shape=kept), axes=axes)

    def differences(self, node: Node) -> tuple[Node, Node]:
        """Return the lines in which a sparse node may differ from its rest, and their keys."""
        before, size, parts, _ = self.sparse[node]
        keys = p.concat(*parts, axis=0)
        return self.lines(node, before, size, keys), keys

    def lines(self, node: Node, before: int, size: int, keys: Node) -> Node:
        """Return the lines of `node` that `keys` name, with the shape (before, keys, after)."""
        found: dict[tuple[Node, int], Node] = {}

        def of(x: Node, before: int) -> Node:
            if (x, before) not in found:
                own = self.sparse.get(x, ())[:2] == (before, size)
                found[x, before] = _lines_of(x, before, size, keys, of, own)
            return found[x, before]

        # In order, so that no call goes deep.
        for x in toposort([node], reads=lambda x: [a for a in x.args if a in self.sparse]):
            if x in self.sparse and self.sparse[x].size == size:
                of(x, self.sparse[x].before)
        return of(node, before)


def _are_few(keys: int, lines: int) -> bool:
    return keys <= _MOST_KEYS and lines > MOST_ENTRIES and lines >= _LINES_FOR_EACH * keys


def _lines_of(
    x: Node, before: int, size: int, keys: Node, of: Callable[[Node, int], Node], sparse: bool
) -> Node:
    """Return some lines of `x`, from those `of` its arguments if it is a view or is `sparse`."""
    count, after = keys.shape[0], x.type.size // (before * size)
    if x.op is p.reshape:
        return of(x.args[0], before)
    if x.op in _WINDOWS and (span := _span(x.shape, before, size)):
        source, shape = x.args[0], p.aligned(x.args[0].shape, x.ndim)
        repeats = x.op is p.broadcast and math.prod(shape[span]) == 1
        if repeats or _kept_span(x, before, size):

            def narrowed(axes: Sequence[Any], middle: Any) -> tuple[Any, ...]:
                return (*axes[: span.start], middle, *axes[span.stop :])

            part = source if repeats else of(source, math.prod(shape[: span.start]))
            part = p.reshape(part, shape=narrowed(shape, 1 if repeats else count))
            middles = {"shape": count, "window": (0, count, 1)}
            params = {key: narrowed(value, middles[key]) for key, value in x.params.items()}
            return p.reshape(p.primitive_of(x)(part, **params), shape=(before, count, after))
    if not sparse:
        table = p.reshape(x, shape=(before, size, after))
        return p.gather(table, p.reshape(keys, shape=(1, count, 1)), axis=1)
    if isinstance(x.op, p.Elementwise):
        return reapply(x, [of(arg, before) for arg in x.args])
    if x.op is p.gather:
        table = p.reshape(x.args[0], shape=(before, x.args[0].shape[x.params["axis"]], after))
        return p.gather(table, of(x.args[1], 1), axis=1)
    return _scattered_lines(x, keys, (before, size, after))


def _scattered_lines(node: Node, keys: Node, shape: Shape) -> Node:
    """Return some lines of a `scatter_add` or a `last_write`, by comparing its index with them."""
    before, size, after = shape
    index = _listed(node.args[-1], size)
    pairs = (before, keys.shape[0], index.shape[0], after)
    hits = p.equal(_along(keys, 1, pairs), _along(index, 2, pairs))
    if node.op is p.last_write:
        ordinals = _along(constant(np.arange(int(index.shape[0])), p.INDEX), 2, pairs)
        return p.reduce_max(p.where(hits, ordinals, p.full(ordinals.type, -1)), axes=(2,))
    terms = p.broadcast(p.reshape(node.args[0], shape=p.resized(pairs, 1, 1)), shape=pairs)
    return p.reduce_sum(p.where(hits, terms, p.full(terms.type, 0)), axes=(2,))


def _first_of_each(keys: Node) -> Node:
    pairs = (int(keys.shape[0]),) * 2
    same = p.equal(_along(keys, 0, pairs), _along(keys, 1, pairs))
    earlier = constant(np.tri(*pairs, -1, dtype=bool))
    return p.logical_not(p.reduce_sum(p.logical_and(same, earlier), axes=(1,)))
