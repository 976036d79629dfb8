"""Solve coincidences between sizes, so that work on symbols can start again and get further."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradatim.ir.size_guards import Coincidence, SizeGuards, Values, evaluator, free_symbols
from gradatim.ir.sizes import Size, Symbol, new_symbol, size_of, substitute, symbols
from gradatim.ir.types import BOOL, Array, Type, array_type


class Equations:
    """The formula that stands for each symbol. `guards` require that it is the right one."""

    def __init__(self, guards: SizeGuards) -> None:
        self.guards = guards
        self.known: dict[Symbol, Any] = {}
        #: Quotients that have become symbols of their own, as m has in n = 2 m.
        self._quotients: dict[Symbol, Callable[[Values], list[Any]]] = {}

    def declare(self, name: str, example: int) -> Symbol:
        symbol = new_symbol(name, example)
        self.known[symbol] = size_of(symbol)
        return symbol

    def free(self) -> list[Symbol]:
        """Return the symbols that no formula has replaced."""
        return sorted(free_symbols(tuple(self.known.values())))

    def solve(self, coincidence: Coincidence) -> None:
        """Replace a symbol, so that the two formulas become one."""
        difference = coincidence.difference
        found = list(symbols(difference))
        lone = {m[0]: weight for m, weight in difference.terms if len(m) == abs(weight) == 1}
        candidates = [s for s in lone if found.count(s) == 1 and not s.definition]
        if candidates and all(s.definition is None or _is_quotient(s) for s in found):
            symbol = max(candidates)
            names: dict[Symbol, Any] = {
                s: self._named(s) if s.definition else size_of(s) for s in found
            }
            self._replace({symbol: substitute(size_of(symbol) - difference * lone[symbol], names)})
        else:
            self.pin(free_symbols(difference))

    def _named(self, quotient: Symbol) -> Size:
        symbol = self.declare(quotient.name, self.guards.value(size_of(quotient)))
        self._quotients[symbol] = evaluator([size_of(quotient)])
        return size_of(symbol)  # type: ignore[no-any-return]

    def pin(self, pinned: Iterable[Symbol]) -> None:
        """Put numbers in place of these symbols."""
        self._replace({symbol: self.guards.pin(size_of(symbol)) for symbol in pinned})

    def _replace(self, sizes: dict[Symbol, Any]) -> None:
        sizes = {symbol: size_of(symbol) for symbol in self.known} | sizes
        self.known = {symbol: substitute(size, sizes) for symbol, size in self.known.items()}

    def binder(self) -> Callable[[dict[Symbol, int]], bool]:
        """Return a test of values for the declared symbols. It adds those of the quotients."""
        quotients, holds = list(self._quotients.items()), self.guards.checker()

        def bind(values: dict[Symbol, int]) -> bool:
            for symbol, quotient in quotients:
                (values[symbol],) = quotient(values)
            return holds(values)

        return bind


def _is_quotient(symbol: Symbol) -> bool:
    """Whether it divides a polynomial of free symbols by a number, which can't fail."""
    assert symbol.definition is not None
    function, sizes = symbol.definition
    plain = not any(inner.definition for inner in symbols(sizes))
    return function is operator.floordiv and type(sizes[1]) is int and plain


def carrier_type(symbol: Symbol) -> Type:
    """Return the type of an input that has no entries, and only tells the value of a symbol."""
    return array_type((size_of(symbol), 0), BOOL)


def carrier(size: int) -> Array:
    return np.empty((size, 0), BOOL)
