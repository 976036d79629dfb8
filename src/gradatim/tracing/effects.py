"""What a traced function returns, and what it does to the tensors and other objects outside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradatim.core.context import grad_enabled, with_value
from gradatim.core.conversion import as_tensor
from gradatim.core.floats import TracedNumber
from gradatim.core.interrupts import completely
from gradatim.core.tensor import Tensor
from gradatim.core.views import outdate, rejoin, set_value
from gradatim.guards.formulas import Formula
from gradatim.guards.places import APPENDED, CONTENTS, put
from gradatim.guards.reads import Write
from gradatim.guards.watcher import Watcher
from gradatim.ir import Node
from gradatim.tracing.arguments import ARRAYS, FLOATS, Copies, parts_of
from gradatim.tracing.recording import CallTrace
from gradatim.tracing.resident import settle
from gradatim.tracing.templates import PARTS, Templates
from gradatim.tracing.trace import CapturedTensor
from gradatim.tracing.trees import flatten
from gradatim.tracing.views import ReturnedViews


class Effects:
    """Made while `trace` is current, once the function has given what is `returned`.

    A tensor from outside is known by its slot among `captures`, and a result by its index.
    """

    def __init__(
        self,
        trace: CallTrace,
        watcher: Watcher,
        returned: Any,
        writes: Sequence[Write],
        copies: Copies,
    ) -> None:
        #: The tensors that the compiled code must compute, and the index of each by its id.
        self.results: list[Tensor] = []
        self._indices: dict[int, int] = {}
        leaves, structure = flatten(returned)
        leaves = [x.as_tensor() if type(x) is Formula else x for x in leaves]
        leaves = [_local(x) if isinstance(x, (Tensor, *ARRAYS, *FLOATS)) else x for x in leaves]
        # Last come the tensors that are only the bases of views.
        self.captures = sorted(trace.captures, key=lambda capture: not capture.direct)
        slots = {capture: slot for slot, capture in enumerate(self.captures)}

        templates = Templates(trace, watcher, copies.parts, slots, self._index)
        self._returned = templates.of_result(structure.unflatten(leaves))
        self._stored = templates.of_writes(writes)
        #: Whether it stores to any of Python's objects.
        self.stores = bool(writes)
        self._stores: list[Any] = [(templates.hole_for(w.holder), w.key) for w in writes]
        self._needs_parts = self._returned.needs_parts or self._stored.needs_parts
        self._needs_parts |= any(hole.table == PARTS for hole, _ in self._stores)
        #: Traced tensors that outlive the trace, and take their values once it has run.
        self._revived = [
            (tensor, self._index(tensor._alias())) for tensor in templates.kept_tensors()
        ]
        self.found, self.unrepeatable = templates.found, templates.unrepeatable
        self._views = ReturnedViews(trace, list(self.results), slots, self._index)
        #: The results that become tensors of their own. The others are only new values.
        self.wrapped = set(range(len(self.results)))
        self.array_writes = {at: self._index(x) for at, x in copies.written_arrays().items()}
        self.wrapped.update(self.array_writes.values())

        self._value_writes: list[tuple[int, int]] = []
        self._writes_with_history: list[tuple[int, int]] = []
        #: Views that had been cut from the history of their bases.
        self._rejoined: list[int] = []
        #: Tensors that are overwritten, and so lose any history that `stop_gradient` set aside.
        self._overwritten: list[int] = []
        self._flag_writes: list[tuple[int, bool]] = []
        self._grad_writes: list[tuple[int, int | None]] = []
        for capture, slot in slots.items():
            self._plan_writes(capture, slot, trace.before_no_grad)
        self._writes = any(
            (self._value_writes, self._writes_with_history, self._flag_writes, self._grad_writes)
        )
        #: Each slot whose `.grad` is read and left added to, and whether there was one.
        self.accumulated = [
            (slot, had)
            for slot, index in self._grad_writes
            if index is not None and (had := self.captures[slot].had_grad) is not None
        ]
        self._stores_any = bool(self._stores or self._revived or self.array_writes)
        self.wrapped.update(index for _, index in self._writes_with_history)
        self.wrapped.update(index for _, index in self._grad_writes if index is not None)

    def _index(self, tensor: Tensor) -> int:
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self.results)
            self.results.append(tensor)
        return self._indices[id(tensor)]

    def forget(self) -> None:
        """Let go of all that belongs to the traced call alone."""
        del self.results, self.captures, self.found

    def _plan_writes(
        self, capture: CapturedTensor, slot: int, before_no_grad: dict[Node, Node]
    ) -> None:
        local = capture.local
        step = local._step or local._parked
        new_history = step is not capture.step and (step is None or step.rule is not None)
        # A view in the trace has written to its base.
        if local._view is None and local._value is not capture.first_value:
            writes = self._writes_with_history if new_history else self._value_writes
            writes.append((slot, self._index(local if new_history else local.detach())))
            if not step and before_no_grad.get(local._value) is not capture.first_value:
                self._overwritten.append(slot)
        if local._view and local._step and not capture.step:
            self._rejoined.append(slot)
        if not new_history and bool(local._step) != bool(capture.step):
            self._flag_writes.append((slot, local._step is not None))
        grad = local._grad
        if capture.wrote_grad or (grad is not None and grad._value is not capture.grad_input):
            self._grad_writes.append((slot, None if grad is None else self._index(grad)))

    def written(self, found: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
        """Return the objects that a call stores to."""
        return [
            (parts if hole.table == PARTS else found)[hole.position] for hole, _ in self._stores
        ]

    def finish(
        self,
        results: dict[int, Tensor],
        tensors: Sequence[Tensor],
        found: Sequence[Any],
        leaves: Sequence[Any],
        arguments: Any,
        arrays: Sequence[Any],
        on_device: bool,
    ) -> Any:
        """Make the function's writes, and return what it returns."""
        tables = results, tensors, found, parts_of(arguments) if self._needs_parts else ()
        if self._stores_any:
            completely(self._write_all, tables, leaves, arrays, on_device)
        else:
            if self._writes:
                completely(self._write, tensors, arrays, results, on_device)
            if self._views.views:
                self._views.attach(tensors, results, found)
        return self._returned.filled(tables)

    def _write_all(
        self, tables: Any, leaves: Sequence[Any], arrays: Sequence[Any], on_device: bool
    ) -> None:
        results, tensors, found, parts = tables
        self._write(tensors, arrays, results, on_device)
        self._views.attach(tensors, results, found)
        for position, index in self.array_writes.items():
            np.copyto(leaves[position], results[index]._value)
        for tensor, index in self._revived:
            tensor.__class__, tensor._home, tensor._view, tensor._views = Tensor, None, None, None
            tensor._value, tensor._step = results[index]._value, results[index]._step
        stores = zip(
            self.written(found, parts), self._stores, self._stored.filled(tables), strict=True
        )
        for holder, (_, key), new in stores:
            put(holder, key, tuple(new) if key is CONTENTS or key is APPENDED else new[0])

    def _write(
        self,
        tensors: Sequence[Tensor],
        arrays: Sequence[Any],
        results: Mapping[int, Tensor],
        on_device: bool,
    ) -> None:
        """Apply the function's updates to the outside `tensors`."""
        for slot, index in self._value_writes:
            tensor = tensors[slot]
            if on_device or tensor._view or tensor._views:
                _replace(tensor, arrays[index], on_device)
            else:
                tensor._value = arrays[index]
        for slot, index in self._writes_with_history:
            tensor = tensors[slot]
            if tensor._view:
                with_value(grad_enabled, True, tensor.copy_, results[index])
            else:
                _replace(tensor, arrays[index], on_device)
                tensor._take_history(results[index]._step)
        for slot in self._overwritten:
            tensors[slot]._take_history(None)
        for slot in self._rejoined:
            rejoin(tensors[slot])
        for slot, required in self._flag_writes:
            tensors[slot].requires_grad = required
        for slot, grad in self._grad_writes:
            tensors[slot]._grad = None if grad is None else results[grad]


def _local(number: Any) -> Tensor:
    tensor = as_tensor(number)._local()
    return tensor._alias() if isinstance(tensor, TracedNumber) else tensor


def _replace(tensor: Tensor, value: Any, on_device: bool) -> None:
    if on_device and not tensor._view:
        outdate(tensor)
        settle(tensor, value)
    else:
        set_value(tensor, value.fetch() if on_device else value)
