"""A schedule: all that was decided about a graph, as a tree that can be printed and emitted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradatim.compiler.views import source_of
from gradatim.control.update import UPDATE
from gradatim.ir import CONSTANT, Graph, Node

_Names: TypeAlias = Callable[[Sequence[Node]], str]


class Fused(NamedTuple):
    """One elementwise kernel. It reads `inputs`, computes `members` and stores `outputs`."""

    inputs: list[Node]
    members: list[Node]
    outputs: list[Node]

    def lines(self, names: _Names) -> Iterator[str]:
        yield f"{names(self.outputs)} = {operations(self.members)} of {names(self.inputs)}"


class Piecewise(NamedTuple):
    """A fused kernel, run box by box, so that it reads the pieces of some `joins` in place."""

    fused: Fused
    joins: list[Node]

    def lines(self, names: _Names) -> Iterator[str]:
        for join in self.joins:
            yield from (f"{line}, not copied" for line in Single(join).lines(names))
        yield from self.fused.lines(names)


class Single(NamedTuple):
    """A node with kernels of its own. A reduction may compute its argument as it goes."""

    node: Node
    producer: Fused | None = None

    def lines(self, names: _Names) -> Iterator[str]:
        args = names(self.producer.inputs if self.producer else self.node.args)
        inner = f" of {operations(self.producer.members)}" if self.producer else ""
        yield f"{names([self.node])} = {operations([self.node])}{inner} of {args}"


class Level(NamedTuple):
    """Work that needs earlier levels only. In a tile, its products share calls."""

    fused: list[Fused]
    others: list[Node]
    strips: Strips | None = None

    @property
    def stored(self) -> list[Node]:
        outputs = [node for fused in self.fused for node in fused.outputs]
        return [*outputs, *self.others, *(self.strips.leaving if self.strips else ())]

    def lines(self, names: _Names) -> Iterator[str]:
        if self.strips:
            yield from self.strips.lines(names)
        items: list[Fused | Single] = [*self.fused, *map(Single, self.others)]
        for item in items:
            yield from item.lines(names)


class Strips(NamedTuple):
    """A loop inside a tile, along a second axis of this `length`."""

    length: int
    width: int
    #: The label of that axis in each node. Below zero, the node sums over it.
    labels: Mapping[Node, int]
    #: Each node's copy for one strip. `reads` and `levels` are about those.
    copies: Mapping[Node, Node]
    reads: Mapping[Node, Sequence[Node | None]]
    levels: list[Level]
    #: The nodes that are needed whole.
    leaving: list[Node]

    def lines(self, names: _Names) -> Iterator[str]:
        yield f"for each strip of {self.width} in {self.length}:"
        for level in self.levels:
            yield from (f"  {line}" for line in level.lines(names))
        if self.leaving:
            yield f"{names(self.leaving)} = all of {names([self.copies[n] for n in self.leaving])}"


@dataclass(frozen=True)
class Tiles:
    """A loop over tiles of rows, which runs all the `levels` on each, inside the cache."""

    rows: int
    #: How many rows a tile has room for, and how many it takes.
    size: int
    filled: int
    #: Threads take the tiles in this many groups, each with its own accumulators.
    chunks: int
    levels: list[Level]
    #: The label of the row axis of each value in the tile. Below zero, it sums over the rows.
    labels: Mapping[Node, int]
    #: For each argument of each node computed here, the node here that holds its data, if any.
    reads: Mapping[Node, Sequence[Node | None]]
    #: The sums over rows, each of which has an accumulator.
    accumulators: Sequence[Node]
    #: Of its row-wise values, those that become whole arrays, and those kept for a later pass.
    materialised: frozenset[Node]
    spilled: frozenset[Node]
    #: The nodes that run with their features in the lanes. The others have their rows there.
    row_major: frozenset[Node] = frozenset()

    def lines(self, names: _Names) -> Iterator[str]:
        yield f"for each tile of {self.filled} in {self.rows} rows, in {self.chunks} chunks:"
        for level in self.levels:
            yield from (f"  {line}" for line in level.lines(names))
            for verb, nodes in (("materialise", self.materialised), ("spill", self.spilled)):
                if leaving := [node for node in level.stored if node in nodes]:
                    yield f"  {verb} {names(leaving)}"
        if self.accumulators:
            yield f"add up the chunks of {names(self.accumulators)}"


class Iterate(NamedTuple):
    """A loop. `results` has the node that reads each of its results, if one does."""

    node: Node
    results: list[Node | None]
    #: `None` if the body is scalar code, with its carries in registers.
    body: Schedule | None
    #: The cost of one step.
    work: int

    def lines(self, names: _Names) -> Iterator[str]:
        length = self.node.params["length"]
        how = "while its flag holds" if self.node.params["conditional"] else f"{length} times"
        yield f"{_heading(self, names)}, repeated {how}:"
        if self.body is None:
            work = [node for node in self.node.params["body"].nodes if node.args]
            yield f"  in registers: {operations(work)}"
        else:
            yield from (f"  {line}" for line in str(self.body).splitlines())


def computed_by(body: Graph) -> list[Node]:
    """Return the outputs of a loop's schedule: a step passes on its inputs without a copy."""
    parts = [x for y in body.outputs for x in (y.args if y.op is UPDATE else [y])]
    return [node for node in dict.fromkeys(parts) if node not in body.inputs]


