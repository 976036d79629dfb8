"""What a traced function returns, and what it does to the tensors outside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradatim.core.context import Setting, grad_enabled
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.tracing.resident import settle
from gradatim.tracing.trace import Outsider, Trace
from gradatim.tracing.trees import flatten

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
        self.outsiders = sorted(trace.outsiders, key=lambda outsider: not outsider.captured)
        slots = {outsider: slot for slot, outsider in enumerate(self.outsiders)}
        self._computed: list[tuple[int, int]] = []
        self._passed: list[tuple[int, int]] = []
        for position, tensor in numbers.items():
            self._leaves[position] = None
            if outsider := trace.outsider_of(tensor):
                self._passed.append((position, slots[outsider]))
            else:
                self._computed.append((position, self._index(tensor)))

        self._value_writes: list[tuple[int, int]] = []
        #: To arguments or with a new history: slot, index, and which of those two it is.
        self._other_writes: list[tuple[int, int, bool, bool]] = []
        self._flag_writes: list[tuple[int, bool]] = []
        self._grad_writes: list[tuple[int, int | None]] = []
        for outsider, slot in slots.items():
            self._plan_writes(outsider, slot, outsider in arguments)
        self.written_arguments = [slot for slot, _, argument, _ in self._other_writes if argument]
        self.writes = bool(
            self._value_writes or self._other_writes or self._flag_writes or self._grad_writes
        )
        #: The results that become tensors of their own. The others are only new values.
        self.wrapped = {entry[1] for entry in (*self._computed, *self._other_writes)}
        self.wrapped.update(index for _, index in self._grad_writes if index is not None)

    def _index(self, tensor: Tensor) -> int:
        return self.results.setdefault(tensor, len(self.results))

    def _plan_writes(self, outsider: Outsider, slot: int, argument: bool) -> None:
        local = outsider.local
        step = local._step or local._parked
        new_history = step is not outsider.step and (step is None or step.rule is not None)
        if local._value is not outsider.first_value:
            index = self._index(local if new_history else local.detach())
            if argument or new_history:
                self._other_writes.append((slot, index, argument, new_history))
            else:
                self._value_writes.append((slot, index))
        if not new_history and bool(local._step) != bool(outsider.step):
            self._flag_writes.append((slot, local._step is not None))
        grad = local._grad
        if outsider.wrote_grad or (grad is not None and grad._value is not outsider.grad_input):
            self._grad_writes.append((slot, None if grad is None else self._index(grad)))

    def returned(self, tensors: Sequence[Tensor], results: Mapping[int, Tensor]) -> Any:
        """Return what the function returns, in a call on the outside `tensors`."""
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
        if on_device:
            for slot, index in self._value_writes:
                settle(tensors[slot], arrays[index])
        else:
            for slot, index in self._value_writes:
                tensors[slot]._value = arrays[index]
        for slot, index, argument, new_history in self._other_writes:
            tensor = tensors[slot]
            if argument and tensor._view:
                # The trace didn't see the tensor that this is a view of.
                with Setting(grad_enabled, new_history):
                    tensor.copy_(results[index])
                continue
            if on_device:
                settle(tensor, arrays[index])
            else:
                tensor._value = arrays[index]
            if new_history:
                tensor._take_history(results[index]._step)
        for slot, required in self._flag_writes:
            tensors[slot].requires_grad = required
        for slot, grad in self._grad_writes:
            tensors[slot]._grad = None if grad is None else results[grad]
