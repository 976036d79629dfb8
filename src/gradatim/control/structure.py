"""A loop taken apart, so that a rule can add to it and build the results that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.ir import CONSTANT, Node, constant, dependents, placeholder, rebuild, toposort
from gradatim.ir.bodies import body_of
from gradatim.ir.sizes import unguarded

_SMALL_SHARE = 8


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
    #: For each of its carries that starts from the last value of an earlier sweep's, that one.
    resumes: Mapping[Node, Node]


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
    #: If it is a mapped loop, the number of its examples.
    examples: int | None = None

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
            params.get("examples"),
        )

    def build(
        self, finals: Iterable[Node], ys: Iterable[Node] = ()
    ) -> tuple[dict[Node, Node], dict[Node, Node]]:
        """Return the last values of carries, by their inputs, and the stacks of `ys`.

        The loop that it makes does only the work that these need.
        """
        tested, mapping = self.carries[: self.conditional], {}
        inits = {c.input: c.init for c in self.carries}
        if (examples := self.examples) is not None:
            mapping = {"examples": examples}
            inits = {x: p.broadcast(y, shape=(examples, *x.shape)) for x, y in inits.items()}
        fixed = {
            c.input: inits[c.input] for c in self.carries[len(tested) :] if c.output is c.input
        }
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
            *[inits[x] for x in inputs],
            *xs.values(),
            body=body_of([*consts, *inputs, *xs], [*[c.output for c in carries], *ys]),
            consts=len(consts),
            reverse=tuple(c.reverse for c in carries),
            length=self.length,
            conditional=self.conditional,
            **mapping,
        )
        results = p.results(call)
        stacks = dict(zip(ys, results[len(inputs) :], strict=True))
        return fixed | dict(zip(inputs, results, strict=False)), stacks

    def results(self) -> list[Node]:
        """Return the last value of every carry, and then every stack."""
        inputs = [carry.input for carry in self.carries]
        finals, stacks = self.build(inputs, self.ys)
        return [*[finals[x] for x in inputs], *[stacks[y] for y in self.ys]]

    def reached_from(self, inputs: Iterable[Node]) -> set[Node]:
        """Return `inputs`, and the nodes of the body that derivatives of them reach at any step."""
        sources, ends = set(inputs), [*[c.output for c in self.carries], *self.ys]
        while True:
            reached = sources.union(dependents(ends, sources))
            if not (more := {c.input for c in self.carries if c.output in reached} - sources):
                return reached
            sources |= more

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

    def counts_first(self) -> bool:
        """Whether the number of steps is known once the first sweep ends."""
        return not self.conditional or self.levels()[self.carries[0].input] == 0

    def sweeps(self) -> list[Sweep]:
        """Return the runs over the steps in their order. Each reads only those before it."""
        levels = self.levels()
        numbers = sorted({levels[c.input] for c in self.carries}) or [0]
        found = []
        for number in numbers:
            carries = [c for c in self.carries if levels[c.input] == number]
            ys = [y for y in dict.fromkeys(self.ys) if max(levels.get(y, 0), numbers[0]) == number]
            found.append(self._sweep(number % 2 == 1, carries, ys, {}))
        return found

    def states_read(self, sweeps: Iterable[Sweep]) -> list[Node]:
        """Return the inputs of the carries that some of `sweeps` need from an earlier one."""
        read = {x for sweep in sweeps for x in sweep.reads}
        return [carry.input for carry in self.carries if carry.input in read]

    def _sweep(
        self, reverse: bool, carries: list[Carry], ys: list[Node], resumes: Mapping[Node, Node]
    ) -> Sweep:
        read = set(toposort([*[c.output for c in carries], *ys])) - {c.input for c in carries}
        inputs = [*self.consts, *self.xs, *[c.input for c in self.carries]]
        return Sweep(reverse, carries, ys, [x for x in inputs if x in read], resumes)

    def with_lookups_stored(self, sweep: Sweep) -> tuple[Sweep, dict[Node, Node]]:
        """Return `sweep`, reading a new input for each small lookup in an earlier sweep's carry.

        The lookups come with it, by their inputs. Stacking them takes less than stacking the carry.
        """
        ends, levels = [*[c.output for c in sweep.carries], *sweep.ys], self.levels()
        own = max((levels[c.input] for c in sweep.carries), default=0)
        states = set(self.states_read([sweep]))
        known = {
            node: placeholder(node.type)
            for node in toposort(ends)
            if node.op is p.gather
            and levels[node] < own
            and _viewed(node.args[0]) in states
            and not unguarded(node.args[0].shape)
            and _SMALL_SHARE * node.type.size <= node.args[0].type.size
        }
        lookups = {x: node for node, x in known.items()}
        new = iter(rebuild(ends, known=known))
        carries = [c._replace(output=next(new)) for c in sweep.carries]
        return self._sweep(sweep.reverse, carries, list(new), sweep.resumes), lookups

    def looking_back(self, sweep: Sweep) -> Sweep:
        """Return `sweep`, computing no result of a step that it has just read as a state.

        Going back, the result of step t is the state that step t + 1 read, so one more carry
        holds it. Of a leapfrog's two states, only one is then stored. The new `ys` are in order.
        """
        ends = [*[c.output for c in sweep.carries], *sweep.ys]
        # The flag of a conditional loop says which steps were taken, so it stays as it is.
        opposed = [c for c in self.carries[self.conditional :] if c.reverse != sweep.reverse]
        held: dict[Node, Carry] = {}
        for carry in opposed:
            if carry.input in sweep.reads and carry.output not in (*self.consts, *self.xs):
                held.setdefault(carry.output, carry)
        read = set(toposort(ends, held)) | {arg for x in toposort(ends, held) for arg in x.args}
        read.update(ends)
        while more := {held[y].input for y in read if y in held} - read:
            read |= more
        held = {y: c for y, c in held.items() if y in read and y.op is not CONSTANT}
        known = {y: placeholder(y.type) for y in held}
        resumes = {known[y]: carry.input for y, carry in held.items()}
        new = iter(rebuild([*ends, *resumes.values()], known=known))
        carries = [c._replace(output=next(new)) for c in sweep.carries]
        ys = [next(new) for _ in sweep.ys]
        carries += [Carry(x, x, next(new), sweep.reverse) for x in resumes]
        return self._sweep(sweep.reverse, carries, ys, resumes)


def _viewed(node: Node) -> Node:
    while node.op in (p.reshape, p.slice_, p.permute):
        node = node.args[0]
    return node


def _unread() -> tuple[Node, Node]:
    operand = constant(False)
    return placeholder(operand.type), operand