class Branch(NamedTuple):
    """A choice among bodies, by the first argument."""

    node: Node
    results: list[Node | None]
    bodies: list[Schedule]

    def lines(self, names: _Names) -> Iterator[str]:
        yield f"{_heading(self, names)}:"
        for number, body in enumerate(self.bodies):
            yield f"  case {number}:"
            yield from (f"    {line}" for line in str(body).splitlines())


def _heading(statement: Iterate | Branch, names: _Names) -> str:
    results = names([node for node in statement.results if node])
    return f"{results} = {operations([statement.node])} of {names(statement.node.args)}"


#: One statement of a schedule. Each kind has `lines`, and a case in `emit/emitter.py`.
Statement: TypeAlias = Fused | Piecewise | Single | Tiles | Iterate | Branch


class Schedule(NamedTuple):
    graph: Graph
    body: list[Statement]

    def __str__(self) -> str:
        known = {node: f"in{index}" for index, node in enumerate(self.graph.inputs)}

        def name(node: Node) -> str:
            if node.op is CONSTANT and not node.ndim:
                return str(node.params["value"])
            return known.setdefault(node, f"v{len(known) - len(self.graph.inputs)}")

        def names(nodes: Sequence[Node]) -> str:
            return ", ".join(map(name, map(source_of, nodes)))

        lines = [line for statement in self.body for line in statement.lines(names)]
        return "\n".join([*lines, f"return {names(self.graph.outputs)}"])

    def summary(self) -> list[str]:
        """Return a line for each loop over tiles, and one for all the rest."""
        lines, whole = [], set[Node]()
        for statement in self.body:
            if isinstance(statement, Tiles):
                size = f"{len(statement.reads)} operations on {statement.rows} rows"
                lines.append(f"native: {size}, in tiles of {statement.filled}")
            elif isinstance(statement, Iterate):
                where = "as kernel calls" if statement.body else "in registers"
                where += ", with an example in each lane" * ("examples" in statement.node.params)
                lines.append(f"native: a loop, {where}")
                lines += (
                    [f"  {line}" for line in statement.body.summary()] if statement.body else []
                )
            elif isinstance(statement, Branch):
                lines.append(f"native: a choice among {len(statement.bodies)} branches")
            else:
                whole.update(nodes_of(statement))
        return lines + [f"native: {len(whole)} operations on whole arrays"] * bool(whole)


def nodes_of(statement: Fused | Piecewise | Single) -> list[Node]:
    if isinstance(statement, Piecewise):
        return [*statement.joins, *statement.fused.members]
    if isinstance(statement, Fused):
        return statement.members
    return [*(statement.producer.members if statement.producer else ()), statement.node]


def operations(nodes: Sequence[Node]) -> str:
    """Name the operations of `nodes`, as in `tanh, 3 mul`."""
    counts = Counter(node.op.name.removesuffix("_p") for node in nodes)
    return ", ".join(f"{count} " * (count > 1) + name for name, count in counts.items())
