"""One traced version of a function: how a call's arguments and state go in, and come out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradatim.backends.compiled import Compiled, Resident
from gradatim.core import dtypes
from gradatim.core.context import Setting, grad_enabled, recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.interrupts import completely
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, TracedFloat, outlived, wrap
from gradatim.eager.walk import Walk
from gradatim.ir import Graph, Node, array_type, placeholder
from gradatim.tracing.draws import Draws, DrawsNumbers
from gradatim.tracing.earlier import Earlier
from gradatim.tracing.executable import Executable
from gradatim.tracing.guards import Guards
from gradatim.tracing.reach import reachable
from gradatim.tracing.rebinding import warn_of
from gradatim.tracing.resident import on_device, settle
from gradatim.tracing.search import Search
from gradatim.tracing.trace import Outsider, Trace
from gradatim.tracing.trees import flatten
from gradatim.tracing.usage import Usage

ARRAYS = (np.ndarray, np.inexact)
SCALARS = (float, complex)


def state_of(tensor: Tensor) -> Hashable:
    """Return all that a trace assumes about a tensor."""
    step = tensor._step
    if step is None:
        if tensor._home is not None:
            raise outlived(tensor)
        return tensor._type
    return tensor._type, step.rule is None, *(step.notes.hooks if step.notes else ())


def _values(tensors: Sequence[Any], resident: Resident | None) -> list[Any]:
    if resident:
        return [on_device(tensor, resident.hold) for tensor in tensors]
    return [tensor._value for tensor in tensors]


class EarlierHistory(RuntimeError):
    """A gradient in the function runs through history from before the call."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} takes a gradient through history that a tensor had before the call. "
            "Compute that tensor inside the function, or detach it."
        )


def _needs_earlier_history(trace: Trace, outer: dict[Any, Any]) -> bool:
    """`outer` has the step outside for each local step that stands for one."""
    asked = [step for local, step in outer.items() if local in trace.asked]
    computed: dict[Any, Step] = {local: s for local, s in outer.items() if s and s.rule}
    behind = [parent for step in computed.values() for parent in step.parents if parent]
    return not trace.swept.isdisjoint(computed) or bool(asked and Walk(behind, asked).targets)


