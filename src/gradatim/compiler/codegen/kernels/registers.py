"""The kernel for a loop over a few numbers: one function, with its carries in registers.

Inner loops and branches are part of it. The states that a later sweep reads go on a tape. If the
loop is mapped, each vector lane has an example, and a mask says which of them are still running.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, is_costly
from gradatim.compiler.codegen.kernels import scalars
from gradatim.compiler.codegen.kernels.control import ENDLESS, iterations, stop
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.compiler.codegen.kernels.scalars import Scope
from gradatim.compiler.codegen.kernels.stacks import InMemory, InPlace, PerStep, Tape, listed
from gradatim.compiler.views import VIEWS
from gradatim.control.loops import LOOP
from gradatim.control.mapped import MOST_ENTRIES, is_small, tables_of
from gradatim.control.passes import has_several_sweeps
from gradatim.control.structure import Loop, Sweep
from gradatim.control.switches import SWITCH
from gradatim.control.update import UPDATE
from gradatim.ir import Array, Graph, Node, Op, toposort
from gradatim.ir.bodies import Body, bodies_in, with_nested

# A longer body would be slow to compile.
_MOST_INSTRUCTIONS = 12_000
_COSTLY_INSTRUCTIONS = 20
# A shorter branch costs less than the test for whether any lane takes it.
_SHORTEST_SKIPPED = 32


def fits_registers(node: Node) -> bool:
    """Whether `RegisterLoop` can run the loop `node`, and should. Its body must be expanded."""
    body: Body = node.params["body"]
    if not is_small(node) or not all(map(_has_rule, with_nested(body.nodes))):
        return False
    return _counts_first(node) and instructions(body.nodes) <= _MOST_INSTRUCTIONS


def _has_rule(node: Node) -> bool:
    if node.op is LOOP:
        return _counts_first(node) and not any(y.op is UPDATE for y in node.params["body"].outputs)
    if node.op in INSTRUCTIONS:
        return node.args[0].dtype.kind in INSTRUCTIONS[node.op].kinds
    return not node.args or node.op in _RULES or isinstance(node.op, Routine)


def _counts_first(node: Node) -> bool:
    return not has_several_sweeps(node) or Loop.of(node).counts_first()


def needs_tape(node: Node) -> bool:
    """Whether the loop `node` keeps anything on a tape, if it runs in registers."""
    inner = [x for x in with_nested(node.params["body"].nodes) if x.op is LOOP]
    stacks = any(loop.xs or loop.ys for loop in map(Loop.of, inner))
    return stacks or any(map(has_several_sweeps, (node, *inner)))


def instructions(nodes: Sequence[Node]) -> int:
    """Return about how many instructions the code for `nodes` has."""
    count = 0
    for node in nodes:
        if nested := bodies_in(node.params):
            count += sum(instructions(body.nodes) for body in nested)
        elif node.op is p.contract:
            count += p.contract.multiply_adds(node)
        elif isinstance(node.op, Routine):
            count += node.op.work(node)
        elif node.op is p.scatter_add:
            count += 2 * node.shape[node.params["axis"]] * node.args[0].type.size
        elif node.args and node.op not in (*VIEWS, p.concat, p.pad, UPDATE):
            size = max(node.type.size, min(MOST_ENTRIES, node.args[0].type.size))
            count += size * (_COSTLY_INSTRUCTIONS if is_costly(node) else 1)
    return count


@dataclass(frozen=True)
class RegisterLoop:
    """Its tile is a vector of examples. A loop that isn't mapped has just one.

    Arguments: the length, and the tape; each operand and then each result, with its strides from
    one example to the next and from one step to the next.
    """

    body: Body
    consts: int
    reverse: tuple[bool, ...]
    conditional: bool
    lanes: int
    #: For each operand and result, whether the examples have different ones.
    mapped: tuple[bool, ...]
    loops: ClassVar[bool] = True

    def emit(self, f: Builder) -> None:
        body, lanes = self.body, self.lanes
        loop = Loop.called(LOOP, body.inputs, {**vars(self), "length": None})
        length, tape = f.word(), Tape(f.pointer(in_scratch=True), f.constant(0), lanes)
        # Lanes past the last example repeat it, and write what it does.
        examples = (
            f.lane_numbers(lanes).intrinsic("smin", (f.count - 1).splat(lanes))
            if lanes > 1
            else None
        )
        places = []
        for node, mapped in zip((*body.inputs, *body.outputs), self.mapped, strict=True):
            address, apart, stride = f.pointer(in_scratch=False), f.word(), f.word()
            offsets = examples * apart.splat(lanes) if examples and mapped else None
            first = InMemory(address.at(f.first * apart), node.type, lanes, offsets)
            places.append(PerStep(first, stride))
        tables = tables_of(body, slice(self.consts))
        given: dict[Node, Any] = {
            x: stack if x in loop.xs else stack.first if x in tables else stack.first.load()
            for x, stack in zip(body.inputs, places, strict=False)
        }
        results, count = places[len(given) :], len(loop.carries)
        ends, ys = (
            {c.input: y.first for c, y in zip(loop.carries, results, strict=False)},
            results[count:],
        )
        for carry in [carry for carry in loop.carries if carry.output.op is UPDATE]:
            # It is a table in the place of its result, which each step then writes to.
            x = carry.input
            f.move(given[x].address, ends[x].address, f.constant(x.type.nbytes))
            loop.carries.remove(carry)
            loop.consts[x], given[x] = x, ends[x]
            loop.ys.append(carry.output)
            ys.append(PerStep(InPlace(ends[x]), f.constant(0)))
        finals = _run(Scope(f, lanes, None, tape), loop, length, given, ys)
        for carry, final in zip(loop.carries, finals, strict=True):
            ends[carry.input].store(final)


def _flat(arrays: Sequence[Array]) -> list[Value]:
    return [value for array in arrays for value in array.flat]


def _shaped(values: Sequence[Value], like: Sequence[Array]) -> list[Array]:
    rest = iter(values)
    return [listed(rest, array.shape) for array in like]


def _run(
    scope: Scope, loop: Loop, length: Value, given: Mapping[Node, Any], ys: Sequence[PerStep]
) -> list[Array]:
    """Emit all the sweeps of `loop`, and return its last carries. Each of its xs is a `PerStep`."""
    plain = loop.sweeps()
    sweeps = list(map(loop.looking_back, plain))
    flag = loop.carries[0].input if loop.conditional else None
    read = set(loop.states_read(sweeps))
    if flag and scope.lanes > 1 and len(sweeps) > 1:
        read.add(flag)
    operands = {x: given[x] for x in (*loop.consts, *loop.xs)}
    finals: dict[Node, Array] = {}
    for before, sweep in zip(plain, sweeps, strict=True):
        starts = {**given, **{x: finals[earlier] for x, earlier in sweep.resumes.items()}}
        kept = [carry.input for carry in before.carries if carry.input in read]
        new = dict(zip(before.ys, sweep.ys, strict=True))
        writes = [(new[y], stack) for y, stack in zip(loop.ys, ys, strict=True) if y in new]
        run = _Sweep(sweep, flag, operands, writes, kept)
        scope, length = run.emit(scope, length, [starts[carry.input] for carry in sweep.carries])
        finals |= run.finals
        operands = operands | run.stacks
    return [finals[carry.input] for carry in loop.carries]


class _Sweep:
    """One run over the steps. It puts the states that are `kept` on the tape."""

    def __init__(
        self,
        sweep: Sweep,
        flag: Node | None,
        operands: Mapping[Node, Any],
        writes: Sequence[tuple[Node, PerStep]],
        kept: Sequence[Node],
    ) -> None:
        self._sweep, self._flag, self._operands = sweep, flag, operands
        self._writes, self._kept = writes, kept
        self._own = [carry.input for carry in sweep.carries]
        self._ends = [*[carry.output for carry in sweep.carries], *[y for y, _ in writes]]
        self.finals: dict[Node, Array] = {}
        self.stacks: dict[Node, PerStep] = {}

    def emit(self, scope: Scope, length: Value, starts: list[Array]) -> tuple[Scope, Value]:
        """Return the scope with what is left of the tape, and the number of steps."""
        f, tape, types = scope.builder, scope.tape, [x.type for x in self._kept]
        flat, counts, limit = _flat(starts), self._flag in self._own, length
        if counts and scope.active:
            flat[0] &= scope.active
        if types and counts:
            limit = length.intrinsic("smin", tape.room(types))
        elif types:
            tape = tape.holding(types, length)
        self.stacks = dict(zip(self._kept, tape.stacks(types), strict=True))
        # An instruction takes about as long as a vector's worth of multiply-adds.
        work = f.constant(16 * (1 + instructions(toposort(self._ends))))
        with iterations(f, limit, work, flat, flat[0].any() if counts else None) as step:
            index = length - 1 - step.index if self._sweep.reverse else step.index
            rest = tape.past(types, index + 1 if counts else length)
            step.values = self._step(scope._replace(tape=rest), index, _shaped(step.values, starts))
            step.goes_on = step.values[0].any() if counts else None
        if types and counts:
            with f.when(step.values[0].any() & (step.index < length)):
                stop(f)
        self.finals = dict(zip(self._own, _shaped(step.values, starts), strict=True))
        length = step.index if counts else length
        return scope._replace(tape=tape.past(types, length)), length

    def _step(self, scope: Scope, index: Value, states: list[Array]) -> list[Value]:
        values: dict[Node, Any] = dict(zip(self._own, states, strict=True))
        for x, stack in self.stacks.items():
            stack.at(index).store(values[x])
        masked = self._flag is not None and scope.lanes > 1
        for x, operand in self._operands.items():
            if x in self._sweep.reads or (masked and x is self._flag):
                values[x] = operand.at(index).load() if isinstance(operand, PerStep) else operand
        if masked:
            assert self._flag
            scope = scope._replace(active=values[self._flag].item())
        graph = Graph(tuple(values), tuple(self._ends))
        results = scalars.evaluate(scope, graph, list(values.values()), _RULES)
        for (_, stack), y in zip(self._writes, results[len(states) :], strict=True):
            stack.at(index).store(y)
        new = _flat(results[: len(states)])
        return _merged(scope.active, new, _flat(states)) if masked else new


def _merged(mask: Value | None, new: list[Value], old: list[Value]) -> list[Value]:
    return [mask.select(a, b) for a, b in zip(new, old, strict=True)] if mask else new


def _inner_loop(scope: Scope, node: Node, *args: Any) -> list[Array]:
    f, steps = scope.builder, node.params["length"]
    loop = Loop.called(LOOP, node.params["body"].inputs, node.params)
    given = dict(zip(node.params["body"].inputs, args, strict=True))
    length = f.constant(ENDLESS if steps is None else steps)
    stacks: list[PerStep] = []
    if types := [x.type for x in (*loop.xs, *loop.ys)]:
        # Registers can't be indexed by the step.
        tape = scope.tape.holding(types, length)
        stacks, scope = tape.stacks(types), scope._replace(tape=tape.past(types, length))
    for x, stack in zip(loop.xs, stacks, strict=False):
        for index in range(steps):
            stack.at(f.constant(index)).store(given[x][index, ...])
        given[x] = stack
    ys = stacks[len(loop.xs) :]
    finals = _run(scope, loop, length, given, ys)
    return finals + [
        listed(
            _flat([y.at(f.constant(i)).load() for i in range(steps)]), (steps, *y.first.type.shape)
        )
        for y in ys
    ]


def _branches(scope: Scope, node: Node, *args: Array) -> list[Array]:
    branches: Sequence[Body] = node.params["branches"]
    if len(branches) == 1:
        return scalars.evaluate(scope, branches[0], args, _RULES)
    zeros = [
        listed([scope.constant(0, element_type(y.dtype))] * y.type.size, y.shape)
        for y in branches[0].outputs
    ]
    values = _flat(zeros)
    for number, branch in enumerate(branches):
        taken = args[0].item().compare("eq", number)
        mask = None if scope.lanes == 1 else taken & scope.active if scope.active else taken
        inner = scope._replace(active=mask)
        if mask and instructions(branch.nodes) < _SHORTEST_SKIPPED:
            values = _merged(mask, _flat(scalars.evaluate(inner, branch, args, _RULES)), values)
            continue
        with scope.builder.when((mask or taken).any(), values) as values:
            values[:] = _merged(mask, _flat(scalars.evaluate(inner, branch, args, _RULES)), values)
    return _shaped(values, zeros)


_RULES: dict[Op, scalars.Rule] = {
    **scalars.RULES,
    LOOP: _inner_loop,
    UPDATE: lambda scope, node, x, lines, keys: (lines, keys),
    SWITCH: _branches,
}
