"""The values that a traced function returns or stores, as each later call builds them again."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gradatim.core.context import user_line
from gradatim.core.floats import TracedFloat, TracedNumber
from gradatim.core.recorder import Recorder
from gradatim.core.tensor import Tensor
from gradatim.guards.formulas import SYMBOLS, evaluate, expression_of
from gradatim.guards.kinds import USER, is_constant, is_value, role_of
from gradatim.guards.places import APPENDED, CONTENTS, MISSING
from gradatim.guards.reads import Write
from gradatim.guards.watcher import Watcher
from gradatim.ir.size_guards import evaluator
from gradatim.tracing.trace import CapturedTensor, Trace
from gradatim.tracing.trees import flatten

#: The tables from which a call fills holes: its results, the tensors that it has used, all the
#: objects that the guard has found, and the parts of its arguments.
RESULTS, TENSORS, FOUND, PARTS = range(4)
#: Where a trace has symbols, their values come last among the objects that are found.
SIZES = -1


class Hole(NamedTuple):
    table: int
    position: Any
    convert: Callable[[Any], Any] | None = None


class Template:
    """Nested containers, whose leaves are constants or holes."""

    def __init__(
        self,
        value: Any,
        hole_for: Callable[[Any], Hole | None],
        is_leaf: Callable[[Any], bool] | None = None,
    ) -> None:
        self._leaves, self._structure = flatten(value, is_leaf)
        self._holes = []
        for position, leaf in enumerate(self._leaves):
            if hole := hole_for(leaf):
                self._leaves[position] = None
                self._holes.append((position, *hole))
        self.needs_parts = any(hole[1] == PARTS for hole in self._holes)

    def filled(self, tables: Sequence[Any]) -> Any:
        leaves = self._leaves.copy()
        for position, table, index, convert in self._holes:
            leaves[position] = convert(tables[table][index]) if convert else tables[table][index]
        return self._structure.unflatten(leaves)


class Templates:
    """Makes the templates of one trace. `index_of` gives a tensor's place among the results."""

    def __init__(
        self,
        trace: Trace,
        watcher: Watcher,
        parts: Sequence[Any],
        slots: dict[CapturedTensor, int],
        index_of: Callable[[Tensor], int],
    ) -> None:
        self._trace, self._watcher, self._slots, self._index_of = trace, watcher, slots, index_of
        self._parts = {id(part): position for position, part in enumerate(parts)}
        #: The objects from outside that each call must find. The tensors that it uses come first.
        self.found: list[Any] = [capture.tensor for capture in slots if capture.direct]
        self._found = {id(value): position for position, value in enumerate(self.found)}
        #: The line and the reason, if a later call can't build what this one returned or stored.
        self.unrepeatable: tuple[str, str] | None = None
        #: The new objects that are kept as they are.
        self._kept: list[Any] = []

    def _is_outside(self, value: Any) -> bool:
        return self._watcher.reads.slot_of(value) is not None

    def hole_for(self, value: Any) -> Hole | None:
        """Return where a later call gets what stands for `value`, unless it is a constant."""
        if is_value(value) or value is MISSING:
            return None
        if type(value) in SYMBOLS:
            expression = evaluator([expression_of(value)])
            return Hole(FOUND, SIZES, lambda sizes: evaluate(expression(sizes)[0]))
        if id(value) in self._parts and not self._is_outside(value):
            return Hole(PARTS, self._parts[id(value)])
        if issubclass(type(value), Tensor) and value._home is self._trace:
            if not isinstance(value, TracedNumber):
                return self._tensor_hole(value)
            number = Tensor.item if type(value) is TracedFloat else _numpy_scalar
            return Hole(RESULTS, self._index_of(value._alias()), number)
        if self._is_outside(value):
            if id(value) not in self._found:
                self._found[id(value)] = len(self.found)
                self.found.append(value)
            return Hole(FOUND, self._found[id(value)])
        if type(value) is np.ndarray and self._repeats() and not self._shows_outside(value):
            return Hole(FOUND, slice(0), lambda _: value.copy())
        self._kept += [] if _is_fixed(value) else [value]
        return None

    def _repeats(self) -> bool:
        """Whether a later call may use the templates."""
        return not self.unrepeatable and self._watcher.is_sure()

    def _shows_outside(self, array: Any) -> bool:
        others = [x for x in self._watcher.reads.objects if issubclass(type(x), np.ndarray)]
        return any(np.may_share_memory(array, x) for x in others)

    def _tensor_hole(self, tensor: Tensor) -> Hole:
        capture = self._trace.capture_of(tensor)
        return (
            Hole(TENSORS, self._slots[capture])
            if capture
            else Hole(RESULTS, self._index_of(tensor))
        )

    def of_result(self, returned: Any) -> Template:
        """Return the template of a result whose numbers are all local tensors."""
        template = Template(
            returned, lambda x: self._tensor_hole(x) if isinstance(x, Tensor) else self.hole_for(x)
        )
        if self._kept:
            self.unrepeatable = user_line(), f"returns a new {type(self._kept[0]).__name__}"
        return template

    def of_writes(self, writes: Sequence[Write]) -> Template:
        """Return the template of a list that has the new entries of each write, as a list."""
        entries = [list(w.after) if w.key in (CONTENTS, APPENDED) else [w.after] for w in writes]
        own, seen, kept = {id(entries), *map(id, entries)}, set(), len(self._kept)

        def is_leaf(x: Any) -> bool:
            known = id(x) in self._parts or self._is_outside(x)
            if not (
                known or isinstance(x, (tuple, Tensor, *SYMBOLS)) or is_value(x) or x is MISSING
            ):
                # Built anew in each place, it would no longer be one object.
                self._kept += [x] * (id(x) in seen and not _is_fixed(x))
                seen.add(id(x))
            return known

        for write, new in zip(writes, entries, strict=True):
            Template(new, self.hole_for, is_leaf)
            if len(self._kept) > kept and not self.unrepeatable:
                reason = f"stores a new {type(self._kept[-1]).__name__} in {write.label}"
                self.unrepeatable = write.line or user_line(), reason
        if not self._repeats():
            # No later call will use it, so the function's own objects are stored.
            return Template(entries, self.hole_for, lambda x: id(x) not in own)
        return Template(
            entries, self.hole_for, lambda x: id(x) in self._parts or self._is_outside(x)
        )

    def kept_tensors(self) -> list[Tensor]:
        """Return the traced tensors inside the objects that are kept."""
        pending, seen, found = list(self._kept), set(), []
        while pending:
            value = pending.pop()
            if id(value) in seen or self._is_outside(value) or _is_fixed(value):
                continue
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                found += [value] * (value._home is self._trace)
            elif type(value) is FunctionType:
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            elif not issubclass(type(value), Recorder):
                pending += gc.get_referents(value)
        return found


def _is_fixed(value: Any) -> bool:
    """Whether an object that no guard has found is code, and not a class that the function made."""
    return is_constant(value) and not (
        isinstance(value, type) and role_of(value.__module__) is USER
    )


def _numpy_scalar(tensor: Tensor) -> Any:
    return tensor.numpy()[()]
