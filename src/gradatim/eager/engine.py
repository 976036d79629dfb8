"""One backward pass: run it on the tape, or in a trace leave it to the planner."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from gradatim import primitives as p
from gradatim.autodiff.requests import Request
from gradatim.core.anomalies import rejecting_kinks
from gradatim.core.context import grad_enabled, recorder, user_line, with_value
from gradatim.core.conversion import make_result, taped_node
from gradatim.core.dispatch import watching
from gradatim.core.recorder import Recorder
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor
from gradatim.eager.opacity import runs_python
from gradatim.eager.walk import Walk, freed_error, release, run_hooks
from gradatim.ir.graph import BUNDLE
from gradatim.ir.limits import check_order, check_taped
from gradatim.ops.arithmetic import positive


@dataclass(frozen=True)
class Pass:
    """The gradients of `outputs`, weighted by `seeds`, for `targets`. All are local."""

    outputs: Sequence[Tensor]
    seeds: Sequence[Tensor]
    targets: Collection[Step] | None
    cuts: Collection[Step] = ()
    retain_graph: bool = False
    create_graph: bool = False
    #: Steps whose hooks someone else runs.
    muted: Collection[Step] = ()
    #: Whether this repeats what a trace has done, and so ignores what has been freed since.
    repeat: bool = False

    def roots(self) -> list[Step]:
        return [output._step for output in self.outputs if output._step]

    def sources(self) -> list[Step]:
        """Return the steps that a gradient with a graph counts as depending on."""
        return [tensor._step for tensor in (*self.outputs, *self.seeds) if tensor._step]

    def walk(self) -> Walk:
        return Walk(self.roots(), self.targets, self.cuts)

    def run(self, walk: Walk) -> dict[Step, Tensor]:
        """Return the gradient for each target of `walk`."""
        return with_value(grad_enabled, self.create_graph, self._run, walk)

    def _run(self, walk: Walk) -> dict[Step, Tensor]:
        order = _order_of(walk) if self.create_graph else 0
        check_order("grad", order)
        current = recorder.get()
        if current:
            if not current.prefers_tape(walk.order) and not runs_python(walk, current, self.muted):
                return _request(self, walk, current, order)
            reason = "a hook or a PyLayer lies on its path"
            current.notes.append(f"grad at {user_line()}: reverse mode, because {reason}")
            walk = _unfolded(self, walk, past=False)
        if self.create_graph:
            check_taped(len(walk.order))
        return _on_the_tape(self, walk, self.muted, order)


def _order_of(walk: Walk) -> int:
    """Return one more than the highest order among the earlier gradients on the way."""
    highest = 0
    for step, wanted in walk.order.items():
        if wanted and step.rule is DEPENDS_ON:
            highest = max(highest, step.saved)
        elif wanted and type(step.rule) is _Requested:
            highest = max(highest, step.rule.order)
    return highest + 1


def _on_the_tape(plan: Pass, walk: Walk, muted: Collection[Step], order: int) -> dict[Step, Tensor]:
    pairs = zip(plan.outputs, plan.seeds, strict=True)
    seeds = [(output._step, seed) for output, seed in pairs if output._step]
    gradients = walk.run(seeds, muted) if watching.get() is None else _watched(walk, seeds, muted)
    _check_unspent(plan, walk.used)
    if not plan.retain_graph:
        release(walk.used)
    if not plan.create_graph:
        return {step: gradient.detach() for step, gradient in gradients.items()}
    sources = plan.sources()
    return {step: depending_on(gradient, sources, order) for step, gradient in gradients.items()}


def _watched(
    walk: Walk, seeds: Sequence[tuple[Step, Tensor]], muted: Collection[Step]
) -> dict[Step, Tensor]:
    targets = [step for step in reversed(walk.order) if step in walk.targets]

    def run(muted: Collection[Step] = muted) -> list[Tensor]:
        gradients = walk.run(seeds, muted)
        return [gradients[step] for step in targets]

    hooked = any(step.notes and step.notes.hooks and step not in muted for step in walk.order)
    found = rejecting_kinks(run, (lambda: run(walk.order)) if hooked else None)
    return dict(zip(targets, found, strict=True))


def _check_unspent(plan: Pass, used: Sequence[Step]) -> None:
    current = recorder.get()
    if current and not plan.repeat:
        for step in used:
            if step in current.spent:
                raise freed_error(step)


class _DependsOn(Rule):
    """A gradient counts as depending on all that its outputs and seeds do, if only by a zero.

    The step saves the gradient's order.
    """

    consumable = False

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        return (cotangent,)


DEPENDS_ON = _DependsOn()


def depending_on(gradient: Tensor, roots: Sequence[Step], order: int = 0) -> Tensor:
    home = gradient._home
    result = positive(gradient) if home else gradient._alias()
    result._step = Step(DEPENDS_ON, (result._step, *roots), order, result._type)
    if home:
        home.bind(result._step, result._value)
    return result


class _Requested(Rule):
    """Gradients that the planner will work out. The step saves the pass that asked for them."""

    name = "a gradient"

    def __init__(self, consumable: bool, order: int) -> None:
        self.consumable, self.order = consumable, order

    def reads(self, step: Step) -> Sequence[Step | None]:
        return step.parents


class _Replayed(Rule):
    """Requested gradients that have since been computed on the tape, as its parents."""

    name = "a gradient"
    consumable = False

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        return [cotangent.get(index) for index in range(len(step.parents))]


_REPLAYED = _Replayed()


def _request(plan: Pass, walk: Walk, current: Recorder, order: int) -> dict[Step, Tensor]:
    used = _certainly_used(plan, walk)
    _check_unspent(plan, used)
    versions = [current.nodes_of(step) for step in walk.targets]
    request = Request(
        list(map(taped_node, plan.outputs)),
        list(map(taped_node, plan.seeds)),
        [node for nodes in versions for node in nodes],
        [node for step in walk.cuts for node in current.nodes_of(step)],
    )
    results = iter(request.record(user_line(), plan.create_graph))
    asked = replace(
        plan,
        outputs=[output._alias() for output in plan.outputs],
        seeds=[seed._alias() for seed in plan.seeds],
        targets=list(walk.targets),
        cuts=walk.cuts,
        repeat=True,
        retain_graph=True,
    )
    # The gradients depend on what the rules read, even if the outputs are cut off later.
    running = [step for step, wanted in walk.order.items() if wanted]
    read = [p for step in running if step.rule for p in step.rule.reads(step)]
    parents = dict.fromkeys([*[t._step for t in (*plan.outputs, *plan.seeds)], *read])
    # Eagerly, the gradient of a linear function is a constant: it saves nothing to be freed.
    saves = any(step.rule and any(step.rule.reads(step)) for step in used)
    call = Step(_Requested(saves, order), list(parents), asked, BUNDLE)
    gradients = {}
    for index, (step, nodes) in enumerate(zip(walk.targets, versions, strict=True)):
        gradient = current.adopt(reduce(p.add, [next(results) for _ in nodes]))
        gradients[step] = make_result(gradient, call, index) if plan.create_graph else gradient
    hooked = [s for s in reversed(gradients) if s.notes and s.notes.hooks and s not in plan.muted]
    varying = _with_varying_cotangents(plan, walk) if hooked else set()
    for step in hooked:
        # Eagerly, what a hook computes from a constant is on no tape, so no pass frees it.
        gradient = run_hooks(step, gradients[step] if step in varying else gradients[step].detach())
        gradients[step] = (
            depending_on(gradient, plan.sources()) if plan.create_graph else gradient.detach()
        )
    if not plan.retain_graph:
        release(used)
    return gradients


def _with_varying_cotangents(plan: Pass, walk: Walk) -> set[Step | None]:
    """Return the steps whose cotangents may have a history."""
    varying = {y._step for y, seed in zip(plan.outputs, plan.seeds, strict=True) if seed._step}
    for step, wanted in reversed(walk.order.items()):
        if wanted and step.rule and (step in varying or any(step.rule.reads(step))):
            varying.update(step.parents)
    return varying


def _certainly_used(plan: Pass, walk: Walk) -> list[Step]:
    """Return the steps that this pass would run eagerly, as far as is known without running it."""
    reached: set[Step | None] = set(plan.roots())
    used = []
    for step, wanted in reversed(walk.order.items()):
        if wanted and step in reached and step.rule:
            if not isinstance(step.rule, _Requested):
                reached.update(step.parents[:1] if step.rule is DEPENDS_ON else step.parents)
            if step.rule.consumable:
                used.append(step)
    return used


def _unfolded(plan: Pass, walk: Walk, past: bool) -> Walk:
    """Compute the requests on the path on the tape after all, so that the walk can enter them."""
    requests = [s for s, wanted in walk.order.items() if wanted and isinstance(s.rule, _Requested)]
    for step in requests:
        if isinstance(step.rule, _Requested):
            asked: Pass = step.saved
            gradients = with_value(grad_enabled, True, _replayed, asked)
            step.parents = [gradients[target]._step for target in asked.targets or ()]
            step.rule = _REPLAYED
    return Walk(plan.roots(), plan.targets, plan.cuts, past) if requests else walk


def _replayed(asked: Pass) -> dict[Step, Tensor]:
    walk = _unfolded(asked, Walk(asked.roots(), asked.targets, asked.cuts, True), True)
    # Hooks ran when it was asked for, or were registered since.
    return _on_the_tape(asked, walk, walk.order, _order_of(walk))
