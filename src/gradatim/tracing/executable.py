"""Part of a trace, compiled, as an operation that eager code can differentiate through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.planner import lower
from gradatim.autodiff.requests import reversed_since
from gradatim.backends.compiled import Compiled
from gradatim.core.context import Setting, enable_grad, grad_enabled, recorder
from gradatim.core.conversion import make_leaf
from gradatim.core.dispatch import picker
from gradatim.core.tape import Masked, Rule, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.eager.engine import Pass
from gradatim.eager.walk import Walk, dense
from gradatim.ir import BOOL, INPUT, Array, Graph, Node, array_type, placeholder, rebuild, toposort
from gradatim.ir.collector import uncollected
from gradatim.ir.locks import Lock, cached_property
from gradatim.ops.comparison import where
from gradatim.tracing.earlier import Earlier
from gradatim.tracing.guards import Guards
from gradatim.tracing.search import Search
from gradatim.tracing.trace import Trace
from gradatim.tracing.usage import Usage

# Differentiating through a trace adds to it, which one thread at a time may do.
_reopening = Lock()


class _Backward(NamedTuple):
    function: Executable
    #: The leaves that it gives gradients for.
    reached: list[Step]
    #: On what its hooks and `PyLayer`s read.
    guards: Guards
    #: For the inputs that the forward call doesn't have, which those may have reached.
    suppliers: list[Callable[[], Array]]


class Executable(Rule):
    """Computes `results`, which are local tensors of `trace`.

    It is given a value for each of `inputs`. `leaves` are the local steps that stand for tensors
    outside. A backward step is traced from the same tape and compiled in turn, so hooks and
    `PyLayer`s inside keep their meaning. Such a step names its `seed`.
    """

    def __init__(
        self,
        trace: Trace,
        inputs: Sequence[Node],
        results: Sequence[Tensor],
        leaves: Sequence[Step],
        compile: Callable[[Graph], Compiled],
        seed: Node | None = None,
    ) -> None:
        self.name = f"the compiled function {trace.name}"
        self._trace = trace
        self._inputs = inputs
        self._results = [result._alias() for result in results]
        self._leaves = leaves
        self._compile = compile
        self.types = [result._type for result in results]
        self._backwards: dict[Any, _Backward] = {}
        outputs = [result._value for result in results]
        if trace.overwritten:
            outputs = rebuild(outputs, known=dict(trace.overwritten))
        outputs, notes = lower(reversed_since(outputs, seed) if seed else outputs)
        #: For each gradient that is zero outside a mask, the place of the mask among the outputs.
        self.masks: dict[int, int] = {}
        #: The gradients that are symbolic zeros: any other would be computed from the seed.
        self.zeros = {
            i for i, output in enumerate(outputs) if seed and p.uniform_value(output) == 0
        }
        for index, output in enumerate(list(outputs) if seed else ()):
            if output.op is p.where and p.uniform_value(output.args[2]) == 0:
                self.masks[index] = len(outputs)
                outputs.append(output.args[0])
        self.notes = [*trace.notes, *notes]
        used = sorted((n for n in toposort(outputs) if n.op is INPUT), key=lambda n: n.serial)
        self.graph = Graph(tuple(used), tuple(outputs))
        positions = {node: index for index, node in enumerate(inputs)}
        self._used = picker([positions[node] for node in used])
        self._reached = [self._leaves_behind(result) for result in results]
        self.differentiable = any(self._reached)

    def _leaves_behind(self, result: Tensor) -> list[bool]:
        """Return a flag for each leaf, or none if `result` depends on none."""
        if result._step is None or not self._leaves:
            return []
        targets = Walk([result._step], self._leaves).targets
        return [leaf in targets for leaf in self._leaves] if targets else []

    @cached_property
    def compiled(self) -> Compiled:
        return uncollected(lambda: self._compile(self.graph))

    def run(self, values: Sequence[Array]) -> Sequence[Array]:
        """Return the value of each result."""
        return self.compiled.run(*self._used(values))

    def start(self, values: Sequence[Any]) -> Sequence[Any]:
        """Return the value of each result, which stays on the backend's device if it has one."""
        run, _, resident = self.compiled
        return (resident.start if resident else run)(*self._used(values))

    def result(
        self, index: int, array: Array, values: Sequence[Array], parents: Sequence[Step | None]
    ) -> Tensor:
        """Return one result of a run on `values`, with its history.

        `parents` has the step outside for each leaf, or is empty if no history is kept. Each result
        gets a step of its own, so that it depends on just the leaves that it reaches.
        """
        type, reached = self.types[index], self._reached[index]
        if reached and parents:
            behind = [step if hit else None for hit, step in zip(reached, parents, strict=True)]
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
            if backward is None or backward.guards.changed():
                backward = self._backwards[key] = self._trace_backward(*key)
        seed, function = dense(cotangent, step.type), backward.function
        values = [*saved, seed._value, *masks, *[supply() for supply in backward.suppliers]]
        parents = [*step.parents, seed._step] if grad_enabled.get() else []
        arrays = function.run(values)
        gradients: dict[Step, Tensor | Masked] = {}
        for position, leaf in enumerate(backward.reached):
            if position in function.zeros:
                continue
            gradient = gradients[leaf] = function.result(
                position, arrays[position], values, parents
            )
            if position in function.masks:
                mask = arrays[function.masks[position]]
                gradients[leaf] = Masked(gradient, wrap(mask, array_type(mask.shape, BOOL)))
        return [gradients.get(leaf) for leaf in self._leaves]

    def _trace_backward(self, index: int, wanted: tuple[bool, ...], masked: bool) -> _Backward:
        trace, usage = self._trace, Usage()
        result, seed_input = self._results[index], placeholder(self.types[index])
        masks = [placeholder(array_type(result.shape, BOOL))] if masked else []
        targets = [leaf for leaf, want in zip(self._leaves, wanted, strict=True) if want]
        with Setting(recorder, trace), enable_grad(), trace.without_writes(), usage.recording():
            seed = trace.adopt(seed_input)
            make_leaf(seed)
            assert seed._step is not None
            if masked:
                result = where(trace.adopt(masks[0]), result, 0)
            plan = Pass([result], [seed], targets, (), True, True, muted=self._leaves, repeat=True)
            gradients = plan.run(plan.walk())
        guards = Guards(Search(usage, (), Earlier()), trace.settle_arrays())
        late = trace.present_values(set(self._inputs))
        function = Executable(
            trace,
            [*self._inputs, seed_input, *masks, *late],
            list(gradients.values()),
            [*self._leaves, seed._step],
            self._compile,
            seed_input,
        )
        return _Backward(function, list(gradients), guards, list(late.values()))
