"""Put numbers, or other formulas, in place of a graph's symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM, JvpRule
from gradatim.ir import CONSTANT, Function, Graph, Node, Op, array_type, placeholder, rebuild
from gradatim.ir.sizes import Symbol, substitute, symbolic

#: The operator that has dropped every axis of size one, and has taken no symbol for one.
SQUEEZE = "squeeze_all"


class Sizing:
    """Copies graphs with the sizes in `known`. Values that were apart stay apart.

    The type rules run again on the numbers, which checks all that was assumed of the symbols.
    """

    def __init__(self, known: Mapping[Symbol, int]) -> None:
        self._known = known
        self._functions: dict[Function, Function] = {}
        self._rules: dict[JvpRule, JvpRule] = {}
        #: The copy of each node.
        self.copies: dict[Node, Node] = {}

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        return rebuild(outputs, self._recorded, self.copies)

    def inputs(self, inputs: Sequence[Node]) -> list[Node]:
        """Copy the inputs first, so that they keep their order of age."""
        for x in sorted(inputs, key=lambda node: node.serial):
            self.copies[x] = placeholder(array_type(substitute(x.shape, self._known), x.dtype))
        return [self.copies[x] for x in inputs]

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
            params["jvp_rule"] = self._sized_rule(params["jvp_rule"])
        if op is p.size:
            return p.size(**params)
        if op.name == SQUEEZE and 1 in type.shape:
            raise ValueError("squeeze would drop an axis of size None. Name the axes to drop.")
        # Equal constants are one node, as they would be with these sizes from the start.
        is_constant = op is p.broadcast and args[0].op is CONSTANT
        if isinstance(op, p.Primitive) and (is_constant or isinstance(op, p.MultipleResults)):
            return op(*args, **params)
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

    def _sized_rule(self, jvp_rule: JvpRule) -> JvpRule:
        return self._rules.setdefault(jvp_rule, JvpRule(lambda: self._graph(jvp_rule.graph)))

    def _graph(self, graph: Graph) -> Graph:
        return Graph(tuple(self(graph.inputs)), tuple(self(graph.outputs)))
