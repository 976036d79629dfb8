"""Plan a record whose sizes are symbols, once for each range of sizes that it treats alike.

None of the user's Python runs again. Where symbols won't do, the record is planned with numbers.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradatim.autodiff.masks import sized_folder
from gradatim.autodiff.sizing import Sizing
from gradatim.backends.compiled import Compiled
from gradatim.core.context import with_value
from gradatim.ir import Array, Graph, Node, placeholder
from gradatim.ir.locks import Lock
from gradatim.ir.size_equations import Equations, carrier, carrier_type
from gradatim.ir.size_guards import Coincidence, NeedsNumbers, SizeGuards, Values
from gradatim.ir.sizes import Size, Symbol
from gradatim.tracing.plans import Plan
from gradatim.tracing.sized_masks import SizedMasks

_MOST_VERSIONS = 64
_MOST_RESTARTS = 8

#: From the size that stands for each symbol, and the inputs that carry those, to a plan.
Planner: TypeAlias = Callable[[Mapping[Symbol, Any], Sequence[Node]], Plan]


class _Version(NamedTuple):
    plan: Plan
    #: The plan's own symbol for each of the record's, and those that it has carriers for.
    twins: dict[Symbol, Symbol]
    free: list[Symbol]
    bind: Callable[[dict[Symbol, int]], bool]


class Versions:
    """The compiled plans of one record."""

    def __init__(self) -> None:
        self._versions: deque[_Version] = deque(maxlen=_MOST_VERSIONS)
        self._planning = Lock()

    def __len__(self) -> int:
        return len(self._versions)

    def find(self, values: Values, planner: Planner, general: bool) -> tuple[Plan, list[Array]]:
        """Return the plan for these sizes, and its carriers. A new one is `general` if it can."""
        for plan, twins, free, bind in tuple(self._versions):
            own = {twin: values[symbol] for symbol, twin in twins.items()}
            if bind(own):
                return plan, [carrier(own[symbol]) for symbol in free]
        with self._planning.held:
            version = _planned(values, planner, general)
            self._versions.appendleft(version)
        return version.plan, [carrier(symbol.example or 0) for symbol in version.free]


def _planned(values: Values, planner: Planner, general: bool) -> _Version:
    equations = Equations(guards := SizeGuards())
    twins = {symbol: equations.declare(symbol.name, value) for symbol, value in values.items()}
    equations.pin([twins[s] for s, value in values.items() if value < 2 or not general])
    for twin in equations.free():
        guards.at_least(equations.known[twin], 2)
    restarts = 0
    while True:
        free = equations.free()
        known = {symbol: equations.known[twin] for symbol, twin in twins.items()}
        carriers = [placeholder(carrier_type(symbol)) for symbol in free]
        try:
            folding = functools.partial(with_value, sized_folder, SizedMasks(guards), planner)
            plan = guards.run(folding, known, carriers) if free else planner(known, ())
            plan.compiled  # noqa: B018 (the compiler may need numbers too)
            return _Version(plan, twins, free, equations.binder())
        except Coincidence as coincidence:
            restarts += 1
            equations.solve(coincidence) if restarts < _MOST_RESTARTS else equations.pin(free)
        except (Exception, NeedsNumbers):
            if not free:
                raise
            equations.pin(free)


class SizedPlan:
    """The `Plan` of a record with symbolic sizes. Each symbol is the size of some input's axis."""

    def __init__(
        self,
        outputs: Sequence[Node],
        inputs: Sequence[Node],
        compile: Callable[[Graph], Compiled],
        backward: bool,
    ) -> None:
        self._outputs, self._inputs = outputs, inputs
        self._compile, self._backward = compile, backward
        self._axes = {
            symbol: (at, axis)
            for at, input in enumerate(inputs)
            for axis, size in enumerate(input.shape)
            if isinstance(size, Size) and (symbol := size.lone_symbol()) and not symbol.definition
        }
        self._versions = Versions()
        examples = {symbol: symbol.example or 0 for symbol in self._axes}
        first, _ = self._versions.find(examples, self._plan, True)
        self.graph, self.notes = first.graph, first.notes
        self.compiled, self.used = Compiled(self._run, first.compiled.report), tuple

    def _plan(self, known: Mapping[Symbol, Any], carriers: Sequence[Node]) -> Plan:
        sizing = Sizing(known)
        inputs = sizing.inputs(self._inputs)
        return Plan(sizing(self._outputs), inputs, self._compile, self._backward, carriers)

    def _find(self, arrays: Sequence[Array]) -> tuple[Plan, list[Array]]:
        values = {symbol: arrays[at].shape[axis] for symbol, (at, axis) in self._axes.items()}
        return self._versions.find(values, self._plan, True)

    def for_arrays(self, arrays: Sequence[Array]) -> Plan:
        return self._find(arrays)[0]

    def _run(self, *arrays: Array) -> Sequence[Array]:
        plan, carriers = self._find(arrays)
        return plan.compiled.run(*plan.used([*arrays, *carriers]))
