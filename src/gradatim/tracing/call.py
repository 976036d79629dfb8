"""One traced version of a function: when it serves a call, and how the call's values go in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradatim.backends.compiled import Compiled
from gradatim.core import dtypes
from gradatim.core.context import Setting, grad_enabled, recorder
from gradatim.core.floats import TracedFloat
from gradatim.core.interrupts import completely
from gradatim.core.tensor import Tensor, outlived, wrap
from gradatim.ir import Graph, Node, array_type, placeholder
from gradatim.tracing.draws import Draws, DrawsNumbers
from gradatim.tracing.earlier import Earlier
from gradatim.tracing.effects import ARRAYS, SCALARS, Effects
from gradatim.tracing.executable import Executable
from gradatim.tracing.guards import Guards
from gradatim.tracing.reach import reachable
from gradatim.tracing.rebinding import warn_of
from gradatim.tracing.refusals import check_history
from gradatim.tracing.resident import on_device, settle
from gradatim.tracing.search import Search
from gradatim.tracing.trace import Outsider, Trace
from gradatim.tracing.usage import Usage
from gradatim.tracing.views import Sharing


def state_of(tensor: Tensor) -> Hashable:
    """Return all that a trace assumes about a tensor."""
    step = tensor._step
    if step is None:
        if tensor._home is not None:
            raise outlived(tensor)
        return tensor._type
    return tensor._type, step.rule is None, *(step.notes.hooks if step.notes else ())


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
        self._effects, self._guards = self._record(function, leaves, roots)
        self._sharing = Sharing(trace, self._effects.outsiders, self._positions, state_of)
        trace.forget_arguments()

        outsiders, positions = self._effects.outsiders, self._positions
        self._captured = [o.tensor for o in outsiders if o.tensor is not None]
        self._argument_positions = [
            positions[o] for o in outsiders if o in positions and not o.captured
        ]
        self._tracked = {slot: o.step for slot, o in enumerate(outsiders) if o.step}
        self._grad_inputs = {s: o.grad_input for s, o in enumerate(outsiders) if o.grad_input}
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
        results, leaf_steps = list(self._effects.results), list(self._tracked.values())
        self.executable = Executable(trace, inputs, results, leaf_steps, compile)

        self._had_grads = {s: o.had_grad for s, o in enumerate(outsiders) if o.had_grad is not None}
        self._captured_states = list(map(state_of, self._captured))
        self._remember_steps()
        self._captured_at = {id(o.tensor): positions.get(o) for o in outsiders if o.captured}
        self._pinned = [(i, o.tensor) for o, i in positions.items() if o.captured]
        steps = [tensor._step for tensor in self._tensors(leaves)]
        #: Whether a gradient that the function takes may run through history from before the call.
        self._may_leave = bool(trace.asked) and any(step.rule for step in steps if step)
        #: Whether `check` can raise.
        self.may_refuse = self._may_leave

    def _record(
        self, function: Callable[[list[Any]], Any], leaves: Sequence[Any], roots: Sequence[Any]
    ) -> tuple[Effects, Guards]:
        trace, objects = self._trace, reachable(roots)
        draws, earlier, usage = Draws(objects), Earlier(objects), Usage()
        with Setting(recorder, trace):
            local = [self._admit(position, leaf) for position, leaf in enumerate(leaves)]
            try:
                with usage.recording():
                    returned = function(local)
            except ValueError:
                # An input looks unused when the path to it lies outside the trace.
                reached = [(o.step, o.tensor) for o in trace.outsiders]
                check_history(trace, {step: x._step for step, x in reached if x is not None})
                raise
            effects = Effects(trace, returned, self._positions)
        if draws.from_global():
            raise RuntimeError(
                str(DrawsNumbers(trace.name, "NumPy's or Python's global generator"))
            )
        if draws.from_object() or usage.took_entropy:
            raise DrawsNumbers(trace.name, "a random generator of NumPy's or Python's")
        search = Search(usage, [*roots, *trace.holders], earlier)
        warn_of(trace.name, search.rebindings, [outsider.tensor for outsider in trace.outsiders])
        return effects, Guards(search, trace.settle_arrays())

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

    def _remember_steps(self) -> None:
        """Prepare the quick check, which holds while captured tensors are leaves without hooks."""
        steps = [tensor._step for tensor in self._captured]
        self._hooks = [step.noted().hooks for step in steps if step and not step.rule]
        plain = not any(self._hooks) and not any(step.rule for step in steps if step)
        self._steps = steps if plain else None

    def _reached(self, leaves: Sequence[Any]) -> list[Tensor]:
        """Return the tensors that the function itself reaches, in their slots."""
        tensors = self._captured.copy()
        for position in self._argument_positions:
            tensors.append(leaves[position])
        return tensors

    def _tensors(self, leaves: Sequence[Any]) -> list[Tensor]:
        """Return the tensor in each slot."""
        tensors = self._reached(leaves)
        return self._sharing.with_bases(tensors) if self._sharing.links else tensors

    def changed(self, leaves: Sequence[Any]) -> str | None:
        """Return what makes this trace wrong for a call with these leaves, if anything does."""
        if self._captured:
            if [tensor._step for tensor in self._captured] != self._steps or any(self._hooks):
                if list(map(state_of, self._captured)) != self._captured_states:
                    return "stop_gradient or the hooks of a tensor that it reaches"
                self._remember_steps()
            if self._positions and not self._shares_as_traced(leaves):
                return "which arguments are tensors that it also reaches otherwise"
        if self._sharing.may_change and not self._sharing.holds(self._reached(leaves)):
            return "which of its tensors are views, and of what"
        if self._had_grads:
            tensors = self._tensors(leaves)
            for slot, had_grad in self._had_grads.items():
                if (tensors[slot]._grad is not None) != had_grad:
                    return "whether a tensor has a .grad"
        for held in self._arrays:
            if not held.keeps_its_type():
                return "the shape of an array that it reaches"
        return self._guards.changed()

    def _shares_as_traced(self, leaves: Sequence[Any]) -> bool:
        for position in self._positions.values():
            if self._captured_at.get(id(leaves[position]), position) != position:
                return False
        return not self._pinned or all(leaves[i] is tensor for i, tensor in self._pinned)

    def check(self, leaves: Sequence[Any]) -> None:
        """Raise `Refusal` if this call needs more than the trace has."""
        tensors = self._tensors(leaves)
        if self._may_leave:
            outer = {step: tensors[slot]._step for slot, step in self._tracked.items()}
            check_history(self._trace, outer)

    def run(self, leaves: Sequence[Any]) -> Any:
        """Return what the function returns for these leaves, and apply its updates."""
        executable, effects, tensors = self.executable, self._effects, self._tensors(leaves)
        resident = executable.compiled.resident
        if resident:
            values: list[Any] = [on_device(tensor, resident.hold) for tensor in tensors]
        else:
            values = [tensor._value for tensor in tensors]
        taped = executable.differentiable and grad_enabled.get()
        # What is saved for a backward step must not change with the user's arrays.
        convert: Any = np.array if taped else np.asarray
        for position, dtype in self._array_dtypes:
            values.append(convert(leaves[position], dtype))
        for held in self._arrays:
            values.append(convert(held.array, held.input.type.dtype))
        for slot in self._grad_inputs:
            grad: Any = tensors[slot]._grad
            values.append(on_device(grad, resident.hold) if resident else grad._value)
        for supply in self._suppliers:
            values.append(supply())
        arrays = executable.start(values)

        parents = [tensors[slot]._step for slot in self._tracked] if taped else None
        results = {}
        for index in effects.wrapped:
            array = arrays[index]
            if parents:
                results[index] = executable.result(index, array, values, parents)
            else:
                results[index] = wrap(array, executable.types[index])
            if resident:
                settle(results[index], array)
        if effects.writes:
            completely(effects.write, tensors, arrays, results, bool(resident))
        return effects.returned(tensors, results)
