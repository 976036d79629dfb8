"""Symbols for the sizes that have varied, so that one compiled program serves them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradatim.ir import Array, Node, placeholder
from gradatim.ir.size_equations import Equations, carrier, carrier_type
from gradatim.ir.size_guards import Coincidence, SizeGuards, evaluator
from gradatim.ir.sizes import Symbol

R = TypeVar("R")
_MOST_RESTARTS = 16


class Sizes:
    """`history` has the sizes of each structure that was compiled, and the present ones last.

    Sizes that have always been equal share a symbol. Other relations, as between the parts of a
    `cat` and a tensor that is added to it, show when tracing compares two formulas.
    """

    def __init__(self, history: Sequence[Sequence[int]]) -> None:
        self._equations = Equations(SizeGuards())
        columns = list(zip(*history, strict=True))
        varying = {column: at for at, column in enumerate(columns) if len(set(column)) > 1}
        symbols = {column: self._equations.declare("n", column[-1]) for column in varying}
        self._places = {symbols[column]: at for column, at in varying.items()}
        self._parts = [symbols.get(column, column[-1]) for column in columns]

    def trace(self, work: Callable[[list[Any], list[Node]], R]) -> R:
        """Return `work(sizes, carriers)`. A carrier is an input that tells a symbol's value."""
        equations = self._equations
        for restarts in range(_MOST_RESTARTS + 2):
            self._free = equations.free()
            sizes = [equations.known[n] if type(n) is Symbol else n for n in self._parts]
            carriers = [placeholder(carrier_type(symbol)) for symbol in self._free]
            try:
                run = equations.guards.run if self._free else lambda work, *args: work(*args)
                result: R = run(work, sizes, carriers)
                break
            except Coincidence as coincidence:
                solve = restarts < _MOST_RESTARTS
                equations.solve(coincidence) if solve else equations.pin(self._free)
        self._holds, self._expected = equations.binder(), evaluator(sizes)
        return result

    def carriers(self, sizes: list[int]) -> list[Array] | None:
        """Return the value of each carrier, if the trace serves these sizes."""
        values = {symbol: sizes[at] for symbol, at in self._places.items()}
        if self._holds(values) and self._expected(values) == sizes:
            return [carrier(values[symbol]) for symbol in self._free]
        return None
