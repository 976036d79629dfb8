"""One traced version of a function: how a call's arguments and state go in, and come out."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradatim.backends.compiled import Compiled
from gradatim.core import dtypes
from gradatim.core.context import Setting, grad_enabled, recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, TracedFloat, outlived
from gradatim.eager.walk import Walk
from gradatim.ir import Array, Graph, Node, array_type, placeholder
from gradatim.tracing.executable import Executable
from gradatim.tracing.guards import Guards, noting_calls
from gradatim.tracing.trace import Outsider, Trace
from gradatim.tracing.trees import flatten

ARRAYS = (np.ndarray, np.floating)


def state_of(tensor: Tensor) -> Hashable:
    """Return all that a trace assumes about a tensor."""
    step = tensor._step
    if step is None:
        if tensor._home is not None:
            raise outlived(tensor)
        return tensor._type
    return tensor._type, step.rule is None, *(step.notes.hooks if step.notes else ())


def _global_random_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), repr(
        {**state, "state": [np.asarray(v).tobytes() for v in state["state"].values()]}
    )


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
        before = _global_random_state()
        with Setting(recorder, trace):
            local = [self._admit(position, leaf) for position, leaf in enumerate(leaves)]
            with noting_calls() as called:
                returned = function(local)
            self._returned, self._structure = flatten(returned)
            results = self._plan_results()
        if _global_random_state() != before:
            raise RuntimeError(
                f"{name} draws from NumPy's or Python's global generator, so every compiled call "
                "would reuse the numbers of the first. Use gd.random, or pass them as arguments."
            )
        self._outsiders = list(trace.outsiders)
        self._arrays = [held for held in trace.arrays if held.unchanged()]
        self._suppliers = list(trace.suppliers.items())
        self._tracked = [outsider for outsider in self._outsiders if outsider.step]
        leaf_steps = [outsider.step for outsider in self._tracked if outsider.step]
        self.executable = Executable(trace, results, leaf_steps, compile)

        read = {id(h.array if h.array.base is None else h.array.base) for h in self._arrays}
        self._guards = Guards(called, [*roots, *trace.holders], read)
        trace.forget_arguments()
        self._captured = [o.tensor for o in self._outsiders if o.tensor is not None]
        self._captured_states = list(map(state_of, self._captured))
        self._captured_at = {
            id(o.tensor): self._positions.get(o) for o in self._outsiders if o.tensor is not None
        }
        self._pinned = [(i, o.tensor) for o, i in self._positions.items() if o.captured]
        self._grads_read = [o for o in self._outsiders if o.had_grad is not None]
        self._has_history = any(self._has_own_history(o, leaves) for o in self._tracked)

    def _has_own_history(self, outsider: Outsider, leaves: Sequence[Any]) -> bool:
        step = self._tensor(outsider, leaves)._step
        return step is not None and step.rule is not None

    def _admit(self, position: int, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            outsider = self._trace.admit(leaf)
            self._positions.setdefault(outsider, position)
            return outsider.local
        if not isinstance(leaf, (*ARRAYS, float)):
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
            if isinstance(leaf, (Tensor, *ARRAYS, float)):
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
        if list(map(state_of, self._captured)) != self._captured_states:
            return "stop_gradient or the hooks of a tensor that it reaches"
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
            if held.array.shape != held.snapshot.shape or held.array.dtype != held.snapshot.dtype:
                return "the shape of an array that it reaches"
        return self._guards.changed()

    def leaves_the_trace(self, leaves: Sequence[Any]) -> bool:
        """Whether a gradient that the function takes runs through history from before the call."""
        if not self._has_history or not self._trace.asked:
            return False
        outer: dict[Any, Any] = {o.step: self._tensor(o, leaves)._step for o in self._tracked}
        asked = [step for local, step in outer.items() if local in self._trace.asked]
        computed: dict[Any, Step] = {local: step for local, step in outer.items() if step.rule}
        behind = [parent for step in computed.values() for parent in step.parents if parent]
        return not self._trace.swept.isdisjoint(computed) or bool(
            asked and Walk(behind, asked).targets
        )

    def __call__(self, leaves: Sequence[Any]) -> Any:
        tensors: dict[Outsider, Any] = {
            o: leaves[self._positions[o]] if o.tensor is None else o.tensor for o in self._outsiders
        }
        values: dict[Node, Array] = {o.input: tensor._value for o, tensor in tensors.items()}
        # What is saved for a backward step must not change with the user's arrays.
        copy = True if self.executable.differentiable and grad_enabled.get() else None
        for position, node in self._array_inputs:
            values[node] = np.array(leaves[position], node.type.dtype, copy=copy)
        for held in self._arrays:
            values[held.input] = np.array(held.array, held.input.dtype, copy=copy)
        for outsider in self._grads_read:
            if outsider.grad_input:
                values[outsider.grad_input] = tensors[outsider]._grad._value
        for node, supply in self._suppliers:
            values[node] = supply()
        results = self.executable(values, [tensors[outsider]._step for outsider in self._tracked])

        for outsider, index, new_history in self._writes:
            tensors[outsider]._value = results[index]._value
            if new_history:
                tensors[outsider]._step = results[index]._step
        for outsider, required in self._flag_writes:
            tensors[outsider].requires_grad = required
        for outsider, grad in self._grad_writes:
            tensors[outsider]._grad = None if grad is None else results[grad]
        returned = self._returned.copy()
        for position, index in self._computed:
            returned[position] = results[index]
        for position, outsider in self._passed:
            returned[position] = tensors[outsider]
        return self._structure.unflatten(returned)
