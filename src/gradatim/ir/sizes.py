"""Sizes that are not known until a program is called: polynomials in symbols.

They stand in shapes where ints do, and are typed as ints, so that concrete shapes cost nothing
more. A polynomial with no symbols is always a plain int.

A question whose answer depends on a symbol raises, unless `SizeGuards` are in force and the symbol
has an example value. It is then answered for the example, and the guards record the answer.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from numbers import Number
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from gradatim.ir.size_guards import SizeGuards

_serials = itertools.count()
guards_in_force: ContextVar[SizeGuards | None] = ContextVar("size guards", default=None)


class UnknownSize(TypeError):
    """Something needs a number for a size that is still a symbol."""


class UnknownEquality(UnknownSize):
    """The user's code asks whether such a size equals another."""


class Symbol(NamedTuple):
    """An unknown size, which is at least zero."""

    serial: int
    name: str
    example: int | None = None
    #: If it is computed from other sizes: a function of ints, and those sizes.
    definition: tuple[Callable[..., int], tuple[Any, ...]] | None = None


_Monomial: TypeAlias = tuple[Symbol, ...]


class Size:
    """A polynomial in symbols. Unguarded, a comparison raises unless its answer is certain.

    Only for the library itself does `==` then compare formulas.

    With what is no integer, it is a scalar like any other.
    """

    __slots__ = ("_hash", "has_example", "terms")
    # NumPy leaves arithmetic to the methods here.
    __array_ufunc__ = None
    #: Applies the operator of some name to two operands, one of them a size. `ops` provides it.
    as_scalar: ClassVar[Callable[[str, Any, Any], Any]]

    def __init__(self, terms: tuple[tuple[_Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.has_example = all(s.example is not None for monomial, _ in terms for s in monomial)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # A name's hash differs between processes.
        return Size, (self.terms,)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, _INTEGERS):
            if isinstance(other, Number):
                return operator.eq(operator.index(self), other)
            return _is_array(other) and Size.as_scalar("equal", self, other)
        if isinstance(other, Size) and self.terms == other.terms:
            return True
        guards = _guards_for(self, other)
        if guards is not None:
            return guards.equal(self, other)
        # The library takes them for different, and has each run check what follows from that.
        if self.has_example or not _is_asked_by_user():
            return False
        if certainly_at_least(self, other + 1) or certainly_at_least(other, self + 1):
            return False
        raise UnknownEquality(*self._unknown(f"whether it is {other}").args)

    def __ne__(self, other: object) -> Any:
        return Size.as_scalar("not_equal", self, other) if _is_array(other) else not self == other

    def __repr__(self) -> str:
        if (guards := _guards_for(self)) and (number := guards.text(self)):
            return number
        text = ""
        for monomial, weight in reversed(self.terms):
            factors = [str(abs(weight))] * (abs(weight) != 1 or not monomial)
            factors += [symbol.name for symbol in monomial]
            text += ("-" if weight < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return Size.as_scalar("add", self, other)
        if type(other) is int and not other:
            return self
        return polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return Size.as_scalar("multiply", self, other)
        if type(other) is int and other:
            return self if other == 1 else Size(tuple([(m, w * other) for m, w in self.terms]))
        return polynomial((m + n, a * b) for m, a in self.terms for n, b in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __pos__(self) -> Any:
        return self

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

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, _INTEGERS):
            return NotImplemented
        guards = _guards_for(self, other)
        if (quotient := _exact_quotient(self, other)) is not None:
            if guards and not other:
                raise ZeroDivisionError("integer division or modulo by zero")
            return quotient
        if not guards:
            raise self._unknown(f"whether {other} divides it")
        return _floor_quotient(self, other if type(other) is Size else int(other))

    def __rfloordiv__(self, other: Any) -> Any:
        if not _guards_for(self) or not isinstance(other, _INTEGERS):
            raise self._unknown(f"whether it divides {other}")
        return _floor_quotient(int(other), self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if isinstance(other, _INTEGERS) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if isinstance(other, _INTEGERS) else NotImplemented

    def __ge__(self, other: Any) -> Any:
        if _is_array(other):
            return Size.as_scalar("greater_equal", self, other)
        if not isinstance(other, _INTEGERS):
            return NotImplemented
        if guards := _guards_for(self, other):
            return guards.at_least(self, other)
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
        return bool(self > 0 or (_guards_for(self) and self < 0))

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __index__(self) -> int:
        if guards := _guards_for(self):
            return guards.pin(self)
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


def asking_frame() -> FrameType:
    """Return the frame that has put the present question to a `Size`."""
    frame = sys._getframe(2)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return frame


def _is_asked_by_user() -> bool:
    module = str(asking_frame().f_globals.get("__name__"))
    return not module.startswith("gradatim.") or module.startswith("gradatim.examples")


def _guards_for(size: Any, other: Any = 0) -> SizeGuards | None:
    """Return the guards in force, if they can answer a question about these sizes."""
    lacking = (type(size) is Size and not size.has_example) or (
        type(other) is Size and not other.has_example
    )
    return None if lacking else guards_in_force.get()


def _exact_quotient(size: Size, divisor: Any) -> Any:
    """Return the quotient as a polynomial, or `None` if something remains."""
    # Long division by the leading term.
    leader, unit = max(_terms(divisor), key=_degree)
    quotient, rest = 0, size
    while isinstance(rest, Size) or rest:
        monomial, weight = max(_terms(rest), key=_degree)
        if weight % unit or Counter(leader) - Counter(monomial):
            return None
        factors = tuple((Counter(monomial) - Counter(leader)).elements())
        part = polynomial([(factors, weight // unit)])
        quotient, rest = quotient + part, rest - part * divisor
    return quotient


def _floor_quotient(size: Any, divisor: Any) -> Any:
    # A symbol is never negative.
    if divisor < 0:
        size, divisor = -size, -divisor
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    if size < 0:
        return -derived(operator.floordiv, divisor - size - 1, divisor)
    return derived(operator.floordiv, size, divisor)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_namespace__") and not isinstance(value, np.generic)


def _terms(size: Any) -> tuple[tuple[_Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _degree(term: tuple[_Monomial, int]) -> tuple[int, _Monomial]:
    return len(term[0]), term[0]


def polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Any:
    """Return the sum of `terms`, each a product of symbols with a weight."""
    weights: dict[_Monomial, int] = {}
    for factors, weight in terms:
        monomial = tuple(sorted(factors)) if len(factors) > 1 else factors
        weights[monomial] = weights.get(monomial, 0) + weight
    kept = tuple(sorted([term for term in weights.items() if term[1]]))
    return Size(kept) if kept and kept[-1][0] else weights.get((), 0)


def new_symbol(name: str, example: int | None = None) -> Symbol:
    """Return a symbol that is equal to no other."""
    return Symbol(next(_serials), name, example)


def derived(function: Callable[..., int], *sizes: Any) -> Any:
    """Return `function(*sizes)`, as a formula if the sizes are. It records no guard.

    The function is pure, takes ints or nested tuples of them, and gives an int of at least zero.
    Equal calls give equal formulas.
    """
    if not symbolic(sizes):
        return function(*sizes)
    divides = function is operator.floordiv and type(divisor := sizes[1]) is int and divisor > 0
    if divides and not any(weight % divisor for m, weight in _terms(sizes[0]) if m):
        # So (2 m + 1) // 2 is m.
        return polynomial((m, weight // divisor) for m, weight in _terms(sizes[0]))
    name = f"{function.__name__.lstrip('_')}{sizes}"
    definition = function, sizes
    # Its value depends on the guards in force. The example only says that it has one.
    return size_of(Symbol(hash(definition), name, 0, definition))


def example(size: Any) -> Any:
    """Return the present value of a size, or of nested tuples of sizes, and record no guard."""
    guards = guards_in_force.get()
    return guards.value(size) if guards else int(size) if type(size) is Size else size


def certainly_at_least(size: Any, other: Any) -> bool:
    """Whether `size >= other` for every value of the symbols. It records no guard."""
    return all(weight >= 0 for _, weight in _terms(size - other))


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


def unguarded(value: Any) -> bool:
    """Whether a size, or one in nested tuples, is a formula that can't be compared or pinned."""
    if type(value) is tuple:
        return any(map(unguarded, value))
    return type(value) is Size and not _guards_for(value)


def may_equal(a: int, b: int) -> bool:
    """Whether two sizes are equal, or could be once their symbols are known."""
    return ((unguarded(a) or unguarded(b)) and symbolic(a - b)) or a == b


def substitute(value: Any, known: Mapping[Symbol, int]) -> Any:
    """Return a size, or nested tuples of sizes, with the given size for each symbol."""
    if isinstance(value, Size):
        return sum(w * math.prod([_value(s, known) for s in m]) for m, w in value.terms)
    if type(value) is tuple:
        return tuple(substitute(item, known) for item in value)
    return value


def _value(symbol: Symbol, known: Mapping[Symbol, int]) -> Any:
    if symbol.definition is None or symbol in known:
        return known[symbol]
    function, sizes = symbol.definition
    return derived(function, *substitute(sizes, known))
