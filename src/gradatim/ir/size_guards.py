"""Guards on symbolic sizes: the range in which each answer about them stays the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from gradatim.ir.sizes import Size, Symbol, guards_in_force, polynomial, size_of, symbolic, symbols

R = TypeVar("R")
#: A number for each symbol that isn't computed from others.
Values: TypeAlias = Mapping[Symbol, int]


class Coincidence(BaseException):
    """Two different formulas are equal for the example.

    Types and nodes are interned by formula, so the work can't go on. It must start again with one
    formula for both. This is no `Exception`, so that no handler on the way takes it for an error.
    """

    def __init__(self, difference: Size) -> None:
        self.difference = difference

    def solution(self) -> tuple[Symbol, Any] | None:
        """Return a symbol and the size to put in its place, if the equation gives one."""
        occurrences = list(symbols(self.difference))
        for monomial, weight in reversed(self.difference.terms):
            if len(monomial) == abs(weight) == 1 and occurrences.count(monomial[0]) == 1:
                return monomial[0], size_of(monomial[0]) - self.difference * weight
        return None


class NeedsNumbers(BaseException):
    """Work on symbols can't go on, and must start again with numbers."""


@dataclass
class _Range:
    low: float = -math.inf
    high: float = math.inf
    excluded: set[int] = field(default_factory=set)


