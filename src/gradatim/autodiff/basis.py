"""Which derivatives to carry forward, and how they combine in products and compositions.

A differential operator is a polynomial in directions: u_t - 0.01 u_xx is {(t,): 1, (x, x): -0.01}.
Terms that are only ever needed in one fixed combination travel as one *component*. A Laplacian
in d dimensions takes d + 1 components, and the plane's biharmonic 8 where there are 12 terms.
No term lies in two components, so regrouping never makes anything cancel.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from gradatim.ir.limits import charge
from gradatim.ir.locks import cached_property


class Direction(NamedTuple):
    """A nudge to the entries of one variable at `index`, where -1 means the whole axis."""

    tag: int
    position: tuple[int, ...]


#: A partial derivative, as its sorted directions. The empty one is the value itself.
Monomial: TypeAlias = tuple[Direction, ...]
Polynomial: TypeAlias = Mapping[Monomial, Fraction]
#: Terms of the form weight * first(f) * second(g). `None` is the value itself.
Rule: TypeAlias = "list[tuple[Fraction, Component | None, Component | None]]"
_Table: TypeAlias = dict[tuple[Monomial, Monomial], Fraction]


def _splits(monomial: Monomial) -> Iterator[tuple[Monomial, Monomial, int]]:
    """Yield each way to share the directions between two factors, with its multiplicity."""
    powers = Counter(monomial)
    charge(math.prod(power + 1 for power in powers.values()))
    for taken in itertools.product(*[range(power + 1) for power in powers.values()]):
        pairs = list(zip(powers.items(), taken, strict=True))
        first = tuple(d for (d, _), k in pairs for _ in range(k))
        second = tuple(d for (d, n), k in pairs for _ in range(n - k))
        yield first, second, math.prod(math.comb(n, k) for (_, n), k in pairs)


def _product_table(terms: Polynomial) -> _Table:
    """Leibniz's rule for f * g."""
    return {(f, g): c * ways for term, c in terms.items() for f, g, ways in _splits(term)}


def _chain_table(terms: Polynomial) -> _Table:
    """The rule for y with y' = p * a', averaged over which direction is taken first."""
    table = _product_table(terms)
    return {(f, g): c * Fraction(len(g), len(f) + len(g)) for (f, g), c in table.items() if g}


class Component:
    """A combination of partial derivatives that is carried as one array."""

    def __init__(self, basis: Basis, terms: Polynomial) -> None:
        self.basis = basis
        self.terms = terms
        self.leader = next(iter(terms))
        self.order = max(map(len, terms))

    @cached_property
    def product_rule(self) -> Rule:
        """This component of f * g, from those of f and g."""
        return self.basis.rule(_product_table(self.terms))

    @cached_property
    def chain_rule(self) -> Rule:
        """This component of y with y' = p * a', from lower ones of p and those of a."""
        return self.basis.rule(_chain_table(self.terms))


class Basis:
    """The fewest components from which the `wanted` operators can be propagated.

    The search gives up, and sets `too_large`, once there are more than `most`.
    """

    def __init__(self, wanted: Iterable[Polynomial] = (), most: float = math.inf) -> None:
        self._owners: dict[Monomial, Component] = {}
        self._count = 0
        self.too_large = False
        pending = iter(wanted)
        while True:
            changed: set[Component] = set()
            for polynomial in pending:
                changed.update(self._refine(polynomial))
                if self._count > most:
                    self.too_large = True
                    return
            if not changed:
                return
            current = [c for c in self.components() if c in changed]
            pending = (factor for c in current for factor in _factors(c.terms))

    def components(self) -> list[Component]:
        return list(dict.fromkeys(self._owners.values()))

    def _refine(self, polynomial: Polynomial) -> list[Component]:
        """Split components until `polynomial` is a sum of whole ones. Return the new ones."""
        groups = [{term: c for term, c in polynomial.items() if term not in self._owners}]
        for owner in dict.fromkeys(self._owners[t] for t in polynomial if t in self._owners):
            by_ratio: dict[Fraction, dict[Monomial, Fraction]] = defaultdict(dict)
            for term, coefficient in owner.terms.items():
                by_ratio[polynomial.get(term, 0) / coefficient][term] = coefficient
            if len(by_ratio) > 1:
                groups += by_ratio.values()
                self._count -= 1
        return [self._adopt(group) for group in groups if group]

    def _adopt(self, terms: Polynomial) -> Component:
        # The largest coefficient becomes one, so that nothing is scaled out of range.
        unit = max(terms.values(), key=abs)
        component = Component(self, {term: terms[term] / unit for term in sorted(terms)})
        self._count += 1
        self._owners.update(dict.fromkeys(terms, component))
        return component

    def owner(self, term: Monomial) -> Component:
        """Return the component that holds `term`. A term never seen before gets its own."""
        return self._owners.get(term) or self._adopt({term: Fraction(1)})

    def express(self, polynomial: Polynomial) -> list[tuple[Fraction, Component]]:
        """Write one of the wanted operators as a weighted sum of components."""
        owners = dict.fromkeys(self.owner(term) for term in polynomial)
        return [(polynomial[c.leader] / c.terms[c.leader], c) for c in owners]

    def rule(self, table: _Table) -> Rule:
        """Write a table over pairs of terms as one over pairs of components."""
        rule: Rule = []
        for pair, weight in table.items():
            first, second = owners = [self.owner(term) if term else None for term in pair]
            # A component's terms all appear in proportion, so its leader speaks for it.
            if all(c is None or c.leader == term for c, term in zip(owners, pair, strict=True)):
                unit = math.prod(c.terms[c.leader] for c in owners if c)
                rule.append((weight / unit, first, second))
        return rule


def _factors(terms: Polynomial) -> Iterator[Polynomial]:
    """Yield the operators that the rules for `terms` apply to either factor."""
    for table in (_product_table(terms), _chain_table(terms)):
        factors: dict[tuple[int, Monomial], dict[Monomial, Fraction]] = defaultdict(dict)
        for (first, second), weight in table.items():
            if first and second:
                factors[0, first][second] = factors[1, second][first] = weight
        yield from factors.values()
