"""Part of a subtrace, as one operation of the surroundings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gradatim.autodiff.batching import batch
from gradatim.autodiff.directional import along_a_line
from gradatim.core.anomalies import rejecting_kinks
from gradatim.core.context import enable_grad, grad_enabled, no_grad, recorder
from gradatim.core.conversion import taped_node
from gradatim.core.cotangents import Masked
from gradatim.core.dispatch import Specialization, apply
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor
from gradatim.eager.engine import Pass, depending_on
from gradatim.eager.opacity import shows_more_than_the_graph
from gradatim.eager.walk import Walk
from gradatim.func.cotangents import carries_cotangent, check_history
from gradatim.func.plans import plan_for
from gradatim.func.steps import RunsUsersRule, attach
from gradatim.func.subtrace import Input, Subtrace
from gradatim.ir import Node, toposort
from gradatim.ops.comparison import where

Given: TypeAlias = Mapping[Input, Tensor]


class Staged:
    """Computes `results`, which are local tensors of `trace`, with their gradients planned.

    It can run anywhere, and runs none of the user's Python. Its derivatives come from its graph,
    unless it is `opaque`: then they are traced from its tape, so that custom rules still count.
    """

    def __init__(self, trace: Subtrace, results: Sequence[Tensor]) -> None:
        self.trace = trace
        self.results = [result._alias() for result in results]
        self._leaves = leaves = {input.step: input for input in trace.inputs.values() if input.step}
        walk = Walk([r._step for r in results if r._step], leaves)
        #: For each result, the leaves that it has a gradient for.
        self._reached = walk.targets_of(r._step for r in results)
        tracked = {leaves[step] for step in walk.targets}
        for input in trace.written:
            if input in tracked:
                raise RuntimeError(
                    f"{trace.name}: the function updates a parameter ({input.node.type}) from "
                    "outside, and returns a value that has a gradient for it. Detach that value."
                )
        self.opaque = shows_more_than_the_graph(walk, trace)
        nodes = [taped_node(r) for r in results]
        inputs = list(trace.inputs.values())
        self._plan = plan = plan_for(trace.name, nodes, inputs, tracked)
        if parent := recorder.get():
            parent.notes += [*trace.notes, *plan.notes]
        self.inputs = [inputs[index] for index in plan.kept]
        self.graph = plan.graph
        #: What stands for each input in the graph, which an earlier call may have recorded.
        self.nodes = dict(zip(self.inputs, plan.graph.inputs, strict=True))

    def __call__(self, given: Given | None = None, size: int | None = None) -> list[Tensor]:
        """Run with the `given` values in place of the recorded ones, on `size` examples if any."""
        values = self._values(given or {})
        flags = [input.batched for input in self.inputs]
        function = self._plan.function(
            size, lambda: self.graph if size is None else batch(self.graph, flags, size)
        )
        if not self.opaque:
            return self._apply(function, values, [])
        with no_grad():
            results = rejecting_kinks(lambda: apply(function, list(values.values())))
        parents = [value._step if input.step else None for input, value in values.items()]
        if grad_enabled.get() and any(parents):
            tracked = {index: results[index] for index, found in enumerate(self._reached) if found}
            attach(_Retraced(self, size), parents, values, tracked)
        return results

    def along(self, velocities: Given, order: int) -> list[Tensor]:
        """Return the results, then their derivatives of each order. It must not be opaque."""
        moving = [input for input in self.inputs if input in velocities]
        nodes = [self.nodes[input] for input in moving]
        function = self._plan.function(
            (order, *nodes), lambda: along_a_line(self.graph, nodes, order)
        )
        return self._apply(function, self._values({}), [velocities[i] for i in moving])

    def varies(self, index: int) -> bool:
        """Whether a result differs between examples."""
        read: set[Node] = set(toposort([self.graph.outputs[index]]))
        return any(input.batched and node in read for input, node in self.nodes.items())

    def _values(self, given: Given) -> dict[Input, Tensor]:
        return {input: given.get(input, input.outer)._local()._alias() for input in self.inputs}

    def _apply(self, function: Specialization, values: Given, extra: list[Tensor]) -> list[Tensor]:
        args = [*values.values(), *extra]
        results = rejecting_kinks(lambda: apply(function, args)) if self.results else []
        count = len(self.results)
        return [self.linked(y, index % count, values) for index, y in enumerate(results)]

    def linked(self, y: Tensor, index: int, values: Given) -> Tensor:
        """Return `y`, a result or a derivative of it, with a history for all that result reads.

        As with `gd.grad`, a derivative that has become constant then still has a gradient.
        """
        if not grad_enabled.get() or not y._type.inexact:
            return y
        steps = [s for leaf in self._reached[index] if (s := values[self._leaves[leaf]]._step)]
        return depending_on(y, steps) if steps else y


def apply_writes(trace: Subtrace) -> None:
    """Give the tensors that a recorded function wrote to their new values, as running it would."""
    if not trace.writes:
        return
    staged = Staged(trace, [local for _, local in trace.writes])
    for index, (_, local) in enumerate(trace.writes):
        if staged.varies(index):
            raise trace.refusal(
                local,
                "a value that differs between examples. Return the value instead. For BatchNorm, "
                "call eval() or pass track_running_stats=False",
            )
    with no_grad():
        for (outer, _), value in zip(trace.writes, staged(), strict=True):
            outer.copy_(value)


class _Retraced(RunsUsersRule):
    """The backward step of an opaque `Staged`: a pass over its tape, staged in turn."""

    def __init__(self, staged: Staged, size: int | None) -> None:
        self.name = staged.trace.name
        self._staged = staged
        self._size = size

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        staged, trace, batched = self._staged, self._staged.trace, self._size is not None
        targets = {
            i.step: i for i, want in zip(staged.inputs, wanted, strict=True) if want and i.step
        }
        leaves = [input.step for input in trace.inputs.values() if input.step]

        def take(outer: Tensor) -> Tensor:
            input, local = trace.take(outer, outer._step is not None, batched)
            if carries_cotangent(outer):
                trace.cotangents.append(input.node)
            return local

        trace.cotangents = []
        with trace.recording(), enable_grad():
            outputs, seeds = [], []
            for index, seed in cotangent.items():
                output = staged.results[index]
                if isinstance(seed, Masked):
                    output, seed = where(take(seed.mask), output, 0), seed.value
                outputs.append(output)
                seeds.append(take(seed))
            plan = Pass(outputs, seeds, list(targets), (), True, True, muted=leaves, repeat=True)
            found = plan.run(plan.walk())
        check_history(trace, list(found.values()))
        results = Staged(trace, list(found.values()))(step.saved, self._size)
        gradients = {targets[leaf]: result for leaf, result in zip(found, results, strict=True)}
        return [
            gradients[i].sum(axis=0)
            if i in gradients and batched and not i.batched
            else gradients.get(i)
            for i in staged.inputs
        ]
