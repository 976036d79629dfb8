"""Bind a graph's symbolic sizes at each call, from the shapes of its arguments.

A graph is scheduled for one example, under guards, and its tables hold formulas. Sizes that pass
the guards only fill in those. Any others are the example for another schedule. So the bits of a
result are those of the same graph with fixed sizes, whatever ran before.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from gradatim.backends.compiled import Compiled
from gradatim.backends.numpy import Bindable, Runner
from gradatim.backends.specialising import sizes_in, specialised
from gradatim.ir import Array, Graph, Shape, toposort
from gradatim.ir.collector import uncollected
from gradatim.ir.size_guards import Coincidence, SizeGuards, Values, evaluator, free_symbols
from gradatim.ir.sizes import Size, Symbol, size_of, substitute, symbolic, symbols

P = TypeVar("P", bound=Bindable)

_MOST_SCHEDULES = 64
_MOST_BINDINGS = 16


class Unbound(Bindable, Protocol):
    """A backend's program, with the lines that say how it runs."""

    @property
    def report(self) -> Sequence[str]: ...


def compile_with(build: Callable[[Graph], Unbound], graph: Graph) -> Compiled:
    """Compile `graph`. Each symbol has an example, and is by itself an axis of some input."""
    if not any(symbolic(node.shape) for node in graph.inputs):
        program = build(graph)
        return Compiled(program.bind({}), program.report)
    schedules = Schedules(build, graph)
    caller = _Caller(graph, schedules.bind)
    for symbol in free_symbols(tuple(map(size_of, schedules.symbols))):
        if symbol not in caller.axes or symbol.example is None:
            raise ValueError(f"The size {symbol.name} needs an example, and an input's axis.")
    examples = {symbol: symbol.example or 0 for symbol in caller.axes}
    return Compiled(caller.run, schedules.program(examples).report)


class _Caller:
    """Reads the symbols from the shapes of a call's arguments, and keeps the last few bindings."""

    def __init__(self, graph: Graph, bind: Callable[[Values], Runner]) -> None:
        self._bind = bind
        self._varying = [index for index, x in enumerate(graph.inputs) if symbolic(x.shape)]
        self._declared = tuple(graph.inputs[index].shape for index in self._varying)
        self._expected = evaluator(self._declared)
        #: Where each symbol is read: a position among the shapes that vary, and an axis.
        self.axes = {
            symbol: (position, axis)
            for position, shape in enumerate(self._declared)
            for axis, size in enumerate(shape)
            if isinstance(size, Size) and (symbol := size.lone_symbol()) and not symbol.definition
        }
        self._runners: dict[tuple[Shape, ...], Runner] = {}

    def run(self, *arrays: Array) -> Sequence[Array]:
        shapes = tuple([arrays[index].shape for index in self._varying])
        runner = self._runners.get(shapes)
        if runner is None:
            runner = self._bind(self._values(shapes))
            if len(self._runners) >= _MOST_BINDINGS:
                self._runners.clear()
            self._runners[shapes] = runner
        return runner(*arrays)

    def _values(self, shapes: tuple[Shape, ...]) -> Values:
        if list(map(len, shapes)) == list(map(len, self._declared)):
            values = {symbol: shapes[at][axis] for symbol, (at, axis) in self.axes.items()}
            if self._expected(values) == list(shapes):
                return values
        raise ValueError(f"A program for the shapes {self._declared} was given {shapes}.")


class Schedules(Generic[P]):
    """The programs for one graph, each with the guards on the sizes that it serves."""

    def __init__(self, build: Callable[[Graph], P], graph: Graph) -> None:
        self._build, self._graph = build, graph
        self.symbols = sorted(set(symbols(sizes_in(toposort([*graph.inputs, *graph.outputs])))))
        self._programs: deque[tuple[Callable[[Values], bool], P]] = deque(maxlen=_MOST_SCHEDULES)

    def bind(self, values: Values) -> Runner:
        """Return the runner for these sizes."""
        return self.program(values).bind(values)

    def program(self, values: Values) -> P:
        """Return the program that serves these sizes."""
        for holds, program in tuple(self._programs):
            if holds(values):
                return program
        guarded = uncollected(lambda: self._scheduled(values))
        self._programs.appendleft(guarded)
        return guarded[1]

    def _scheduled(self, values: Values) -> tuple[Callable[[Values], bool], P]:
        """Compile for `values`. Where two formulas are equal there, one takes the other's place."""
        known = {symbol: size_of(symbol) for symbol in self.symbols}
        equations = SizeGuards(values)
        while True:
            guards = SizeGuards(values)
            guards.include(equations)
            try:
                program = guards.run(lambda: self._build(specialised(self._graph, known)))
                return guards.checker(), program
            except Coincidence as coincidence:
                left = {symbol: size_of(symbol) for symbol in symbols(tuple(known.values()))}
                left |= _solved(coincidence, left, equations)
                known.update({symbol: substitute(size, left) for symbol, size in known.items()})


def _solved(
    coincidence: Coincidence, left: dict[Symbol, Size], equations: SizeGuards
) -> dict[Symbol, int]:
    """Return sizes for one or more of the symbols that are `left`, and require that they hold."""
    difference, solution = coincidence.difference, coincidence.solution()
    if solution and left.keys() >= set(symbols(difference)):
        equations.pin(difference)
        return dict([solution])
    involved = free_symbols(difference)
    return {s: equations.pin(size) for s, size in left.items() if free_symbols(size) & involved}
