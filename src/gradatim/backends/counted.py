"""Run the reverse of a `while_loop` natively: count its steps, and run a scan of that length.

The length is a symbol that is bound once the count is known, so another count compiles nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradatim import primitives as p
from gradatim.backends.binding import Schedules
from gradatim.backends.numpy import Bindable
from gradatim.control.base import WithBodies
from gradatim.control.loops import LOOP
from gradatim.control.passes import has_several_sweeps, optimise
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Array, Graph, Node, Type, array_type, placeholder, rebuild, toposort
from gradatim.ir.sizes import new_symbol, size_of

_COUNT = array_type((), p.INDEX)


class CountedLoop(WithBodies):
    """A conditional loop, whose first argument is the number of steps that it will take."""

    def __init__(self, build: Callable[[Graph], Bindable]) -> None:
        super().__init__("counted_loop")
        self._build = build

    def result_type(self, count: Type, *types: Type, **params: Any) -> Type:
        return LOOP.result_type(*types, **params)

    def _runner(self, compile: p.BodyCompiler, **params: Any) -> Callable[..., Any]:
        inputs, steps = params["body"].inputs, new_symbol("steps", 0)
        operands = tuple(placeholder(x.type) for x in inputs)
        scan = replace(
            Loop.called(LOOP, operands, params), length=size_of(steps), conditional=False
        )
        schedules = Schedules(self._build, Graph(operands, tuple(scan.results())))

        def run(count: Array, *arrays: Array) -> Any:
            return schedules.bind({steps: int(count)})(*arrays)

        return run

    def introduced(self, graph: Graph, in_registers: Callable[[Node], bool]) -> Graph:
        """Return `graph`, with this in place of the conditional loops of several sweeps."""
        chosen = {n for n in toposort(graph.outputs) if _needs_a_count(n) and not in_registers(n)}
        if not chosen:
            return graph

        def counted(node: Node, args: list[Node]) -> Node | None:
            if node not in chosen:
                return None
            loop, counter = Loop.of(node, args), placeholder(_COUNT)
            step = p.add(counter, p.full(_COUNT, 1))
            loop.carries.append(Carry(counter, p.full(_COUNT, 0), step, False))
            return self(loop.build([counter])[0][counter], *args, **node.params)

        # The loop that counts is then fused with the one that gives the values.
        return optimise(Graph(graph.inputs, tuple(rebuild(graph.outputs, counted))), in_registers)


def _needs_a_count(node: Node) -> bool:
    if node.op is not LOOP or not has_several_sweeps(node):
        return False
    return node.params["conditional"] and Loop.of(node).counts_first()
