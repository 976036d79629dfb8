"""Trace a call with symbols for the sizes that have varied, and bind them in later calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradatim.autodiff.custom import rules_in
from gradatim.core import dtypes
from gradatim.guards.symbols import Symbols
from gradatim.ir import Function, Shape, placeholder, toposort
from gradatim.ir.size_equations import carrier_type
from gradatim.ir.size_guards import Coincidence, NeedsNumbers, evaluator
from gradatim.ir.sizes import Symbol, symbolic

R = TypeVar("R")


def attempts(symbols: Symbols, trace: Callable[[], R]) -> R:
    """Return `trace()`. After a failure it is called again, with fewer symbols or with none.

    So an error that the user sees is always that of a trace with numbers.
    """
    default_dtype = dtypes.get_default_dtype()
    while True:
        try:
            return trace()
        except (Exception, Coincidence, NeedsNumbers) as error:
            if not symbols.in_use:
                raise
            symbols.restart(error)
            dtypes.set_default_dtype(default_dtype)


def record_rules(functions: Iterable[Function]) -> None:
    """Run the custom rules in these operators now, while the watcher follows their sizes."""
    for rule in rules_in(toposort([y for function in functions for y in function.graph.outputs])):
        rule.family()


class Binding:
    """Reads the value of each symbol from a call, if the trace serves its sizes.

    `arguments` has the shape of each array among the leaves, by its position. An int has the shape
    of so many entries. The objects at `places` among those found have the shapes `captured`.
    """

    def __init__(
        self,
        symbols: Symbols,
        leaves: Sequence[Any],
        arguments: dict[int, Shape],
        places: slice,
        captured: Sequence[Shape],
    ) -> None:
        self._arrays = [at for at in arguments if isinstance(leaves[at], np.ndarray)]
        self._integers = [at for at in arguments if type(leaves[at]) is int]
        self._places, self._variation = places, symbols.variation
        declared = [*[arguments[at] for at in (*self._arrays, *self._integers)], *captured]
        self._expected, self._holds = evaluator(declared), symbols.equations.binder()
        self._ndims = list(map(len, declared))
        self._examples = {symbol: number for number, symbol in symbols.by_example.items()}
        self._axes = {
            symbols.by_example[symbols.value(size)]: (at, axis)
            for at, shape in enumerate(declared)
            for axis, size in enumerate(shape)
            if symbolic(size)
        }
        self._traced = list(symbols.value(tuple(declared)))
        self.free = symbols.equations.free()
        #: An input for each free symbol.
        self.carriers = [placeholder(carrier_type(symbol)) for symbol in self.free]

    def values(self, found: Sequence[Any], leaves: Sequence[Any]) -> dict[Symbol, int] | None:
        shapes = [leaves[at].shape for at in self._arrays]
        shapes += [(leaves[at],) for at in self._integers]
        shapes += [x.shape for x in found[self._places]]
        if list(map(len, shapes)) != self._ndims:
            return None
        values = self._examples.copy()
        for symbol, (at, axis) in self._axes.items():
            values[symbol] = shapes[at][axis]
        if not self._holds(values) or self._expected(values) != shapes:
            return None
        if shapes != self._traced:
            self._variation.served()
        return values
