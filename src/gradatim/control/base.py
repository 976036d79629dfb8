"""What loops and branches share: symbolic sizes, tangents and the analyses of their bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM, JvpRule
from gradatim.autodiff.linearize import linearize
from gradatim.ir import (
    Graph,
    Node,
    TupleType,
    array_type,
    dependents,
    placeholder,
    rebuild,
    toposort,
)
from gradatim.ir.bodies import Body, bodies_in, body_of, with_nested
from gradatim.ir.graph import PICK
from gradatim.ir.sizes import Size, Symbol, size_of, substitute

T = TypeVar("T")
#: For each argument from which a derivative reaches a value, by position, a fact about its path.
Flow: TypeAlias = dict[int, T]
#: Gives the flow into each of some nodes, from that into the inputs.
Analysis: TypeAlias = Callable[[Sequence[Node], dict[Node, Flow[T]]], list[Flow[T]]]


class WithBodies(p.HigherOrder):
    """The param `sizes` has the bodies' symbols. Giving other sizes for it specialises them."""

    def __call__(self, *args: Node, **params: Any) -> Node:
        return super().__call__(*args, **self._sized(params))

    def mapped(
        self, node: Node, args: Sequence[Node], rewrite: Callable[[Graph], Sequence[Node]]
    ) -> Node:
        params = with_bodies(node.params, lambda body: body_of(body.inputs, rewrite(body)))
        return self(*args, **params)

    def runner(self, compile: p.BodyCompiler, **params: Any) -> Callable[..., Any]:
        return self._runner(compile, **self._sized(params))

    def _runner(self, compile: p.BodyCompiler, *args: Any, **params: Any) -> Callable[..., Any]:
        raise NotImplementedError

    def _sized(self, params: Mapping[str, Any]) -> dict[str, Any]:
        if sizes := params.get("sizes"):
            known = dict(zip(_symbols(params), sizes, strict=True))
            if not all(isinstance(n, Size) and n.lone_symbol() is s for s, n in known.items()):
                specialise = _Specialiser(known)
                params = with_bodies(params, lambda body: body_of(*specialise(body)))
        # The order is part of a node's identity.
        return dict(sorted({**params, "sizes": tuple(map(size_of, _symbols(params)))}.items()))


def _symbols(params: Mapping[str, Any]) -> list[Symbol]:
    return sorted({symbol for body in bodies_in(params) for symbol in body.symbols})


def with_bodies(params: Mapping[str, Any], change: Callable[[Body], Body]) -> dict[str, Any]:
    bodies = tuple(map(change, bodies_in(params)))
    changed = {"body": bodies[0]} if "body" in params else {"branches": bodies}
    return {**params, **changed, "sizes": ()}


class _Specialiser:
    """Copies graphs of primitives with the `known` sizes for their symbols."""

    def __init__(self, known: Mapping[Symbol, int]) -> None:
        self._known = known
        self._rules: dict[JvpRule, JvpRule] = {}

    def __call__(self, graph: Graph) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
        inputs = {
            x: placeholder(array_type(substitute(x.shape, self._known), x.dtype))
            for x in graph.inputs
        }
        return tuple(inputs.values()), tuple(rebuild(graph.outputs, self._copy, dict(inputs)))

    def _copy(self, node: Node, args: list[Node]) -> Node | None:
        if not isinstance(node.op, p.Primitive):
            return None
        params = {key: substitute(value, self._known) for key, value in node.params.items()}
        if node.op is CUSTOM:
            rule = params["jvp_rule"]
            params["jvp_rule"] = self._rules.setdefault(
                rule, JvpRule(lambda: Graph(*self(rule.graph)))
            )
        return node.op(*args, **params)


