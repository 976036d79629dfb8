"""Part of a trace, compiled, as an operation that eager code can differentiate through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim.autodiff.requests import reversed_since
from gradatim.backends.compiled import Compiled
from gradatim.core.context import Setting, enable_grad, grad_enabled, recorder, with_value
from gradatim.core.conversion import make_leaf
from gradatim.core.cotangents import Masked
from gradatim.core.tape import FREED, Rule, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.eager.engine import Pass
from gradatim.eager.opacity import runs_python
from gradatim.eager.walk import Walk, dense
from gradatim.guards.guard import Guard
from gradatim.guards.watcher import Watcher
from gradatim.ir import BOOL, Array, Graph, Node, array_type, placeholder
from gradatim.ir.locks import Lock, cached_property
from gradatim.ir.size_guards import SizeGuards
from gradatim.ir.sizes import guards_in_force, symbolic
from gradatim.ops.comparison import where
from gradatim.tracing.plans import Plan, Plans
from gradatim.tracing.sized_plans import SizedPlan
from gradatim.tracing.trace import Trace

# Differentiating through a trace adds to it, which one thread at a time may do.
_reopening = Lock()


class _Backward(NamedTuple):
    function: Executable
    #: The leaves that it gives gradients for.
    reached: list[Step]
    #: Checks what its hooks and `PyLayer`s read. Without a guard, it is traced for each pass.
    guard: Guard | None
    #: Give the values that only the hooks and `PyLayer`s read, and not the forward call.
    suppliers: list[Callable[[], Array]]


class _Tape:
    """Holds a trace for as long as a backward step may be traced from it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __del__(self) -> None:
        self.trace.release()


