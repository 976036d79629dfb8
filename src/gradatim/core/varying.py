"""Notice which sizes in an operator's signatures vary, and find the generic record for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from gradatim.core.context import recorder
from gradatim.core.dispatch import Specialization, picker, remember
from gradatim.core.generic import GenericRecord, Record, generalised
from gradatim.core.observing import unobserved
from gradatim.ir import Type
from gradatim.ir.size_guards import Values
from gradatim.ir.sizes import new_symbol, size_of

# A smaller number may be an axis or an order. A body may use it as a key, which no guard sees.
_SMALLEST_SYMBOL = 16
_MOST_FORMS, _MOST_RECENT, _MOST_PATTERNS, _MOST_ATTEMPTS = 256, 32, 64, 4
_MOST_SEEN = 256


def _split(signature: Iterable[Any]) -> tuple[Hashable, tuple[int, ...]]:
    """Return a signature without its whole numbers, and those."""
    form: list[Any] = []
    numbers: list[int] = []
    for item in signature:
        kind = type(item)
        if kind is Type:
            form += item.dtype, len(item.shape)
            numbers += item.shape
        elif kind is int:
            form.append(int)
            numbers.append(item)
        elif kind is tuple and item[0] is slice:
            form.append(_split(item[1:])[0])
            numbers += [end for end in item[1:] if type(end) is int]
        else:
            form.append(item)
    return tuple(form), tuple(numbers)


class _Pattern:
    """The signatures that differ from `numbers` just where it has one of the `varying` values."""

    def __init__(self, numbers: Sequence[int], varying: Sequence[int]) -> None:
        self._fixed = picker([i for i, number in enumerate(numbers) if number not in varying])
        self._expected = self._fixed(numbers)
        self._firsts = list(map(numbers.index, varying))
        self._repeats = [(i, numbers.index(n)) for i, n in enumerate(numbers) if n in varying]
        self._distinct = len(set(numbers))
        self._records: list[tuple[list[Any], GenericRecord]] = []
        self._attempts = 0
        self._seen: dict[tuple[int, ...], None] = {}

    def sizes_in(self, numbers: Sequence[int]) -> list[int] | None:
        """Return the value of each size that varies, if `numbers` fit the pattern."""
        if self._fixed(numbers) != self._expected or len(set(numbers)) != self._distinct:
            return None
        for position, first in self._repeats:
            if numbers[position] != numbers[first] or numbers[first] < _SMALLEST_SYMBOL:
                return None
        return [numbers[position] for position in self._firsts]

    def find(self, sizes: Sequence[int], record: Record) -> tuple[Specialization, Any]:
        for symbols, generic in self._records:
            values: Values = dict(zip(symbols, sizes, strict=True))
            if generic.holds(values):
                function, extra = generic.at(values)
                function.at_new_sizes = tuple(sizes) not in self._seen
                remember(self._seen, tuple(sizes), None, _MOST_SEEN)
                return function, extra
        concrete = unobserved(record, {})
        if self._attempts < _MOST_ATTEMPTS:
            self._attempts += 1
            # New symbols find nothing that another attempt, with other guards, has left in a cache.
            values = {new_symbol("n", size): size for size in sizes}
            formulas = {size: size_of(symbol) for symbol, size in values.items()}
            if found := unobserved(generalised, record, formulas, values, concrete[0]):
                self._records.append((list(values), found))
                return found.at(values)
        return concrete


class VaryingSizes:
    """Makes the records of one built-in operator. Where its sizes vary, they are instances."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, tuple[deque[tuple[int, ...]], deque[_Pattern]]] = {}

    def find(self, signature: Iterable[Any], record: Record) -> tuple[Specialization, Any]:
        """Return what `record({})` would."""
        if recorder.get() is not None:
            return unobserved(record, {})
        form, numbers = _split(signature)
        recent, patterns = self._forms.get(form) or remember(
            self._forms,
            form,
            (deque(maxlen=_MOST_RECENT), deque(maxlen=_MOST_PATTERNS)),
            _MOST_FORMS,
        )
        for pattern in tuple(patterns):
            if sizes := pattern.sizes_in(numbers):
                return pattern.find(sizes, record)
        if varying := _varying(numbers, tuple(recent)):
            patterns.append(_Pattern(numbers, varying))
        recent.append(numbers)
        return unobserved(record, {})


def _varying(numbers: Sequence[int], recent: Iterable[Sequence[int]]) -> list[int]:
    """Return the fewest values in which `numbers` differ from an earlier signature's."""
    candidates = []
    for earlier in recent:
        pairs = dict.fromkeys(zip(numbers, earlier, strict=True))
        changed = {new: old for new, old in pairs if new != old}
        one_to_one = len(pairs) == len(set(numbers)) == len(set(earlier))
        if changed and one_to_one and min(*changed, *changed.values()) >= _SMALLEST_SYMBOL:
            candidates.append(list(changed))
    # Rows vary more often than widths do, and come first.
    return min(candidates, key=lambda sizes: (len(sizes), numbers.index(sizes[0])), default=[])