class Structured(WithBodies, p.ControlFlow):
    """A loop or a branch."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._sources: WeakKeyDictionary[Node, list[Flow[None]]] = WeakKeyDictionary()
        self._labels: WeakKeyDictionary[Node, list[Flow[p.Labels]]] = WeakKeyDictionary()

    def keeping(self, node: Node, args: Sequence[Node], indices: Sequence[int]) -> Node:
        """Return a tuple with these results alone, which does no work for the others."""
        raise NotImplementedError

    def _flows(
        self, node: Node, given: list[Flow[Any]], analysis: Analysis[Any]
    ) -> list[Flow[Any]]:
        """Return the flow into each result. `given` has that into each input of the bodies."""
        raise NotImplementedError

    def jvps(self, node: Node, tangents: p.Tangents) -> p.Tangents:
        def rule(body: Graph, seeds: p.Jets) -> p.Jets:
            moving = {body.inputs[index]: seed for (index, _), (seed, _) in seeds.items()}
            return _as_jets(linearize(body.outputs, moving))

        found = self.push(node, _as_jets(tangents), rule)
        assert isinstance(node.type, TupleType)
        return [found[i, 1][0] if (i, 1) in found else None for i in range(len(node.type.parts))]

    def sources(self, node: Node, index: int) -> Sequence[Node]:
        if node not in self._sources:
            given = [{i: None} if x.type.inexact else {} for i, x in enumerate(node.args)]
            self._sources[node] = self._flows(node, given, _reaching)
        return [node.args[position] for position in self._sources[node][index]]

    def result_labels(self, node: Node, index: int) -> Sequence[tuple[Node, p.Labels]]:
        if (flows := self._labels.get(node)) is None:
            pairs = enumerate(bodies_in(node.params)[0].inputs)
            given = [{i: tuple(range(x.ndim))} if x.type.inexact else {} for i, x in pairs]
            flows = self._flows(node, given, _labelling)
            # The labels of a custom rule may be a guess that is still being refined.
            if not any(inner.op is CUSTOM for inner in with_nested([node])):
                self._labels[node] = flows
        return [(node.args[position], labels) for position, labels in flows[index].items()]


def has_control_flow(outputs: Sequence[Node]) -> bool:
    return any(isinstance(node.op, Structured) for node in toposort(outputs))


def _as_jets(tangents: p.Tangents) -> p.Jets:
    return {(index, 1): (tangent, None) for index, tangent in enumerate(tangents) if tangent}


def joined(*flows: Flow[Any]) -> Flow[Any]:
    """Return the flow into a value that may be any of several. Labels that differ are lost."""
    result: Flow[Any] = {}
    for flow in flows:
        for position, labels in flow.items():
            known = result.setdefault(position, labels)
            if known != labels:
                pairs = zip(known, labels, strict=True)
                result[position] = tuple(a if a == b else None for a, b in pairs)
    return result


def _reaching(outputs: Sequence[Node], known: dict[Node, Flow[None]]) -> list[Flow[None]]:
    for node in dependents(outputs, [x for x, flow in known.items() if flow]):
        if node not in known:
            args = node.args
            if node.op is PICK:
                args = tuple(args[0].op.sources(args[0], node.params["index"]))
            known[node] = {position: None for arg in args for position in known.get(arg, ())}
    return [known.get(output, {}) for output in outputs]


def _labelling(outputs: Sequence[Node], known: dict[Node, Flow[p.Labels]]) -> list[Flow[p.Labels]]:
    def moved(flow: Flow[p.Labels], labels: p.Labels) -> Flow[p.Labels]:
        kept = {axis: to for axis, to in enumerate(labels) if to is not None and to >= 0}
        return {
            position: tuple(None if axis is None else kept.get(axis) for axis in axes)
            for position, axes in flow.items()
        }

    for node in dependents(outputs, [x for x, flow in known.items() if flow]):
        if node not in known:
            operands = p.labelled_operands(node)
            known[node] = joined(*[moved(known[x], ls) for x, ls in operands if x in known])
    return [known.get(output, {}) for output in outputs]
