"""Prepare a graph with symbolic sizes, so that it compiles as it would with numbers in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.backends.numpy import PythonCode
from gradatim.compiler.rewrite.constants import COMPUTED, counting, is_constant, size_as_number
from gradatim.ir import BOOL, Graph, Node, array_type, placeholder, rebuild, toposort
from gradatim.ir.locks import cached_property
from gradatim.ir.size_guards import free_symbols
from gradatim.ir.sizes import Symbol, derived, example, size_of, substitute, symbolic


def sizes_in(nodes: Iterable[Node]) -> tuple[Any, ...]:
    """Return the shapes and params of `nodes` that have symbols, each once."""
    types = {node.type for node in nodes}
    params = {value for node in nodes for value in node.params.values() if symbolic(value)}
    return (*[type.shape for type in types if symbolic(type.shape)], *params)


def specialised(graph: Graph, known: Mapping[Symbol, int]) -> Graph:
    """Return `graph` with these sizes for its symbols, simplified under the guards in force."""
    types = {node.type for node in toposort([*graph.inputs, *graph.outputs])}
    tell_apart({size for type in types for size in substitute(type.shape, known)})
    inputs = {x: placeholder(array_type(substitute(x.shape, known), x.dtype)) for x in graph.inputs}
    folder = _Folder()

    def replace(node: Node, args: list[Node]) -> Node:
        if not args and not symbolic(tuple(node.params.values())):
            return node
        params = {key: substitute(value, known) for key, value in node.params.items()}
        return folder.folded(p.primitive_of(node)(*args, **params))

    return Graph(tuple(inputs.values()), tuple(rebuild(graph.outputs, replace, dict(inputs))))


def tell_apart(sizes: set[int]) -> None:
    """Guard that different formulas are different numbers, as every table keyed by them assumes."""
    by_value = {0: 0, 1: 1}
    for size in sorted(sizes, key=symbolic):
        if example(size) < 0:
            raise ValueError(f"An axis of size {size} would have {example(size)} entries.")
        # If the two formulas differ, this raises a `Coincidence`.
        bool(by_value.setdefault(example(size), size) == size)
    int(derived(_are_apart, tuple(by_value.values())))


def _are_apart(sizes: Sequence[int]) -> bool:
    return len(set(sizes)) == len(sizes) and min(sizes) >= 0


class _Folder:
    """Folds what depends on sizes alone, just where a primitive would fold constants."""

    def __init__(self) -> None:
        #: For each `COMPUTED` node made here, the nodes that give its value.
        self._recipes: dict[Node, Node] = {}

    def folded(self, node: Node) -> Node:
        # A primitive may have simplified to a view of new work.
        if node.op is p.broadcast:
            return p.broadcast(self.folded(node.args[0]), shape=node.shape)
        if node.op is p.size:
            return size_as_number(node.params["size"], node.dtype)
        if node.op is p.iota:
            return counting(node.shape)
        if node.op is p.fit:
            raise ValueError(f"The shapes {node.args[0].shape} and {node.shape} must be equal.")
        if node.op is p.gather and node.args[1].op is COMPUTED:
            _check_spacing(node.args[1])
        if not node.args or not all(map(is_constant, node.args)):
            return node
        if not p.primitive_of(node)._folds(node.type, node.args):
            return node
        args = tuple(self._recipes.get(arg, arg) for arg in node.args)
        recipe = _Recipe(Node(node.op, args, node.params, node.type))
        sizes = tuple(map(size_of, recipe.symbols))
        if node.dtype == BOOL and node.type.size == 1:
            # A known condition selects at once.
            return p.full(node.type, bool(derived(recipe.truth, *sizes)))
        computed = COMPUTED(function=recipe, sizes=sizes, shape=node.shape, dtype=node.dtype)
        self._recipes[computed] = recipe.result
        return computed


class _Recipe:
    """Computes a node, which reads no input, from a number for each of its symbols."""

    def __init__(self, result: Node) -> None:
        self.result = result
        self.symbols = sorted(free_symbols(sizes_in(toposort([result]))))

    @cached_property
    def _code(self) -> PythonCode:
        return PythonCode(Graph((), (self.result,)))

    def __call__(self, *sizes: int) -> Any:
        return self._code.bind(dict(zip(self.symbols, sizes, strict=True)))()[0]

    def truth(self, *sizes: int) -> bool:
        return bool(self(*sizes))


def _check_spacing(index: Node) -> None:
    """An index that is evenly spaced makes a slice of a gather, which needs it as a constant."""
    function, sizes = index.params["function"], index.params["sizes"]

    def is_evenly_spaced(*numbers: int) -> bool:
        entries = function(*numbers).ravel()
        steps = entries[1:] - entries[:-1]
        return bool((steps == steps[:1]).all() and steps.all())

    if len(p.squeezed(index.shape)) <= 1 and derived(is_evenly_spaced, *sizes):
        for size in sizes:
            bool(size == example(size))