class TracedCall:
    """The trace of `function(leaves)`, for all calls whose leaves are like these."""

    def __init__(
        self,
        name: str,
        function: Callable[[list[Any]], Any],
        leaves: Sequence[Any],
        roots: Sequence[Any],
        compile: Callable[[Graph], Compiled],
    ) -> None:
        self._trace = trace = Trace(name)
        self._array_inputs: list[tuple[int, Node]] = []
        self._positions: dict[Outsider, int] = {}
        objects = reachable(roots)
        draws, earlier, usage = Draws(objects), Earlier(objects), Usage()
        with Setting(recorder, trace):
            local = [self._admit(position, leaf) for position, leaf in enumerate(leaves)]
            try:
                with usage.recording():
                    returned = function(local)
            except ValueError as error:
                # An input looks unused when the path to it lies outside the trace.
                outer = {o.step: o.tensor._step for o in trace.outsiders if o.tensor is not None}
                if _needs_earlier_history(trace, outer):
                    raise EarlierHistory(name) from error
                raise
            self._returned, self._structure = flatten(returned)
            results = self._plan_results()
        if draws.from_global():
            raise RuntimeError(str(DrawsNumbers(name, "NumPy's or Python's global generator")))
        if draws.from_object() or usage.took_entropy:
            raise DrawsNumbers(name, "a random generator of NumPy's or Python's")
        search = Search(usage, [*roots, *trace.holders], earlier)
        warn_of(name, search.rebindings, [outsider.tensor for outsider in trace.outsiders])
        self._guards = Guards(search, trace.settle_arrays())
        trace.forget_arguments()
        # Captured tensors come first, so that a call need only put its arguments after them.
        self._outsiders = outsiders = sorted(trace.outsiders, key=lambda o: o.tensor is None)
        self._slots = {outsider: slot for slot, outsider in enumerate(outsiders)}
        self._captured = [o.tensor for o in outsiders if o.tensor is not None]
        self._argument_positions = [self._positions[o] for o in outsiders if o.tensor is None]
        self._tracked = [outsider for outsider in outsiders if outsider.step]
        self._grads_read = [o for o in outsiders if o.had_grad is not None]
        self._grad_inputs = {self._slots[o]: o.grad_input for o in outsiders if o.grad_input}
        self._array_dtypes = [(position, node.dtype) for position, node in self._array_inputs]
        self._arrays = list(trace.arrays)
        self._suppliers = list(trace.suppliers.values())
        inputs = [
            *[outsider.input for outsider in outsiders],
            *[node for _, node in self._array_inputs],
            *[held.input for held in self._arrays],
            *self._grad_inputs.values(),
            *trace.suppliers,
        ]
        leaf_steps = [outsider.step for outsider in outsiders if outsider.step]
        self.executable = Executable(trace, inputs, results, leaf_steps, compile)
        self._tracked_slots = [self._slots[outsider] for outsider in self._tracked]
        writes = [(self._slots[o], index, new, o.captured) for o, index, new in self._writes]
        self._value_writes = [
            (slot, i) for slot, i, new, captured in writes if captured and not new
        ]
        self._other_writes = [write for write in writes if write[2] or not write[3]]
        self._updates = bool(writes or self._flag_writes or self._grad_writes)
        #: The results that become tensors of their own. The others are only new values.
        self._wrapped = {entry[1] for entry in (*self._computed, *self._other_writes)}
        self._wrapped.update(index for _, index in self._grad_writes if index is not None)

        self._captured_states = list(map(state_of, self._captured))
        self._remember_steps()
        self._captured_at = {
            id(o.tensor): self._positions.get(o) for o in outsiders if o.tensor is not None
        }
        self._pinned = [(i, o.tensor) for o, i in self._positions.items() if o.captured]
        #: Whether a gradient that the function takes may run through history from before the call.
        self._may_leave = bool(trace.asked) and any(
            self._has_own_history(outsider, leaves) for outsider in self._tracked
        )

    def _remember_steps(self) -> None:
        """Prepare the quick check, which holds while captured tensors are leaves without hooks."""
        steps = [tensor._step for tensor in self._captured]
        self._hooks = [step.noted().hooks for step in steps if step and not step.rule]
        plain = not any(self._hooks) and not any(step.rule for step in steps if step)
        self._steps = steps if plain else None

    def _has_own_history(self, outsider: Outsider, leaves: Sequence[Any]) -> bool:
        step = self._tensor(outsider, leaves)._step
        return step is not None and step.rule is not None

    def _admit(self, position: int, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            outsider = self._trace.admit(leaf)
            self._positions.setdefault(outsider, position)
            return outsider.local
        if not isinstance(leaf, (*ARRAYS, *SCALARS)):
            return leaf
        array = np.asarray(leaf)
        tensor = self._trace.adopt(
            placeholder(array_type(array.shape, dtypes.as_dtype(array.dtype)))
        )
        self._array_inputs.append((position, tensor._value))
        if not isinstance(leaf, ARRAYS):
            tensor.__class__ = TracedFloat
        return tensor

    def _plan_results(self) -> list[Tensor]:
        """List what the compiled code must compute: what is returned, then every update."""
        trace = self._trace
        indices: dict[Tensor, int] = {}
        results: list[Tensor] = []

        def index_of(tensor: Tensor) -> int:
            if tensor not in indices:
                indices[tensor] = len(results)
                results.append(tensor)
            return indices[tensor]

        self._computed: list[tuple[int, int]] = []
        self._passed: list[tuple[int, Outsider]] = []
        for position, leaf in enumerate(self._returned):
            if isinstance(leaf, (Tensor, *ARRAYS, *SCALARS)):
                tensor = as_tensor(leaf)._local()
                self._returned[position] = None
                if outsider := trace.outsider_of(tensor):
                    self._passed.append((position, outsider))
                else:
                    self._computed.append((position, index_of(tensor)))
        self._writes: list[tuple[Outsider, int, bool]] = []
        self._grad_writes: list[tuple[Outsider, int | None]] = []
        self._flag_writes: list[tuple[Outsider, bool]] = []
        for outsider in trace.outsiders:
            local = outsider.local
            step = local._step or local._parked
            new_history = step is not outsider.step and (step is None or step.rule is not None)
            if local._value is not outsider.first_value:
                self._writes.append(
                    (outsider, index_of(local if new_history else local.detach()), new_history)
                )
            if not new_history and bool(local._step) != bool(outsider.step):
                self._flag_writes.append((outsider, local._step is not None))
            grad = local._grad
            if outsider.wrote_grad or (grad is not None and grad._value is not outsider.grad_input):
                self._grad_writes.append((outsider, None if grad is None else index_of(grad)))
        return results

    def _tensor(self, outsider: Outsider, leaves: Sequence[Any]) -> Tensor:
        tensor: Tensor = (
            leaves[self._positions[outsider]] if outsider.tensor is None else outsider.tensor
        )
        return tensor

    def changed(self, leaves: Sequence[Any]) -> str | None:
        """Return what makes this trace wrong for a call with these leaves, if anything does."""
        if [tensor._step for tensor in self._captured] != self._steps or any(self._hooks):
            if list(map(state_of, self._captured)) != self._captured_states:
                return "stop_gradient or the hooks of a tensor that it reaches"
            self._remember_steps()
        for outsider in self._grads_read:
            if (self._tensor(outsider, leaves)._grad is not None) != outsider.had_grad:
                return "whether a tensor has a .grad"
        if self._positions and self._captured:
            shared = [(id(leaves[i]), i) for i in self._positions.values()]
            if any(self._captured_at.get(key, i) != i for key, i in shared) or any(
                leaves[i] is not tensor for i, tensor in self._pinned
            ):
                return "which arguments are tensors that it also reaches otherwise"
        for held in self._arrays:
            if not held.keeps_its_type():
                return "the shape of an array that it reaches"
        return self._guards.changed()

    def check_history(self, leaves: Sequence[Any]) -> None:
        """Raise `EarlierHistory` if a gradient would need more than the trace has."""
        if self._may_leave:
            outer = {o.step: self._tensor(o, leaves)._step for o in self._tracked}
            if _needs_earlier_history(self._trace, outer):
                raise EarlierHistory(self._trace.name)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        executable, tensors = self.executable, self._captured
        if self._argument_positions:
            tensors = tensors + [leaves[position] for position in self._argument_positions]
        resident = executable.compiled.resident
        values = _values(tensors, resident)
        taped = executable.differentiable and grad_enabled.get()
        # What is saved for a backward step must not change with the user's arrays.
        convert: Any = np.array if taped else np.asarray
        for position, dtype in self._array_dtypes:
            values.append(convert(leaves[position], dtype))
        for held in self._arrays:
            values.append(convert(held.array, held.input.type.dtype))
        if self._grad_inputs:
            values += _values([tensors[slot]._grad for slot in self._grad_inputs], resident)
        for supply in self._suppliers:
            values.append(supply())
        arrays = executable.start(values)

        if taped:
            parents = [tensors[slot]._step for slot in self._tracked_slots]
            results = {i: executable.result(i, arrays[i], values, parents) for i in self._wrapped}
        else:
            results = {i: wrap(arrays[i], executable.types[i]) for i in self._wrapped}
        if resident:
            for index, result in results.items():
                settle(result, arrays[index])
        if self._updates:
            completely(self._write, tensors, arrays, results)
        returned = self._returned.copy()
        for position, index in self._computed:
            returned[position] = results[index]
        for position, outsider in self._passed:
            returned[position] = tensors[self._slots[outsider]]
        return self._structure.unflatten(returned)

    def _write(
        self, tensors: list[Tensor], arrays: Sequence[Any], results: dict[int, Tensor]
    ) -> None:
        """Apply the function's updates to the tensors outside."""
        resident = self.executable.compiled.resident
        if resident:
            for slot, index in self._value_writes:
                settle(tensors[slot], arrays[index])
        else:
            for slot, index in self._value_writes:
                tensors[slot]._value = arrays[index]
        for slot, index, new_history, captured in self._other_writes:
            tensor = tensors[slot]
            if tensor._view and not captured:
                # The trace didn't see the tensor that this argument is a view of.
                with Setting(grad_enabled, new_history):
                    tensor.copy_(results[index])
            else:
                if resident:
                    settle(tensor, arrays[index])
                else:
                    tensor._value = arrays[index]
                tensor._step = results[index]._step if new_history else tensor._step
        for outsider, required in self._flag_writes:
            tensors[self._slots[outsider]].requires_grad = required
        for outsider, grad in self._grad_writes:
            tensors[self._slots[outsider]]._grad = None if grad is None else results[grad]
