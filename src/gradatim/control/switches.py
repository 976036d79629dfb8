"""The primitive behind `cond`, `switch` and `checkpoint`.

    switch(index, *operands) -> branches[index](index, *operands)

Its derivatives are switches that compute the inside of the branch again. With one branch, that is
all that `checkpoint` asks for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gradatim import primitives as p
from gradatim.autodiff.batching import batched
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control import lanes
from gradatim.control.base import Analysis, Flow, Structured, joined
from gradatim.control.slots import Slot, entering, unflatten
from gradatim.ir import Graph, Node, Type, array_type, placeholder, toposort, tuple_type
from gradatim.ir.bodies import Body, body_of

K = TypeVar("K")


def switch(operands: Mapping[Node, Node], branches: Sequence[Sequence[Node]]) -> list[Node]:
    """Return the outputs of one of `branches`, which read the keys of `operands`.

    The first operand chooses. Those that no branch reads are left out.
    """
    if not branches[0]:
        return []
    read = {next(iter(operands)), *toposort(y for outputs in branches for y in outputs)}
    inputs = [x for x in operands if x in read]
    bodies = tuple(body_of(inputs, outputs) for outputs in branches)
    return p.results(SWITCH(*[operands[x] for x in inputs], branches=bodies))


def _opened(node: Node, args: Sequence[Node]) -> tuple[dict[Node, Node], list[Graph]]:
    """Return the branches on one set of inputs, and the argument for each of those."""
    inputs = tuple(placeholder(arg.type) for arg in node.args)
    graphs = [Graph(inputs, tuple(body.apply(inputs))) for body in node.params["branches"]]
    return dict(zip(inputs, args, strict=True)), graphs


def _leaving(
    operands: dict[Node, Node], found: Sequence[Mapping[K, p.Masked]], apart: bool
) -> dict[K, p.Masked]:
    """Return the derivatives that the chosen branch has `found`. Masks may be kept `apart`."""
    slots = {key: Slot.holding(*[own.get(key) for own in found]) for own in found for key in own}
    flat = [{key: slot.flatten(own.get(key)) for key, slot in slots.items()} for own in found]
    results: dict[K, list[Node]] = {key: [] for key in slots}
    for part in (slice(1), slice(1, 2)) if apart else (slice(2),):
        made = iter(
            switch(operands, [[y for ys in own.values() for y in ys[part]] for own in flat])
        )
        for key, nodes in flat[0].items():
            results[key] += [next(made) for _ in nodes[part]]
    return {key: unflatten(nodes) for key, nodes in results.items()}


class Switch(Structured):
    def result_type(self, *types: Type, branches: tuple[Body, ...], sizes: tuple[int, ...]) -> Type:
        if not branches or types[:1] != (array_type((), p.INDEX),):
            raise TypeError(f"{self.name}: expected an index and some branches, got {list(types)}.")
        result = tuple_type(y.type for y in branches[0].outputs)
        for body in branches:
            takes, gives = (tuple(x.type for x in xs) for xs in (body.inputs, body.outputs))
            if takes != types or gives != result.parts:
                raise TypeError(f"{self.name}: a branch goes from {takes} to {gives}.")
        return result

    def _runner(self, compile: p.BodyCompiler, **params: Any) -> Callable[..., Any]:
        runners = [compile(body) for body in params["branches"]]
        return lambda index, *arrays: runners[index](index, *arrays)

    def keeping(self, node: Node, args: Sequence[Node], indices: Sequence[int]) -> Node:
        operands, graphs = _opened(node, args)
        made = switch(operands, [[graph.outputs[i] for i in indices] for graph in graphs])
        return p.pack([*map(dict(zip(indices, made, strict=True)).get, range(max(indices) + 1))])

    def _flows(
        self, node: Node, given: list[Flow[Any]], analysis: Analysis[Any]
    ) -> list[Flow[Any]]:
        found = [
            analysis(body.outputs, dict(zip(body.inputs, given, strict=True)))
            for body in node.params["branches"]
        ]
        return [joined(*flows) for flows in zip(*found, strict=True)]

    def push(self, node: Node, given: p.Jets, rule: p.JetRule) -> p.Jets:
        operands, graphs = _opened(node, node.args)
        seeds = {key: entering(operands, value) for key, value in given.items()}
        # A mask must not read the tangents, or their switch would have no transpose.
        return _leaving(operands, [rule(graph, seeds) for graph in graphs], apart=True)

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, p.Masked]:
        operands, graphs = _opened(node, node.args)
        seeds = [Cotangent(*entering(operands, value)) for value in cotangents.values()]
        positions = [index for index, flag in enumerate(linear) if flag]

        def pulled(graph: Graph) -> dict[int, p.Masked]:
            outputs = [graph.outputs[index] for index in cotangents]
            found = transpose(outputs, seeds, [graph.inputs[index] for index in positions])
            return {index: c[:2] for index, c in zip(positions, found, strict=True) if c}

        return _leaving(operands, list(map(pulled, graphs)), apart=False)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        if args[0].ndim:
            return p.pack(_each_its_own(node, args, size))
        inputs = [placeholder(arg.type) for arg in args]
        found = [_on(body, inputs, size) for body in node.params["branches"]]
        shapes = [max((y.shape for y in ys), key=len) for ys in zip(*found, strict=True)]
        branches = [
            [p.broadcast(y, shape=shape) for y, shape in zip(ys, shapes, strict=True)]
            for ys in found
        ]
        return p.pack(switch(dict(zip(inputs, args, strict=True)), branches))


def _on(body: Body, args: Sequence[Node], size: int) -> list[Node]:
    return batched(body.outputs, dict(zip(body.inputs, args, strict=True)), size)


def _each_its_own(node: Node, args: Sequence[Node], size: int) -> list[Node]:
    """Run every branch on all the examples, and select."""
    results: list[Node] = []
    for number, body in enumerate(node.params["branches"]):
        active = p.equal(args[0], p.full(args[0].type, number))
        if lanes.may_fail(body.nodes):
            safe = [
                new if new.type is old.type else lanes.harmless(active, new)
                for new, old in zip(args, node.args, strict=True)
            ]
            is_taken = p.convert(lanes.any_of(active), dtype=p.INDEX)
            operands = {placeholder(x.type): x for x in (is_taken, *safe)}
            outputs = _on(body, list(operands)[1:], size)
            outputs = switch(operands, [[p.full(y.type, 0) for y in outputs], outputs])
        else:
            outputs = _on(body, args, size)
        pairs = zip(outputs, body.outputs, strict=True)
        whole = [p.broadcast(new, shape=(size, *old.shape)) for new, old in pairs]
        results = [lanes.select(active, *ys) for ys in zip(whole, results, strict=False)] or whole
    return results


SWITCH = Switch("switch")
