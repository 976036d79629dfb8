"""Sizes that are not known until a program is fed: polynomials in symbols.

They stand in shapes where ints do, and are typed as ints, so that concrete shapes cost nothing
more. A polynomial with no symbols is always a plain int.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

_serials = itertools.count()


class UnknownSize(TypeError):
    """Something needs a number for a size that is still a symbol."""


class Symbol(NamedTuple):
    """An unknown size, which is at least zero."""

    serial: int
    name: str


_Monomial: TypeAlias = tuple[Symbol, ...]


class Size:
    """A polynomial in symbols. `==` compares formulas, and `<` raises unless it is certain.

    With what is no integer, it is a scalar like any other.
    """

    __slots__ = ("terms",)
    # NumPy leaves arithmetic to the methods here.
    __array_ufunc__ = None
    #: Applies the operator of some name to two operands, one of them a size. `ops` provides it.
    as_scalar: ClassVar[Callable[[str, Any, Any], Any]]

    def __init__(self, terms: tuple[tuple[_Monomial, int], ...]) -> None:
        self.terms = terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> Any:
        if _is_array(other):
            return Size.as_scalar("equal", self, other)
        return isinstance(other, Size) and self.terms == other.terms

    def __ne__(self, other: object) -> Any:
        return Size.as_scalar("not_equal", self, other) if _is_array(other) else not self == other

    def __repr__(self) -> str:
        text = ""
        for monomial, weight in reversed(self.terms):
            factors = [str(abs(weight))] * (abs(weight) != 1 or not monomial)
            factors += [symbol.name for symbol in monomial]
            text += ("-" if weight < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return Size.as_scalar("add", self, other)
        return polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return Size.as_scalar("multiply", self, other)
        return polynomial((m + n, a * b) for m, a in self.terms for n, b in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return Size.as_scalar("subtract", self, other)
        return polynomial([*self.terms, *[(m, -weight) for m, weight in _terms(other)]])

    def __rsub__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return Size.as_scalar("subtract", other, self)
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return Size.as_scalar("divide", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return Size.as_scalar("divide", other, self)

    def __pow__(self, other: Any) -> Any:
        return Size.as_scalar("pow", self, other)

    def __rpow__(self, other: Any) -> Any:
        return Size.as_scalar("pow", other, self)

    def __rfloordiv__(self, other: Any) -> Any:
        raise self._unknown(f"whether it divides {other}")

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        # Long division by the leading term, which only has to succeed where nothing remains.
        leader, unit = max(_terms(other), key=_degree)
        quotient, rest = 0, self
        while rest != 0:
            monomial, weight = max(_terms(rest), key=_degree)
            if weight % unit or Counter(leader) - Counter(monomial):
                raise self._unknown(f"whether {other} divides it")
            factors = tuple((Counter(monomial) - Counter(leader)).elements())
            part = polynomial([(factors, weight // unit)])
            quotient, rest = quotient + part, rest - part * other
        return quotient

    def __ge__(self, other: Any) -> Any:
        if _is_array(other):
            return Size.as_scalar("greater_equal", self, other)
        if not isinstance(other, _INTEGERS):
            return NotImplemented
        excess = dict(_terms(self - other))
        if min(excess.values()) >= 0:
            return True
        if max(excess.values()) <= 0 and excess.get((), 0) < 0:
            return False
        raise self._unknown("how large it is")

    def __lt__(self, other: Any) -> Any:
        return Size.as_scalar("less", self, other) if _is_array(other) else not self >= other

    def __gt__(self, other: Any) -> Any:
        return Size.as_scalar("greater", self, other) if _is_array(other) else self >= other + 1

    def __le__(self, other: Any) -> Any:
        return Size.as_scalar("less_equal", self, other) if _is_array(other) else not self > other

    def __bool__(self) -> bool:
        return bool(self > 0)

    def __index__(self) -> int:
        raise self._unknown("its value")

    def lone_symbol(self) -> Symbol | None:
        """Return the symbol, if the size is one and nothing more."""
        (monomial, weight), *others = self.terms
        return monomial[0] if len(monomial) == weight == 1 and not others else None

    def _unknown(self, need: str) -> TypeError:
        return UnknownSize(
            f"The size {self} comes from a None in a shape, and this needs to know {need} before "
            "the program is fed. Give gd.static.data a number for that axis."
        )


_INTEGERS = (Size, int, np.integer)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_namespace__") and not isinstance(value, np.generic)


def _terms(size: Any) -> tuple[tuple[_Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _degree(term: tuple[_Monomial, int]) -> tuple[int, _Monomial]:
    return len(term[0]), term[0]


def polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Any:
    """Return the sum of `terms`, each a product of symbols with a weight."""
    weights: Counter[_Monomial] = Counter()
    for monomial, weight in terms:
        weights[tuple(sorted(monomial))] += weight
    kept = tuple(sorted(term for term in weights.items() if term[1]))
    return Size(kept) if any(monomial for monomial, _ in kept) else weights[()]


def new_symbol(name: str) -> Symbol:
    """Return a symbol that is equal to no other."""
    return Symbol(next(_serials), name)


def size_of(symbol: Symbol) -> Any:
    """Return the size that is just `symbol`."""
    return Size((((symbol,), 1),))


def symbols(value: Any) -> Iterator[Symbol]:
    """Yield the symbols in a size, or in nested tuples of sizes such as shapes and windows."""
    if isinstance(value, Size):
        for monomial, _ in value.terms:
            yield from monomial
    elif type(value) is tuple:
        for item in value:
            yield from symbols(item)


def symbolic(value: Any) -> bool:
    """Whether there is a symbol in a size, or in nested tuples of sizes."""
    return type(value) is Size or (type(value) is tuple and any(map(symbolic, value)))


def may_equal(a: int, b: int) -> bool:
    """Whether two sizes are equal, or could be once their symbols are known."""
    return a == b or ((symbolic(a) or symbolic(b)) and symbolic(a - b))


def substitute(value: Any, known: Mapping[Symbol, int]) -> Any:
    """Return a size, or nested tuples of sizes, with a number for each symbol."""
    if isinstance(value, Size):
        return sum(w * math.prod(known[s] for s in monomial) for monomial, w in value.terms)
    if type(value) is tuple:
        return tuple(substitute(item, known) for item in value)
    return value