class Executable(Rule):
    """Computes `results`, which are local tensors of `trace`.

    It is given a value for each of `inputs`. `leaves` are the local steps that stand for tensors
    outside. A backward step is traced from the same tape and compiled in turn, so hooks and
    `PyLayer`s inside keep their meaning. Such a step names its `seed` and its `tape`.
    """

    def __init__(
        self,
        trace: Trace,
        inputs: Sequence[Node],
        results: Sequence[Tensor],
        leaves: Sequence[Step],
        compile: Callable[[Graph], Compiled],
        seed: Node | None = None,
        plans: Plans | None = None,
        tape: _Tape | None = None,
    ) -> None:
        self.name = f"the compiled function {trace.name}"
        self.types = [result._type for result in results]
        outputs = [result._value for result in results]
        outputs = reversed_since(outputs, seed) if seed else outputs
        #: Whether its sizes are symbols, which each run reads from the shapes of its values.
        self.is_general = any(symbolic(input.shape) for input in inputs)
        self._plan: Plan | SizedPlan
        self._constants: list[Array] = []
        if self.is_general:
            self._plan = SizedPlan(outputs, inputs, compile, seed is not None)
        elif plans:
            self._plan, self._constants = plans.get(outputs, inputs, compile)
        else:
            self._plan = Plan(outputs, inputs, compile, seed is not None)
        self.graph = self._plan.graph
        self.notes = [*trace.notes, *self._plan.notes]
        self._used: Callable[[Sequence[Any]], Sequence[Any]] = self._plan.used

        walks = [Walk([y._step] if y._step and leaves else [], leaves) for y in results]
        #: For each result, a flag for each leaf, or none if it depends on none.
        self._reached = [
            [x in walk.targets for x in leaves] if walk.targets else [] for walk in walks
        ]
        #: Whether every pass from it would meet values that the function's own pass has freed.
        self._freed = [not seed and _is_spent(walk, trace) for walk in walks]
        self._spent = Rule()
        self._spent.name = self.name
        live = [
            walk
            for walk, freed in zip(walks, self._freed, strict=True)
            if walk.targets and not freed
        ]
        self.has_history, self.differentiable = any(self._reached), bool(live)
        self.runs_python = any(runs_python(walk, trace, leaves) for walk in live)
        if live:
            self._tape, self._inputs, self._leaves = tape or _Tape(trace), inputs, leaves
            self._results = [result._alias() for result in results]
            self._compile = compile
            self._backwards: dict[Any, _Backward] = {}

    @cached_property
    def compiled(self) -> Compiled:
        return self._plan.compiled

    def run(self, values: Sequence[Array]) -> Sequence[Array]:
        """Return the value of each result."""
        return self.compiled.run(*self.arguments(values))

    def arguments(self, values: Sequence[Array]) -> Sequence[Array]:
        """Return the values that `graph` takes, given one for each input."""
        return self._used([*values, *self._constants])

    def start(self, values: Sequence[Any]) -> Sequence[Any]:
        """Return the value of each result, which stays on the backend's device if it has one."""
        run, _, resident = self.compiled
        values = [*values, *self._constants] if self._constants else values
        return (resident.start if resident else run)(*self._used(values))

    def result(
        self, index: int, array: Array, values: Sequence[Array], parents: Sequence[Step | None]
    ) -> Tensor:
        """Return one result of a run on `values`, with its history.

        `parents` has the step outside for each leaf, or is empty if no history is kept. Each result
        gets a step of its own, so that it depends on just the leaves that it reaches.
        """
        type, reached = self.types[index], self._reached[index]
        if self.is_general:
            type = array_type(array.shape, type.dtype)
        if reached and parents:
            behind = [step if hit else None for hit, step in zip(reached, parents, strict=True)]
            if self._freed[index] and any(behind):
                return wrap(array, type, Step(self._spent, behind, FREED, type))
            if any(behind):
                return wrap(array, type, Step(self, behind, (index, values), type))
        return wrap(array, type)

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        if recorder.get() is not None:
            raise RuntimeError(
                f"A traced gradient can't pass through an earlier call of {self.name}. Call it "
                "inside the function that is traced."
            )
        index, saved = step.saved
        masks = [cotangent.mask._value] if isinstance(cotangent, Masked) else []
        key = (index, wanted, bool(masks))
        with _reopening.held:
            backward = self._backwards.get(key)
            if backward is None or not backward.guard or type(backward.guard(None, ())) is str:
                # The forward trace's guards cover all that a request asks about sizes.
                guards = SizeGuards() if self.is_general else None
                backward = with_value(guards_in_force, guards, self._trace_backward, *key)
                self._backwards[key] = backward
        seed, function = dense(cotangent, step.type), backward.function
        values = [*saved, seed._value, *masks, *[supply() for supply in backward.suppliers]]
        parents = [*step.parents, seed._step] if grad_enabled.get() else []
        arrays, plan = function.run(values), function._plan.for_arrays(values)
        gradients: dict[Step, Tensor | Masked] = {}
        for position, leaf in enumerate(backward.reached):
            if position in plan.zeros:
                continue
            gradient = gradients[leaf] = function.result(
                position, arrays[position], values, parents
            )
            if position in plan.masks:
                mask = arrays[plan.masks[position]]
                gradients[leaf] = Masked(gradient, wrap(mask, array_type(mask.shape, BOOL)))
        return [gradients.get(leaf) for leaf in self._leaves]

    def _trace_backward(self, index: int, wanted: tuple[bool, ...], masked: bool) -> _Backward:
        trace, watcher = self._tape.trace, Watcher(adopts=True)
        result, seed_input = self._results[index], placeholder(self.types[index])
        masks = [placeholder(array_type(result.shape, BOOL))] if masked else []
        targets = [leaf for leaf, want in zip(self._leaves, wanted, strict=True) if want]
        trace.forget_arrays()
        with Setting(recorder, trace), enable_grad(), trace.without_writes():
            seed = trace.adopt(seed_input)
            make_leaf(seed)
            assert seed._step is not None
            if masked:
                result = where(trace.adopt(masks[0]), result, 0)
            plan = Pass([result], [seed], targets, (), True, True, muted=self._leaves, repeat=True)
            gradients = watcher.run(lambda: plan.run(plan.walk()))
        reads, late = watcher.reads, trace.present_values(set(self._inputs))
        for held in trace.arrays:
            array = held.array if reads.is_refillable(held.array) else held.snapshot
            late[held.input] = functools.partial(np.array, array, held.input.dtype)
        # The values that it reads on each pass are those of these very objects.
        reads.pin_all()
        guard = reads.guard(()) if watcher.is_sure() and not reads.writes() else None
        function = Executable(
            trace,
            [*self._inputs, seed_input, *masks, *late],
            list(gradients.values()),
            [*self._leaves, seed._step],
            self._compile,
            seed_input,
            tape=self._tape,
        )
        return _Backward(function, list(gradients), guard, list(late.values()))


def _is_spent(walk: Walk, trace: Trace) -> bool:
    spent = [step for step, wanted in walk.order.items() if wanted and step in trace.spent]
    return bool(spent) and len(Walk(spent, walk.targets).targets) == len(walk.targets)
