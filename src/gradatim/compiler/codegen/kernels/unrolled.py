"""The kernel for a loop over a few numbers: one function, with its carries in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, is_costly
from gradatim.compiler.codegen.kernels import scalars
from gradatim.compiler.codegen.kernels.control import ENDLESS, iterations
from gradatim.compiler.views import VIEWS
from gradatim.control.loops import LOOP
from gradatim.control.switches import SWITCH
from gradatim.ir import Array, Graph, Node, Op
from gradatim.ir.bodies import Body, bodies_in, with_nested
from gradatim.ir.sizes import symbolic

#: A longer array is better off in vectors, and a longer body would be slow to compile.
MOST_ENTRIES, _MOST_INSTRUCTIONS = 40, 8000
_COSTLY_INSTRUCTIONS = 20
#: These become elementwise work and reductions before the kernel is written.
_EXPANDED = (p.position, p.cumulative_sum, p.is_max, p.is_min)


def fits_registers(node: Node) -> bool:
    """Whether `UnrolledLoop` can run the loop `node`, and should."""
    body: Body = node.params["body"]
    nodes = list(with_nested(body.nodes))
    if any(symbolic((n.shape, *n.params.values())) for n in (*body.inputs, *nodes)):
        return False
    # A table that is only looked up stays in memory, so it may have any size.
    read = {arg for n in nodes for arg in n.args[n.op is p.gather :]}.union(body.outputs)
    tables = set(body.inputs[: node.params["consts"]]) - read
    arrays = [n for n in (*body.inputs, *nodes) if n not in tables and n.dtype.kind != "O"]
    if not all(0 < n.type.size <= MOST_ENTRIES for n in arrays):
        return False
    return all(map(_has_rule, nodes)) and instructions(body) <= _MOST_INSTRUCTIONS


def _has_rule(node: Node) -> bool:
    if node.op is LOOP:
        carries = len(node.params["reverse"])
        stacks = node.params["consts"] + carries < len(node.args)
        stacks |= carries < len(node.params["body"].outputs)
        return not stacks and len(set(node.params["reverse"])) <= 1
    if node.op in INSTRUCTIONS:
        return node.args[0].dtype.kind in INSTRUCTIONS[node.op].kinds
    return not node.args or node.op in _RULES or node.op in _EXPANDED


def instructions(body: Body) -> int:
    """Return about how many instructions the scalar code of `body` has."""
    count = 0
    for node in body.nodes:
        if nested := bodies_in(node.params):
            count += sum(map(instructions, nested))
        elif node.op is p.contract:
            count += p.contract.multiply_adds(node)
        elif node.op in (p.solve, p.slogdet):
            count += 2 * node.args[0].shape[-1] * sum(arg.type.size for arg in node.args)
        elif node.op is p.scatter_add:
            count += 2 * node.shape[node.params["axis"]] * node.args[0].type.size
        elif node.args and node.op not in (*VIEWS, p.concat, p.pad):
            entries = min(MOST_ENTRIES, max(node.type.size, node.args[0].type.size))
            count += entries * (_COSTLY_INSTRUCTIONS if is_costly(node) else 1)
    return count


@dataclass(frozen=True)
class UnrolledLoop:
    """A loop whose body is scalar code.

    Arguments: the length; each fixed operand; the start and the result of each carry; for each
    stack, read and then written, its first slice and the stride to the next.
    """

    body: Body
    fixed: int
    carries: int
    conditional: bool
    loops: ClassVar[bool] = True

    def emit(self, f: Builder) -> None:
        inputs, outputs, count = self.body.inputs, self.body.outputs, self.carries
        length = f.word()
        fixed = [_operand(f, f.pointer(in_scratch=False), x) for x in inputs[: self.fixed]]
        ends = [(f.pointer(in_scratch=False), f.pointer(in_scratch=False)) for _ in range(count)]
        read, written = (
            [(f.pointer(in_scratch=False), f.word(), x.type) for x in nodes]
            for nodes in (inputs[self.fixed + count :], outputs[count:])
        )

        def step(index: Value, carries: list[Array]) -> list[Array]:
            slices = [scalars.load(f, at.at(index * stride), type) for at, stride, type in read]
            results = scalars.evaluate(f, self.body, [*fixed, *carries, *slices], _RULES)
            for (at, stride, type), y in zip(written, results[count:], strict=True):
                scalars.store(f, y, at.at(index * stride), type)
            return results[:count]

        starts = [scalars.load(f, at, x.type) for (at, _), x in zip(ends, outputs, strict=False)]
        finals = _repeat(f, self.body, length, self.conditional, starts, step)
        for (_, result), final, node in zip(ends, finals, outputs, strict=False):
            scalars.store(f, final, result, node.type)


def _operand(f: Builder, address: Value, node: Node) -> Any:
    large = node.type.size > MOST_ENTRIES
    return scalars.InMemory(address, node.type) if large else scalars.load(f, address, node.type)


def _flat(arrays: Sequence[Array]) -> list[Value]:
    return [value for array in arrays for value in array.flat]


def _shaped(values: Sequence[Value], like: Sequence[Array]) -> list[Array]:
    rest = iter(values)
    return [scalars.entries(array.shape, lambda *_: next(rest)) for array in like]


def _repeat(
    f: Builder,
    body: Body,
    length: Value,
    conditional: bool,
    starts: list[Array],
    step: Callable[[Value, list[Array]], list[Array]],
) -> list[Array]:
    # A scalar instruction takes about as long as a vector's worth of multiply-adds.
    work, flat = f.constant(16 * (1 + instructions(body))), _flat(starts)
    with iterations(f, length, work, flat, flat[0] if conditional else None) as iteration:
        iteration.values = _flat(step(iteration.index, _shaped(iteration.values, starts)))
        iteration.goes_on = iteration.values[0] if conditional else None
    return _shaped(iteration.values, starts)


def _inner_loop(f: Builder, node: Node, *args: Array) -> list[Array]:
    body, first, length = (node.params[name] for name in ("body", "consts", "length"))
    return _repeat(
        f,
        body,
        f.constant(ENDLESS if length is None else length),
        node.params["conditional"],
        list(args[first:]),
        lambda _, carries: scalars.evaluate(f, body, [*args[:first], *carries], _RULES),
    )


def _branches(f: Builder, node: Node, *args: Array) -> list[Array]:
    branches: Sequence[Graph] = node.params["branches"]
    if len(branches) == 1:
        return scalars.evaluate(f, branches[0], args, _RULES)
    zeros = [
        scalars.listed([f.constant(0, element_type(y.dtype))] * y.type.size, y.shape)
        for y in branches[0].outputs
    ]
    values = _flat(zeros)
    for number, branch in enumerate(branches):
        with f.when(_flat(args[:1])[0].compare("eq", number), values) as values:
            values[:] = _flat(scalars.evaluate(f, branch, args, _RULES))
    return _shaped(values, zeros)


_RULES: dict[Op, scalars.Rule] = {**scalars.RULES, LOOP: _inner_loop, SWITCH: _branches}
