"""Write a graph of small arrays as straight code, with each entry in a register of its own.

An array here is a NumPy array of `Value`s. So views and joins emit nothing at all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.instructions import INSTRUCTIONS
from gradatim.compiler.codegen.kernels.gathering import in_range, sorts_before
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.compiler.codegen.kernels.stacks import InMemory, Tape, entries
from gradatim.ir import CONSTANT, Array, Graph, Node, Op, toposort
from gradatim.ir.graph import PICK


class Scope(NamedTuple):
    """Where code is being written."""

    builder: Builder
    lanes: int
    #: The lanes whose results count, if some may not.
    active: Value | None
    tape: Tape

    def constant(self, number: float, element: str = "i64") -> Value:
        return self.builder.constant(number, element, self.lanes)


class _Padding(Value):
    """One of a pad's zeros, which adds nothing."""


def evaluate(scope: Scope, graph: Graph, args: Sequence[Any], rules: dict[Op, Rule]) -> list[Array]:
    """Emit `graph`, with `rules` for the primitives that aren't elementwise."""
    values: dict[Node, Any] = dict(zip(graph.inputs, args, strict=True))
    for node in toposort(graph.outputs, set(values)):
        operands = [values[arg] for arg in node.args]
        if isinstance(node.op, Routine):
            values[node] = node.op.unrolled(*operands)
            continue
        rule = _elementwise if node.op in INSTRUCTIONS else rules[node.op]
        values[node] = rule(scope, node, *operands)
    return [values[node] for node in graph.outputs]


def _constant(scope: Scope, node: Node) -> Array:
    value, element = node.params["value"], element_type(node.dtype)
    return entries(node.shape, lambda *index: scope.constant(value[index].item(), element))


def _apply(op: Op, *operands: Value, **params: Any) -> Value:
    if op is p.add and any(type(x) is _Padding for x in operands):
        return operands[type(operands[0]) is _Padding]
    # Rounded, so that each operation gives the same bits in whichever kernel it lands.
    return INSTRUCTIONS[op].emit(*operands, **params).rounded()


def _elementwise(scope: Scope, node: Node, *args: Array) -> Array:
    return entries(node.shape, lambda *at: _apply(node.op, *[x[at] for x in args], **node.params))


def _moved(scope: Scope, node: Node, *args: Array) -> Array:
    types = [arg.type for arg in node.args]
    return p.primitive_of(node).evaluator(*types, **node.params)(*args)


def _reshaped(scope: Scope, node: Node, x: Array | InMemory) -> Array | InMemory:
    return x._replace(type=node.type) if isinstance(x, InMemory) else x.reshape(node.shape)


def _padded(scope: Scope, node: Node, x: Array) -> Array:
    zero = scope.constant(0, element_type(node.dtype))
    result = entries(
        node.shape, lambda *_: _Padding(scope.builder, zero.name, zero.element, scope.lanes)
    )
    p.slice_.evaluator(node.type, window=node.params["window"])(result)[...] = x
    return result


def _pairwise(op: Op, terms: list[Value]) -> Value:
    """Combine in a balanced tree, so that few operations wait for one another."""
    while len(terms) > 1:
        terms = [*terms[2:], _apply(op, *terms[:2])]
    return terms[0]


def _reduced(op: Op, scope: Scope, node: Node, x: Array) -> Array:
    axes = node.params["axes"]
    lines = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*node.shape, -1)
    return entries(node.shape, lambda *at: _pairwise(op, list(lines[at])))


def _contracted(scope: Scope, node: Node, a: Array, b: Array) -> Array:
    left, right = node.params["left"], node.params["right"]
    summed = {label: size for label, size in zip(left, a.shape, strict=True) if label < 0}

    def entry(*at: int) -> Value:
        products: list[Any] = []
        for inner in np.ndindex(*summed.values()):
            index = dict(enumerate(at)) | dict(zip(summed, inner, strict=True))
            products.append(a[tuple(map(index.get, left))] * b[tuple(map(index.get, right))])
        total: Value = functools.reduce(INSTRUCTIONS[p.add].emit, products)
        return total.rounded()

    return entries(node.shape, entry)


def _line(array: Any, at: Sequence[int], axis: int) -> list[Value]:
    return list(array[(*at[:axis], slice(None), *at[axis + 1 :])])


def _looked_up(table: Array | InMemory, at: Sequence[int], axis: int, key: Value) -> Value:
    """Return the entry at `at`, with `key` in its place along `axis`."""
    if isinstance(table, InMemory):
        shape = table.type.shape
        first = int(np.ravel_multi_index((*at[:axis], 0, *at[axis + 1 :]), shape))
        return table.entry((key * math.prod(shape[axis + 1 :]) + first) * table.type.dtype.itemsize)
    found, *others = _line(table, at, axis)
    for position, other in enumerate(others, 1):
        found = key.compare("eq", position).select(other, found)
    return found


def _gathered(scope: Scope, node: Node, table: Array | InMemory, index: Array) -> Array:
    axis, keys = node.params["axis"], np.broadcast_to(index, node.shape)
    size = scope.constant(node.args[0].shape[axis])
    return entries(node.shape, lambda *at: _looked_up(table, at, axis, in_range(keys[at], size)))


def _searched(scope: Scope, node: Node, table: Array | InMemory, values: Array) -> Array:
    """Count the entries that come before each value, by halving."""
    *lead, size = node.args[0].shape

    def entry(*at: int) -> Value:
        def passes(key: Value) -> Value:
            found = _looked_up(table, (*at[: len(lead)], 0), len(lead), key)
            left = node.op is p.search_left
            return sorts_before(found, values[at]) if left else ~sorts_before(values[at], found)

        low, rest = scope.constant(0), size
        while half := rest // 2:
            low, rest = passes(low + half).select(low + half, low), rest - half
        return low + passes(low).cast("zext", "i64")

    return entries(node.shape, entry)


def _scattered(scope: Scope, node: Node, x: Array, index: Array) -> Array:
    axis = node.params["axis"]
    keys, size = np.broadcast_to(index, x.shape), scope.constant(node.shape[axis])

    def entry(*at: int) -> Value:
        pairs = zip(_line(keys, at, axis), _line(x, at, axis), strict=True)
        terms = [in_range(key, size).compare("eq", at[axis]).select(x, 0) for key, x in pairs]
        return _pairwise(p.add, terms)

    return entries(node.shape, entry)


def _last_written(scope: Scope, node: Node, index: Array) -> Array:
    def entry(*at: int) -> Value:
        last = scope.constant(-1)
        for ordinal, key in enumerate(index[at[:-1]]):
            named = in_range(key, scope.constant(node.shape[-1])).compare("eq", at[-1])
            last = named.select(scope.constant(ordinal), last)
        return last

    return entries(node.shape, entry)


#: Takes the scope, a node, and the values of its arguments.
Rule = Callable[..., Any]

RULES: dict[Op, Rule] = {
    CONSTANT: _constant,
    PICK: lambda scope, node, results: results[node.params["index"]],
    p.reshape: _reshaped,
    **dict.fromkeys([p.permute, p.slice_, p.concat], _moved),
    p.broadcast: lambda scope, node, x: np.broadcast_to(x, node.shape),
    p.pad: _padded,
    p.reduce_sum: functools.partial(_reduced, p.add),
    p.reduce_max: functools.partial(_reduced, p.maximum),
    p.reduce_min: functools.partial(_reduced, p.minimum),
    p.contract: _contracted,
    p.gather: _gathered,
    **dict.fromkeys([p.search_left, p.search_right], _searched),
    p.scatter_add: _scattered,
    p.last_write: _last_written,
}