class SizeGuards:
    """Answers questions about sizes for one value of each symbol, and records the answers.

    Work that was done under `run` would go the same way for any values that pass `checker()`.
    A symbol that `values` lacks has its own example.
    """

    def __init__(self, values: Values | None = None) -> None:
        self._values = dict(values or {})
        #: By polynomial, with no constant term and no common factor.
        self._ranges: dict[Size, _Range] = {}
        self._answers: dict[tuple[Any, ...], bool] = {}

    def run(self, work: Callable[..., R], *args: Any) -> R:
        """Return `work(*args)`, with these guards in force."""
        context = copy_context()
        context.run(guards_in_force.set, self)
        return context.run(work, *args)

    def value(self, size: Any) -> Any:
        """Return the value of a size, or of nested tuples of sizes, and record nothing."""
        if type(size) is Size:
            return sum(w * math.prod(map(self._symbol_value, m)) for m, w in size.terms)
        return tuple(map(self.value, size)) if type(size) is tuple else size

    def can_answer(self, sizes: Any) -> bool:
        """Whether each symbol in `sizes` has a value. That of an ONNX model's rows has none."""
        return all(s in self._values or s.example is not None for s in free_symbols(sizes))

    def _symbol_value(self, symbol: Symbol) -> int:
        if symbol not in self._values and symbol.definition:
            function, sizes = symbol.definition
            self._values[symbol] = int(function(*self.value(sizes)))
        value = self._values.get(symbol, symbol.example)
        assert value is not None
        return value

    def at_least(self, size: Any, other: Any) -> bool:
        """Answer `size >= other`."""
        key = (">=", getattr(size, "terms", size), getattr(other, "terms", other))
        if key not in self._answers:
            excess = size - other
            holds = self._answers[key] = self.value(excess) >= 0
            self._require_nonnegative(excess if holds else -excess - 1)
        return self._answers[key]

    def equal(self, size: Any, other: Any) -> bool:
        """Answer `size == other` for different formulas, or raise `Coincidence`."""
        key = ("==", getattr(size, "terms", size), getattr(other, "terms", other))
        if key not in self._answers:
            difference = size - other
            if not self.value(difference):
                self.pin(difference)
                raise Coincidence(difference)
            if type(difference) is Size:
                limits, factor, constant = self._range_of(difference)
                if not constant % factor:
                    limits.excluded.add(-constant // factor)
            self._answers[key] = False
        return False

    def pin(self, size: Any) -> int:
        """Return the value of `size`, and require that it keeps it."""
        value: int = self.value(size)
        self._require_nonnegative(size - value)
        self._require_nonnegative(value - size)
        return value

    def text(self, size: Size) -> str | None:
        """Return how `size` prints, if not as its formula."""
        return None

    #: Whether any symbol has been given out, so that numbers could make a difference.
    in_use = True

    def fail(self) -> NeedsNumbers:
        """Return what to raise where only a number would do."""
        return NeedsNumbers()

    def _require_nonnegative(self, size: Any) -> None:
        if type(size) is Size:
            limits, factor, constant = self._range_of(size)
            if factor > 0:
                limits.low = max(limits.low, -(constant // factor))
            else:
                limits.high = min(limits.high, constant // -factor)

    def _range_of(self, size: Size) -> tuple[_Range, int, int]:
        """Write `size` as factor * polynomial + constant. Return the polynomial's range too."""
        terms = [term for term in size.terms if term[0]]
        factor = math.gcd(*[weight for _, weight in terms]) * (1 if terms[-1][1] > 0 else -1)
        key = polynomial((monomial, weight // factor) for monomial, weight in terms)
        return self._ranges.setdefault(key, _Range()), factor, dict(size.terms).get((), 0)

    def include(self, other: SizeGuards) -> None:
        """Require all that `other` does, as when its work is taken from a cache."""
        for size, theirs in other._ranges.items():
            own = self._ranges.setdefault(size, _Range())
            own.low, own.high = max(own.low, theirs.low), min(own.high, theirs.high)
            own.excluded |= theirs.excluded

    def _conditions(self, spell: Callable[[Size], str]) -> Iterable[str]:
        for size, limits in self._ranges.items():
            low = f"{limits.low} <= " * (limits.low > -math.inf)
            high = f" <= {limits.high}" * (limits.high < math.inf)
            if low or high:
                yield f"{low}{spell(size)}{high}"
            if excluded := {n for n in limits.excluded if limits.low <= n <= limits.high}:
                yield f"{spell(size)} not in {excluded}"

    def checker(self) -> Callable[[Values], bool]:
        """Return the test of whether other values give all the answers recorded so far."""
        code = _Code()
        # In the order in which they were recorded, as a divisor is tested before it divides.
        for condition in self._conditions(code.spell):
            code.lines.append(f"if not {condition}: return False")
        return code.function("True")

    def __str__(self) -> str:
        return ", ".join(self._conditions(repr))


def evaluator(sizes: Sequence[Any]) -> Callable[[Values], list[Any]]:
    """Return a quick function from the symbols to `sizes`, which may be nested in tuples."""
    if not any(map(symbolic, sizes)):
        return lambda values: list(sizes)
    code = _Code()
    return code.function(f"[{', '.join(map(code.spell, sizes))}]")


def free_symbols(sizes: Any) -> set[Symbol]:
    """Return the symbols that need a value, for a size or nested tuples of sizes to have one."""
    found: set[Symbol] = set()
    for symbol in symbols(sizes):
        found |= free_symbols(symbol.definition[1]) if symbol.definition else {symbol}
    return found


class _Code:
    """Straight-line Python that computes each symbol once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scope: dict[str, Any] = {"__name__": __name__}
        self._names: dict[Symbol, str] = {}

    def spell(self, size: Any) -> str:
        if type(size) is tuple:
            return f"({''.join(self.spell(item) + ', ' for item in size)})"
        if type(size) is not Size:
            return self._global(size) if type(size) is not int else str(size)
        products = (
            [str(weight)] * (weight != 1 or not monomial) + list(map(self._symbol, monomial))
            for monomial, weight in size.terms
        )
        return " + ".join(map(" * ".join, products))

    def _global(self, value: Any) -> str:
        self._scope[name := f"g{len(self._scope)}"] = value
        return name

    def _symbol(self, symbol: Symbol) -> str:
        if symbol not in self._names:
            if symbol.definition:
                function, sizes = symbol.definition
                text = self._global(function) + self.spell(sizes)
            else:
                text = f"values[{self._global(symbol)}]"
            self._names[symbol] = f"s{len(self._names)}"
            self.lines.append(f"{self._names[symbol]} = {text}")
        return self._names[symbol]

    def function(self, result: str) -> Callable[[Values], Any]:
        exec("\n    ".join(["def run(values):", *self.lines, f"return {result}"]), self._scope)
        run: Callable[[Values], Any] = self._scope.pop("run")
        return run
