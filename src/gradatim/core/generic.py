"""An operator's record for any sizes, so that eager code on a new shape records nothing.

Once a size has varied twice, the body is recorded with a symbol for it, under guards. Each later
size is an instance of that record, which shares its VJPs and its compiled code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from gradatim.backends.eager import eager_schedules, with_numbers
from gradatim.backends.numpy import Runner
from gradatim.core.dispatch import Backward, OperatorRule, Specialization
from gradatim.core.observing import unobserved
from gradatim.ir import Graph, array_type
from gradatim.ir.fingerprints import graph_key
from gradatim.ir.locks import cached_property
from gradatim.ir.size_guards import Coincidence, SizeGuards, Values, evaluator
from gradatim.ir.sizes import UnknownSize

# How many versions of one rule or VJP are kept, each for sizes that fail the others' guards.
_MOST_VARIANTS = 4


class _Generic:
    """A specialization whose sizes are symbols, with all that its instances share."""

    def __init__(self, function: Specialization) -> None:
        self.function = function
        nodes = (*function.graph.inputs, *function.graph.outputs)
        self.shapes = evaluator([node.shape for node in nodes])
        self.dtypes = [node.dtype for node in nodes]
        own = ("graph", "rules", "backwards", "_probed")
        self.fields = {name: value for name, value in vars(function).items() if name not in own}
        self.fields["compacts"] = function.compacts
        self._derived: dict[Hashable, list[tuple[Callable[[Values], bool], Any]]] = {}

    @cached_property
    def bind(self) -> Callable[[Values], Runner]:
        return eager_schedules(self.function.graph)

    def derived(self, make: Callable[..., Any], args: tuple[Any, ...], values: Values) -> Any:
        """Return the rule or the VJP that serves `values`, or `None` if that takes numbers."""
        variants = self._derived.setdefault((make, *args), [])
        for holds, made in variants:
            if holds(values):
                return made
        if len(variants) >= _MOST_VARIANTS:
            return None
        # A result cached by an earlier derivation would skip the guards that it depends on.
        function, guards = _copy(self.function, rules={}, backwards={}), SizeGuards(values)
        try:
            made = unobserved(guards.run, make, function, *args)
        except (Coincidence, UnknownSize):
            made = None
        if isinstance(made, Backward):
            made = _copy(made, function=_Generic(made.function))
        variants.append((guards.checker(), made))
        return made


def _copy(original: Any, **changes: Any) -> Any:
    # Several times quicker than `copy.copy`.
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


class _Instance(Specialization):
    """A generic record at one set of sizes. It has a graph of its own only once that is read."""

    def __init__(self, generic: _Generic, values: Values) -> None:
        vars(self).update(generic.fields, rules={}, backwards={}, _probed={})
        self._generic, self._values = generic, values
        self._all_types = tuple(map(array_type, generic.shapes(values), generic.dtypes))
        self.types = self._all_types[len(self.uses) :]
        self.single = self.single and self.types[0]

    @cached_property
    def graph(self) -> Graph:
        return unobserved(with_numbers, self._generic.function.graph, self._values)

    def _runner(self) -> Runner:
        return self._generic.bind(self._values)

    def _derived(self, make: Callable[..., Any], *args: Any) -> Any:
        made = self._generic.derived(make, args, self._values)
        if made is None:
            return super()._derived(make, *args)
        if make is OperatorRule:
            return _copy(made, function=self, graph_types=self._all_types, _routes={}, generic=made)
        return _copy(made, function=_Instance(made.function, self._values))


class GenericRecord(NamedTuple):
    holds: Callable[[Values], bool]
    generic: _Generic
    #: What else the operator keeps with a record.
    extra: Any

    def at(self, values: Values) -> tuple[Specialization, Any]:
        return _Instance(self.generic, values), self.extra


#: Records an operator, with these sizes in place of some numbers. It gives the extra as well.
Record = Callable[[Mapping[int, int]], tuple[Specialization, Any]]


def generalised(
    record: Record, sizes: Mapping[int, int], values: Values, concrete: Specialization
) -> GenericRecord | None:
    """Record with formulas for `sizes`. Return `None` unless that agrees with `concrete`."""
    guards = SizeGuards(values)
    try:
        function, extra = guards.run(record, sizes)
        graph = with_numbers(function.graph, values)
    except (Coincidence, TypeError, ValueError, IndexError):
        # The body needs numbers.
        return None
    if graph_key(graph) != graph_key(concrete.graph) or function.uses != concrete.uses:
        return None
    return GenericRecord(guards.checker(), _Generic(function), extra)
