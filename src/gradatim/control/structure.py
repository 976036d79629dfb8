"""A loop taken apart, so that a rule can add to it and build the results that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.ir import Node, constant, placeholder, toposort
from gradatim.ir.bodies import body_of


class Carry(NamedTuple):
    """A value that each step hands to the next."""

    input: Node
    init: Node
    output: Node
    #: Whether it starts at the last step, and moves toward the first.
    reverse: bool


class Sweep(NamedTuple):
    """One run over the steps, in one direction."""

    reverse: bool
    carries: list[Carry]
    ys: list[Node]
    #: The inputs of the body that it reads, other than its own carries.
    reads: list[Node]


@dataclass
class Loop:
    """`consts` and `xs` map inputs of the body to operands. `ys` are outputs of the body."""

    primitive: p.Primitive
    length: int | None
    conditional: bool = False
    consts: dict[Node, Node] = field(default_factory=dict)
    carries: list[Carry] = field(default_factory=list)
    xs: dict[Node, Node] = field(default_factory=dict)
    ys: list[Node] = field(default_factory=list)

    @staticmethod
    def of(node: Node, args: Sequence[Node] | None = None) -> Loop:
        """Return the loop that `node` runs, with `args` in place of its own if given."""
        return Loop.called(p.primitive_of(node), node.args if args is None else args, node.params)

    @staticmethod
    def called(primitive: p.Primitive, args: Sequence[Node], params: Mapping[str, Any]) -> Loop:
        body, first, count = params["body"], params["consts"], len(params["reverse"])
        pairs, last = list(zip(body.inputs, args, strict=True)), first + count
        carries = map(Carry, body.inputs[first:], args[first:], body.outputs, params["reverse"])
        return Loop(
            primitive,
            params["length"],
            params["conditional"],
            dict(pairs[:first]),
            list(carries),
            dict(pairs[last:]),
            list(body.outputs[count:]),
        )

    def build(
        self, finals: Iterable[Node], ys: Iterable[Node] = ()
    ) -> tuple[dict[Node, Node], dict[Node, Node]]:
        """Return the last values of carries, by their inputs, and the stacks of `ys`.

        The loop that it makes does only the work that these need.
        """
        tested = self.carries[: self.conditional]
        fixed = {c.input: c.init for c in self.carries[len(tested) :] if c.output is c.input}
        updates = {c.input: c.output for c in self.carries if c.input not in fixed}
        wanted, ys = [x for x in finals if x in updates], list(dict.fromkeys(ys))
        if not wanted and not ys:
            return fixed, {}
        live = set(
            toposort(
                [*wanted, *ys, *[c.input for c in tested]],
                reads=lambda node: (updates[node],) if node in updates else node.args,
            )
        )
        consts = {x: arg for x, arg in (self.consts | fixed).items() if x in live}
        carries = [c for c in self.carries if c.input in live and c.input in updates]
        xs = {x: arg for x, arg in self.xs.items() if x in live}
        inputs = [c.input for c in carries]
        # A node with no arguments passes for a constant.
        consts = consts if consts or carries or xs else dict([_unread()])
        call = self.primitive(
            *consts.values(),
            *[c.init for c in carries],
            *xs.values(),
            body=body_of([*consts, *inputs, *xs], [*[c.output for c in carries], *ys]),
            consts=len(consts),
            reverse=tuple(c.reverse for c in carries),
            length=self.length,
            conditional=self.conditional,
        )
        results = p.results(call)
        stacks = dict(zip(ys, results[len(inputs) :], strict=True))
        return fixed | dict(zip(inputs, results, strict=False)), stacks

    def results(self) -> list[Node]:
        """Return the last value of every carry, and then every stack."""
        inputs = [carry.input for carry in self.carries]
        finals, stacks = self.build(inputs, self.ys)
        return [*[finals[x] for x in inputs], *[stacks[y] for y in self.ys]]

    def levels(self) -> dict[Node, int]:
        """Return the first sweep that can compute each node. The odd ones run in reverse."""
        nodes = toposort([*[c.output for c in self.carries], *self.ys])
        levels = {c.input: int(c.reverse) for c in self.carries}
        while True:
            for node in nodes:
                if node.args:
                    levels[node] = max(levels.get(arg, 0) for arg in node.args)
            late = [c for c in self.carries if levels.get(c.output, 0) > levels[c.input]]
            if not late:
                return levels
            for carry in late:
                level = levels[carry.output]
                levels[carry.input] = level + (level + carry.reverse) % 2
                if level > 2 * len(self.carries):
                    raise TypeError("loop_p: carries of both directions depend on one another.")

    def sweeps(self) -> list[Sweep]:
        """Return the runs over the steps in their order. Each reads only those before it."""
        levels = self.levels()
        numbers = sorted({levels[c.input] for c in self.carries}) or [0]
        inputs = [*self.consts, *self.xs, *[c.input for c in self.carries]]
        found = []
        for number in numbers:
            carries = [c for c in self.carries if levels[c.input] == number]
            ys = [y for y in dict.fromkeys(self.ys) if max(levels.get(y, 0), numbers[0]) == number]
            read = set(toposort([*[c.output for c in carries], *ys])) - {c.input for c in carries}
            found.append(Sweep(number % 2 == 1, carries, ys, [x for x in inputs if x in read]))
        return found


def _unread() -> tuple[Node, Node]:
    operand = constant(False)
    return placeholder(operand.type), operand
