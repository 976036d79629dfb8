"""Part of a trace, compiled, as an operation that eager code can differentiate through."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradatim.autodiff.planner import lower
from gradatim.backends.compiled import Compiled
from gradatim.core.context import Setting, grad_enabled, recorder
from gradatim.core.conversion import make_leaf
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.eager.engine import Pass
from gradatim.eager.walk import Walk, dense
from gradatim.ir import INPUT, Array, Graph, Node, placeholder, rebuild, toposort
from gradatim.tracing.trace import Trace

# Differentiating through a trace adds to it, which one thread at a time may do.
_reopening = threading.RLock()


class Executable(Rule):
    """Computes `results`, which are local tensors of `trace`.

    `leaves` are the local steps that stand for tensors outside. A backward step is traced from
    the same tape and compiled in turn, so hooks and `PyLayer`s inside keep their meaning.
    """

    def __init__(
        self,
        trace: Trace,
        results: Sequence[Tensor],
        leaves: Sequence[Step],
        compile: Callable[[Graph], Compiled],
    ) -> None:
        self.name = f"the compiled function {trace.name}"
        self._trace = trace
        self._results = [result._alias() for result in results]
        self._leaves = leaves
        self._compile = compile
        self._types = [result._type for result in results]
        self._backwards: dict[Any, tuple[Executable, Node, list[Step]]] = {}
        outputs, notes = lower(rebuild([r._value for r in results], known=trace.overwritten()))
        self.notes = [*trace.notes, *notes]
        inputs = sorted((n for n in toposort(outputs) if n.op is INPUT), key=lambda n: n.serial)
        self.graph = Graph(tuple(inputs), tuple(outputs))
        self._reached = [self._leaves_behind(result) for result in results]
        self.differentiable = any(self._reached)

    def _leaves_behind(self, result: Tensor) -> set[Step]:
        if result._step is None or not self._leaves:
            return set()
        return set(Walk([result._step], self._leaves).targets)

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self._compile(self.graph)

    def __call__(
        self, values: Mapping[Node, Array], parents: Sequence[Step | None]
    ) -> list[Tensor]:
        """Run on the `values` of inputs. `parents` has the step outside for each of the leaves."""
        arrays = self.compiled.run(*map(values.__getitem__, self.graph.inputs))
        results = list(map(wrap, arrays, self._types))
        if self.differentiable and grad_enabled.get():
            self._attach(results, values, parents)
        return results

    def _attach(self, results: list[Tensor], values: Any, parents: Sequence[Step | None]) -> None:
        # One step for each result, so that each depends on just the leaves that it reaches.
        for index, reached in enumerate(self._reached):
            if reached:
                behind = [
                    s if leaf in reached else None
                    for leaf, s in zip(self._leaves, parents, strict=True)
                ]
                if any(behind):
                    results[index]._step = Step(self, behind, (index, values), self._types[index])

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        index, values = step.saved
        with _reopening:
            if (index, wanted) not in self._backwards:
                self._backwards[index, wanted] = self._trace_backward(index, wanted)
        function, seed_input, reached = self._backwards[index, wanted]
        seed = dense(cotangent, step.type)
        values = {**self._present_values(), **values, seed_input: seed._value}
        gradients = dict(zip(reached, function(values, [*step.parents, seed._step]), strict=True))
        return [gradients.get(leaf) for leaf in self._leaves]

    def _present_values(self) -> dict[Node, Array]:
        """Return the inputs that a hook or a `PyLayer` may have reached only on the way back."""
        trace = self._trace
        values = {o.input: o.tensor._value for o in trace.outsiders if o.tensor is not None}
        return values | {held.input: held.array for held in trace.arrays}

    def _trace_backward(self, index: int, wanted: tuple[bool, ...]) -> Any:
        result, seed_input = self._results[index], placeholder(self._types[index])
        targets = [leaf for leaf, want in zip(self._leaves, wanted, strict=True) if want]
        with Setting(recorder, self._trace):
            seed = self._trace.adopt(seed_input)
            make_leaf(seed)
            assert seed._step is not None
            plan = Pass([result], [seed], targets, (), True, True, muted=self._leaves, repeat=True)
            gradients = plan.run(plan.walk())
        leaves = [*self._leaves, seed._step]
        function = Executable(self._trace, list(gradients.values()), leaves, self._compile)
        return function, seed_input, list(gradients)
