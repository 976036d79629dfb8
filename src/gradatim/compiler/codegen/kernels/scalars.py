"""Write a graph of small arrays as scalar code, with each entry in a register of its own.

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
from gradatim.compiler.codegen.kernels import elimination
from gradatim.compiler.codegen.kernels.gathering import in_range
from gradatim.ir import CONSTANT, Array, Graph, Node, Op, Type, toposort
from gradatim.ir.graph import PICK


class InMemory(NamedTuple):
    """A dense array that is too large for registers. Only `gather` reads one."""

    address: Value
    type: Type


def entries(shape: Sequence[int], entry: Callable[..., Value]) -> Array:
    """Return the array that has `entry(*index)` at each index."""
    array = np.empty(shape, object)
    for index in np.ndindex(*shape):
        array[index] = entry(*index)
    return array


def listed(values: Sequence[Value], shape: Sequence[int]) -> Array:
    rest = iter(values)
    return entries(shape, lambda *_: next(rest))


def load(f: Builder, address: Value, type: Type) -> Array:
    size, element = type.dtype.itemsize, element_type(type.dtype)
    return listed([f.load(address.at(i * size), element) for i in range(type.size)], type.shape)


def store(f: Builder, array: Array, address: Value, type: Type) -> None:
    for index, value in enumerate(array.flat):
        f.store(value, address.at(index * type.dtype.itemsize))


class _Padding(Value):
    """One of a pad's zeros, which adds nothing."""


def evaluate(f: Builder, graph: Graph, args: Sequence[Any], rules: dict[Op, Rule]) -> list[Array]:
    """Emit `graph`, with `rules` for the primitives that aren't elementwise."""
    values: dict[Node, Any] = dict(zip(graph.inputs, args, strict=True))
    for node in toposort(graph.outputs, set(values)):
        rule = _elementwise if node.op in INSTRUCTIONS else rules[node.op]
        values[node] = rule(f, node, *[values[arg] for arg in node.args])
    return [values[node] for node in graph.outputs]


def _constant(f: Builder, node: Node) -> Array:
    value, element = node.params["value"], element_type(node.dtype)
    return entries(node.shape, lambda *index: f.constant(value[index].item(), element))


def _apply(op: Op, *operands: Value, **params: Any) -> Value:
    if op is p.add and any(type(x) is _Padding for x in operands):
        return operands[type(operands[0]) is _Padding]
    # Rounded, so that each operation gives the same bits in whichever kernel it lands.
    return INSTRUCTIONS[op].emit(*operands, **params).rounded()


def _elementwise(f: Builder, node: Node, *args: Array) -> Array:
    return entries(node.shape, lambda *at: _apply(node.op, *[x[at] for x in args], **node.params))


def _moved(f: Builder, node: Node, *args: Array) -> Array:
    types = [arg.type for arg in node.args]
    return p.primitive_of(node).evaluator(*types, **node.params)(*args)


def _padded(f: Builder, node: Node, x: Array) -> Array:
    zero = f.constant(0, element_type(node.dtype))
    result = entries(node.shape, lambda *_: _Padding(f, zero.name, zero.element))
    p.slice_.evaluator(node.type, window=node.params["window"])(result)[...] = x
    return result


def _pairwise(op: Op, terms: list[Value]) -> Value:
    """Combine in a balanced tree, so that few operations wait for one another."""
    while len(terms) > 1:
        terms = [*terms[2:], _apply(op, *terms[:2])]
    return terms[0]


def _reduced(op: Op, f: Builder, node: Node, x: Array) -> Array:
    axes = node.params["axes"]
    lines = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*node.shape, -1)
    return entries(node.shape, lambda *at: _pairwise(op, list(lines[at])))


def _contracted(f: Builder, node: Node, a: Array, b: Array) -> Array:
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


def _gathered(f: Builder, node: Node, table: Array | InMemory, index: Array) -> Array:
    axis, shape = node.params["axis"], node.args[0].shape
    keys = np.broadcast_to(index, node.shape)

    def entry(*at: int) -> Value:
        key = in_range(keys[at], f.constant(shape[axis]))
        if isinstance(table, InMemory):
            first = int(np.ravel_multi_index((*at[:axis], 0, *at[axis + 1 :]), shape))
            offset = (key * math.prod(shape[axis + 1 :]) + first) * node.dtype.itemsize
            return f.load(table.address.at(offset), element_type(node.dtype))
        found, *others = _line(table, at, axis)
        for position, other in enumerate(others, 1):
            found = key.compare("eq", position).select(other, found)
        return found

    return entries(node.shape, entry)


def _scattered(f: Builder, node: Node, x: Array, index: Array) -> Array:
    axis = node.params["axis"]
    keys, size = np.broadcast_to(index, x.shape), f.constant(node.shape[axis])

    def entry(*at: int) -> Value:
        pairs = zip(_line(keys, at, axis), _line(x, at, axis), strict=True)
        terms = [in_range(key, size).compare("eq", at[axis]).select(x, 0) for key, x in pairs]
        return _pairwise(p.add, terms)

    return entries(node.shape, entry)


def _last_written(f: Builder, node: Node, index: Array) -> Array:
    def entry(*at: int) -> Value:
        last = f.constant(-1)
        for turn, key in enumerate(index[at[:-1]]):
            named = in_range(key, f.constant(node.shape[-1])).compare("eq", at[-1])
            last = named.select(f.constant(turn), last)
        return last

    return entries(node.shape, entry)


def _solved(f: Builder, node: Node, a: Array, b: Array) -> Array:
    columns = b.reshape(*a.shape[:-1], -1)
    result = np.empty(columns.shape, object)
    for at in np.ndindex(a.shape[:-2]):
        result[at] = elimination.solve(a[at].tolist(), columns[at].tolist())
    return result.reshape(b.shape)


def _log_determinants(f: Builder, node: Node, a: Array) -> list[Array]:
    found = {at: elimination.slogdet(a[at].tolist()) for at in np.ndindex(a.shape[:-2])}
    return [listed(part, a.shape[:-2]) for part in zip(*found.values(), strict=True)]


#: Takes the builder, a node, and the values of its arguments.
Rule = Callable[..., Any]

RULES: dict[Op, Rule] = {
    CONSTANT: _constant,
    PICK: lambda f, node, results: results[node.params["index"]],
    **dict.fromkeys([p.reshape, p.permute, p.slice_, p.concat], _moved),
    p.broadcast: lambda f, node, x: np.broadcast_to(x, node.shape),
    p.pad: _padded,
    p.reduce_sum: functools.partial(_reduced, p.add),
    p.reduce_max: functools.partial(_reduced, p.maximum),
    p.reduce_min: functools.partial(_reduced, p.minimum),
    p.contract: _contracted,
    p.gather: _gathered,
    p.scatter_add: _scattered,
    p.last_write: _last_written,
    p.solve: _solved,
    p.slogdet: _log_determinants,
}
