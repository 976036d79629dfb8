"""Graphs and the walks over them. No walk recurses: long chains are ordinary."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradatim.ir.node import NO_PARAMS, Node, Op, intern
from gradatim.ir.origins import attributed
from gradatim.ir.types import BOOL, TupleType, Type, array_type

#: The type of a recorded call with several results. Those of a primitive have a `TupleType`.
BUNDLE = array_type((0,), BOOL)
#: A tuple that a rule makes of values it has already. The param `indices` has their places.
PACK = Op("pack")
#: Gives the nodes that a walk goes on to, in place of a node's arguments.
Reads: TypeAlias = Callable[[Node], Sequence[Node]]


@dataclass(frozen=True)
class Graph:
    """The computation of `outputs` from `inputs`. What no output reads is not part of it."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def apply(self, args: Sequence[Node]) -> list[Node]:
        """Return the outputs, computed from `args` in place of the inputs."""
        return rebuild(self.outputs, known=dict(zip(self.inputs, args, strict=True)))


class Function(Op):
    """An operator at one signature: a name for a graph of primitives."""

    def __init__(self, name: str, graph: Graph) -> None:
        super().__init__(name)
        self.graph = graph
        self.types = tuple(output.type for output in graph.outputs)

    def record(self, args: tuple[Node, ...]) -> list[Node]:
        """Return new nodes for the results of a call. They are never merged with equal ones."""
        if len(self.types) == 1:
            return [Node(self, args, NO_PARAMS, self.types[0])]
        call = Node(self, args, NO_PARAMS, BUNDLE)
        return [pick(call, index, type) for index, type in enumerate(self.types)]

    def check(self, node: Node) -> None:
        given = [arg.type for arg in node.args]
        expected = [arg.type for arg in self.graph.inputs]
        if given != expected:
            raise TypeError(f"{self.name}: expected arguments {expected}, got {given}.")


class _Pick(Op):
    def with_args(self, node: Node, args: Sequence[Node]) -> Node:
        return pick(args[0], node.params["index"], node.type)


PICK = _Pick("pick")


def pick(call: Node, index: int, type: Type | None = None) -> Node:
    """Return one result of a node that has several. Only a `BUNDLE` needs to be told its `type`."""
    if call.op is PACK:
        position: int = call.params["indices"].index(index)
        return call.args[position]
    type = call.type.parts[index] if isinstance(call.type, TupleType) else type
    assert type is not None
    return intern((PICK, call.serial, index), PICK, (call,), {"index": index}, type)


def result_types(node: Node) -> tuple[Type, ...]:
    """Return the type of each result of an operator or a primitive."""
    if isinstance(node.op, Function):
        return node.op.types
    return node.type.parts if isinstance(node.type, TupleType) else (node.type,)


def toposort(
    outputs: Iterable[Node], skip: Container[Node] = (), reads: Reads | None = None
) -> list[Node]:
    """Return all that `outputs` read, arguments first, without entering the nodes in `skip`."""
    order: list[Node] = []
    seen: set[Node] = set()
    parents: list[Node] = []
    pending = [iter(outputs)]
    while pending:
        for node in pending[-1]:
            if node not in seen and node not in skip:
                seen.add(node)
                parents.append(node)
                pending.append(iter(reads(node) if reads else node.args))
                break
        else:
            pending.pop()
            if parents:
                order.append(parents.pop())
    return order


def consumers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Return who reads each of `nodes`, once for each use. They must be in topological order."""
    readers: dict[Node, list[Node]] = {}
    for node in nodes:
        readers[node] = []
        for arg in node.args:
            readers.setdefault(arg, []).append(node)
    return readers


def rebuild(
    outputs: Sequence[Node],
    replace: Callable[[Node, list[Node]], Node | None] | None = None,
    known: dict[Node, Node] | None = None,
) -> list[Node]:
    """Copy a graph from the inputs up.

    `replace(node, new_args)` gives a node's replacement, or `None` to keep its operation.
    `known` holds replacements made already, and gains the new ones.
    """
    known = {} if known is None else known
    for node in attributed(toposort(outputs, known)):
        args = [known[arg] for arg in node.args]
        new = replace(node, args) if replace else None
        known[node] = new or reapply(node, args)
    return [known[output] for output in outputs]


def reapply(node: Node, args: Sequence[Node]) -> Node:
    """Return `node` with other arguments, or itself if they are the same."""
    return node if node.args == tuple(args) else node.op.with_args(node, args)


def decompose(
    outputs: Sequence[Node],
    mark: Callable[[Node, Node], Node] = lambda old, new: new,
    replace: Callable[[Node, list[Node]], Node | None] = lambda node, args: None,
) -> list[Node]:
    """Replace every operator by its primitives. `mark(old, new)` may wrap each replacement.

    `replace(node, new_args)` may give another replacement for an operator.
    """
    bundles: dict[Node, list[Node]] = {}

    def inline(node: Node, args: list[Node]) -> Node:
        if isinstance(node.op, Function):
            other = replace(node, args)
            results = [other] if other else node.op.graph.apply(args)
            if len(results) == 1:
                return mark(node, results[0])
            bundles[node] = results
            return node
        if node.op is PICK and node.args[0] in bundles:
            return mark(node, bundles[node.args[0]][node.params["index"]])
        # A recorded node was never simplified, so it is rebuilt even if its arguments are the same.
        return mark(node, node.op.with_args(node, args) if args else node)

    return rebuild(outputs, inline)


class _Unreachable:
    """The nodes that no derivative can reach from sources as young as `oldest`."""

    def __init__(self, oldest: int, sources: Container[Node]) -> None:
        self.oldest = oldest
        self.sources = sources

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        if node.serial < self.oldest:
            return True
        carries = node.op.differentiable and (node.type.inexact or node.type is BUNDLE)
        return not carries and node not in self.sources


def dependents(
    outputs: Iterable[Node],
    sources: Collection[Node],
    cuts: Container[Node] = (),
    reads: Reads | None = None,
) -> list[Node]:
    """Return the nodes on differentiable paths from `sources` to `outputs`, arguments first.

    No path passes through a node in `cuts`, though it may start at one.
    """
    if not sources:
        return []
    reached = set(sources)
    path = []
    for node in toposort(outputs, _Unreachable(min(s.serial for s in sources), reached), reads):
        args = reads(node) if reads else node.args
        if node.op is PICK and args[0] in reached:
            args = args[0].op.sources(args[0], node.params["index"])
        if node in reached or (node not in cuts and not reached.isdisjoint(args)):
            reached.add(node)
            path.append(node)
    return path
