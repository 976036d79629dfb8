"""What a solver needs beyond loops: the user's function as a graph, and derivatives of its own.

A solver is an `Algorithm`: a function of the library's that takes a `Closure` and some tensors. It
is recorded once for each graph that it is given, so a later call only records the user's function.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.custom import has_forward_mode
from gradatim.control.callbacks import CALLBACK
from gradatim.control.failures import FAIL_IF
from gradatim.control.implicit import IMPLICIT
from gradatim.control.mapped import MOST_ENTRIES, tables_of
from gradatim.control.per_order import PER_ORDER
from gradatim.core.context import Setting, enable_grad, grad_enabled, recorder
from gradatim.core.dispatch import remember
from gradatim.core.observing import unobserved
from gradatim.core.tensor import Tensor
from gradatim.func.bodies import Recorded, run
from gradatim.func.subtrace import Subtrace
from gradatim.ir import Type, constant, placeholder, toposort
from gradatim.ir.bodies import Body, body_of, with_nested
from gradatim.ir.sizes import symbolic

_MOST_GRAPHS = 128
_graphs: dict[Hashable, Body] = {}


class Closure(NamedTuple):
    """A function as a graph. It takes the tensors that it `captured`, and then its arguments."""

    body: Body
    captured: Sequence[Tensor]

    def __call__(self, *args: Tensor) -> list[Tensor]:
        operands = dict(zip(self.body.inputs, [*self.captured, *args], strict=True))
        return run("call", operands, self.body.outputs)

    @property
    def has_forward_mode(self) -> bool:
        return has_forward_mode(self.body.nodes)

    @property
    def copies_in_registers(self) -> int:
        """How many of each of its arrays a loop can keep in registers, side by side."""
        tables = tables_of(self.body, slice(len(self.captured)))
        arrays = [x for x in (*self.body.inputs, *self.body.nodes) if x not in tables]
        return MOST_ENTRIES // max(1, *[int(x.type.size) for x in arrays])

    def calls_back(self, index: int) -> bool:
        """Whether one result comes by way of a callback."""
        return any(x.op is CALLBACK for x in with_nested(toposort([self.body.outputs[index]])))

    def result(self, index: int = 0) -> Callable[..., Tensor]:
        """Return the function for one result. Once it is recorded, the others cost nothing."""
        return lambda *args: self(*args)[index]


def closure_of(
    name: str, function: Callable[..., Sequence[Tensor]], types: Sequence[Type]
) -> Closure:
    """Record `function`, from tensors of these types to a sequence of tensors."""
    trace = Subtrace(name, unknown="changes from step to step")
    arguments = [trace.argument(type) for type in types]
    with trace.recording(may_write=True), enable_grad():
        results = [y._local() for y in function(*[local.copy() for _, local in arguments])]
    if trace.writes:
        raise trace.refusal(
            trace.writes[0][1],
            "and a solver calls it any number of times. For BatchNorm, call eval() first",
        )
    recorded, own = Recorded(trace, results).require_a_graph(), [x for x, _ in arguments]
    captured = [x for x in recorded.inputs if x not in own]
    body = body_of(map(recorded.node, [*captured, *own]), recorded.outputs)
    return Closure(body, [x.outer for x in captured])


class Derivative(NamedTuple):
    """What the results of a program are wanted for."""

    order: int
    #: For each tensor that the closure captured, and then each operand, whether it is varied.
    moving: tuple[bool, ...]


@dataclass(frozen=True)
class Algorithm:
    """`function(*options, closure, *operands)`, which reads nothing else, and gives tensors."""

    function: Callable[..., Sequence[Tensor]]
    options: tuple[Hashable, ...] = ()

    def recorded(
        self, body: Body, captures: int, types: tuple[Type, ...], differentiable: bool = True
    ) -> Body:
        """Return the graph from what the closure captures, and then the operands."""

        def function(*tensors: Tensor) -> Sequence[Tensor]:
            closure = Closure(body, tensors[:captures])
            with Setting(grad_enabled, differentiable):
                return self.function(*self.options, closure, *tensors[captures:])

        def record() -> Body:
            with Setting(recorder, None):
                graph, arrays = closure_of(self.function.__name__, function, types)
            # All that it can have captured are the arrays that it made.
            inputs = graph.inputs[len(arrays) :]
            return body_of(inputs, graph.apply([*[constant(x._value) for x in arrays], *inputs]))

        # What was decided for a symbol holds only under the guards that were in force.
        if symbolic(tuple(type.shape for type in types)):
            return record()
        key = (self, body, types, differentiable)
        graph: Body = _graphs.get(key) or remember(_graphs, key, unobserved(record), _MOST_GRAPHS)
        return graph


@dataclass(frozen=True)
class _PerOrder:
    program: Algorithm
    captures: int

    def graph(
        self, body: Body, types: tuple[Type, ...], moving: tuple[bool, ...], order: int
    ) -> Body:
        options = (*self.program.options, Derivative(order, moving))
        return Algorithm(self.program.function, options).recorded(body, self.captures, types)


def per_order(
    name: str, program: Algorithm, f: Closure, operands: Sequence[Tensor], types: Sequence[Type]
) -> list[Tensor]:
    """Return the results of `program`, which have these types.

    It is recorded anew for each derivative, and gets that `Derivative` as its last option.
    """
    nodes = {placeholder(x._type): x for x in (*f.captured, *operands)}
    results = PER_ORDER.call(_PerOrder(program, len(f.captured)), f.body, list(nodes), types)
    return run(name, nodes, results)


def implicit(
    name: str, programs: Sequence[Algorithm], f: Closure, operands: Sequence[Tensor]
) -> Tensor:
    """Return the solution of an equation, with implicit derivatives.

    The programs give the solution from the operands; the residual from those and a point; and the
    solutions of the linearised equation and of its transpose, from those and a right-hand side.
    """
    nodes = {placeholder(x._type): x for x in (*f.captured, *operands)}
    types = tuple(node.type for node in nodes)
    (solve, residual, *linear), given = programs, (f.body, len(f.captured))
    first = solve.recorded(*given, types, differentiable=False)
    x = first.outputs[0].type
    bodies = (
        first,
        residual.recorded(*given, (*types, x)),
        *[program.recorded(*given, (*types, x, x), differentiable=False) for program in linear],
    )
    return run(name, nodes, p.results(IMPLICIT(*nodes, branches=bodies)))[0]


def checked(value: Tensor, failed: Tensor, message: str, *numbers: Tensor) -> Tensor:
    """Return `value`, or raise `RuntimeError` if `failed`, with the `numbers` for each `{}`.

    The derivatives of the result raise too.
    """
    nodes = {placeholder(x._type): x.detach() for x in (failed, *numbers)}
    (flag,) = run("check", nodes, [FAIL_IF(*nodes, message=message)])
    # A factor is cheaper than the mask that selection would give each derivative.
    return value * (~flag).astype(value.dtype)
