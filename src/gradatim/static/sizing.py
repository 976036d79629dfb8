"""Put numbers in place of a graph's symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM, Slopes
from gradatim.ir import Function, Graph, Node, Op, array_type, rebuild, toposort
from gradatim.ir.sizes import Size, Symbol, substitute, symbolic, symbols
from gradatim.static.tangents import without_tangents

# A prime, so that it is unlikely to line up with a size that the user wrote.
_EXAMPLE_SIZE = 1_000_003


def settled(
    outputs: Sequence[Node], known: Mapping[Symbol, int]
) -> tuple[dict[Symbol, int], set[Symbol]]:
    """Return the sizes that `known` implies, and the symbols of `outputs` that remain unknown.

    A feed that a run leaves out, such as a tangent after `transpose`, still has sizes.
    """
    nodes = toposort(outputs)
    functions = dict.fromkeys(node.op for node in nodes if isinstance(node.op, Function))
    nodes += toposort(output for function in functions for output in function.graph.outputs)
    fits = [zip(n.shape, n.args[0].shape, strict=True) for n in nodes if n.op is p.fit]
    equalities = [pair for fit in fits for a, b in fit for pair in ((a, b), (b, a))]
    sizes, count = dict(known), -1
    while count < len(sizes):
        count = len(sizes)
        for size, other in equalities:
            symbol = size.lone_symbol() if isinstance(size, Size) else None
            if symbol and sizes.keys() >= set(symbols(other)):
                sizes.setdefault(symbol, substitute(other, sizes))
    read = {symbol for node in nodes for symbol in symbols((node.shape, *node.params.values()))}
    return sizes, read - sizes.keys()


def example_of(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return `outputs` as the planner takes them, for a question about their structure alone."""
    sizes, unknown = settled(outputs, {})
    while unknown:
        sizes, unknown = settled(outputs, sizes | {min(unknown): _EXAMPLE_SIZE})
    return without_tangents(Sizing(sizes)(outputs) if sizes else outputs)


class Sizing:
    """Copies graphs with the sizes in `known`. Values that were apart stay apart.

    The type rules run again on the numbers, which checks all that was assumed of the symbols.
    """

    def __init__(self, known: Mapping[Symbol, int]) -> None:
        self._known = known
        self._functions: dict[Function, Function] = {}
        self._rules: dict[Slopes, Slopes] = {}
        #: The copy of each node.
        self.copies: dict[Node, Node] = {}

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        return rebuild(outputs, self._recorded, self.copies)

    def _recorded(self, node: Node, args: list[Node]) -> Node:
        op = self._function(node.op) if isinstance(node.op, Function) else node.op
        return self._copy(node, op, args)

    def _copy(self, node: Node, op: Op, args: list[Node]) -> Node:
        same = op is node.op and tuple(args) == node.args
        if same and not symbolic((node.shape, *node.params.values())):
            return node
        params = {key: substitute(value, self._known) for key, value in node.params.items()}
        type = array_type(substitute(node.shape, self._known), node.dtype)
        if min(type.shape, default=0) < 0:
            raise ValueError(f"{op.name}: its result would be {type}.")
        if op is CUSTOM:
            params["slopes"] = self._sized_rule(params["slopes"])
        if op is p.size:
            return p.size(**params)
        copy = Node(op, tuple(args), params, type)
        op.check(copy)
        return copy

    def _function(self, function: Function) -> Function:
        if function not in self._functions:
            try:
                graph = self._graph(function.graph)
            except ValueError as error:
                raise ValueError(f"{function.name} fails, since {error}") from None
            self._functions[function] = Function(function.name, graph)
        return self._functions[function]

    def _sized_rule(self, slopes: Slopes) -> Slopes:
        return self._rules.setdefault(slopes, Slopes(lambda: self._graph(slopes.graph)))

    def _graph(self, graph: Graph) -> Graph:
        return Graph(tuple(self(graph.inputs)), tuple(self(graph.outputs)))
