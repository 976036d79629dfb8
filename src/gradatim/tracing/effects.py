"""What a traced function returns, and what it does to the tensors outside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradatim.core.context import grad_enabled, with_value
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.core.views import outdate, rejoin, set_value
from gradatim.tracing.resident import settle
from gradatim.tracing.trace import Outsider, Trace
from gradatim.tracing.trees import flatten
from gradatim.tracing.views import ReturnedViews

ARRAYS = (np.ndarray, np.inexact)
SCALARS = (float, complex)


class Effects:
    """Made while `trace` is current, once the function has given what is `returned`.

    A tensor from outside is known by its slot among `outsiders`, and a result by its index.
    """

    def __init__(self, trace: Trace, returned: Any, arguments: Mapping[Outsider, int]) -> None:
        #: The index of each tensor that the compiled code must compute.
        self.results: dict[Tensor, int] = {}
        self._leaves, self._structure = flatten(returned)
        numbers = {
            position: as_tensor(leaf)._local()
            for position, leaf in enumerate(self._leaves)
            if isinstance(leaf, (Tensor, *ARRAYS, *SCALARS))
        }
        # Captured tensors come first, so that a call need only put its arguments after them.
        # Last come those that are only the bases of views.
        self.outsiders = sorted(
            trace.outsiders, key=lambda o: (not o.captured, o not in arguments and not o.captured)
        )
        slots = {outsider: slot for slot, outsider in enumerate(self.outsiders)}
        self._computed: list[tuple[int, int]] = []
        self._passed: list[tuple[int, int]] = []
        for position, tensor in numbers.items():
            self._leaves[position] = None
            if outsider := trace.outsider_of(tensor):
                self._passed.append((position, slots[outsider]))
            else:
                self._computed.append((position, self._index(tensor)))

        self._views = ReturnedViews(trace, numbers.values(), slots, self._index)

        self._value_writes: list[tuple[int, int]] = []
        self._writes_with_history: list[tuple[int, int]] = []
        #: Views that had been cut from the history of their bases.
        self._rejoined: list[int] = []
        self._flag_writes: list[tuple[int, bool]] = []
        self._grad_writes: list[tuple[int, int | None]] = []
        for outsider, slot in slots.items():
            self._plan_writes(outsider, slot)
        self.writes = bool(
            self._value_writes
            or self._writes_with_history
            or self._flag_writes
            or self._grad_writes
        )
        #: The results that become tensors of their own. The others are only new values.
        self.wrapped = {entry[1] for entry in (*self._computed, *self._writes_with_history)}
        self.wrapped.update(self._views.needed)
        self.wrapped.update(index for _, index in self._grad_writes if index is not None)

    def _index(self, tensor: Tensor) -> int:
        return self.results.setdefault(tensor, len(self.results))

    def _plan_writes(self, outsider: Outsider, slot: int) -> None:
        local = outsider.local
        step = local._step or local._parked
        new_history = step is not outsider.step and (step is None or step.rule is not None)
        # A view in the trace has written to its base.
        if local._view is None and local._value is not outsider.first_value:
            writes = self._writes_with_history if new_history else self._value_writes
            writes.append((slot, self._index(local if new_history else local.detach())))
        if local._view and local._step and not outsider.step:
            self._rejoined.append(slot)
        if not new_history and bool(local._step) != bool(outsider.step):
            self._flag_writes.append((slot, local._step is not None))
        grad = local._grad
        if outsider.wrote_grad or (grad is not None and grad._value is not outsider.grad_input):
            self._grad_writes.append((slot, None if grad is None else self._index(grad)))

    def returned(self, tensors: Sequence[Tensor], results: dict[int, Tensor]) -> Any:
        """Return what the function returns, in a call on the outside `tensors`."""
        if self._views.views:
            self._views.attach(tensors, results)
        leaves = self._leaves.copy()
        for position, index in self._computed:
            leaves[position] = results[index]
        for position, slot in self._passed:
            leaves[position] = tensors[slot]
        return self._structure.unflatten(leaves)

    def write(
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
        for slot in self._rejoined:
            rejoin(tensors[slot])
        for slot, required in self._flag_writes:
            tensors[slot].requires_grad = required
        for slot, grad in self._grad_writes:
            tensors[slot]._grad = None if grad is None else results[grad]


def _replace(tensor: Tensor, value: Any, on_device: bool) -> None:
    if on_device and not tensor._view:
        outdate(tensor)
        settle(tensor, value)
    else:
        set_value(tensor, value.fetch() if on_device else value)
