"""What the transforms do on the tape."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradatim.core.context import enable_grad, grad_enabled
from gradatim.core.conversion import make_result, to_tensor
from gradatim.core.recorder import Recorder
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.eager.walk import owner_of
from gradatim.ir import Node
from gradatim.ir.graph import BUNDLE
from gradatim.ops.arithmetic import positive
from gradatim.ops.creation import zeros_like


def variable(x: Tensor) -> Tensor:
    """Return a local tensor as something new to differentiate for. It keeps any history."""
    if x._step is None or not grad_enabled.get():
        x = to_tensor(x, stop_gradient=False)
        assert x._step is not None
        x._step.noted().owner = None
    with enable_grad():
        return positive(x)


def leaf_of(trace: Recorder, node: Node) -> Tensor:
    """Return a leaf that is `node` itself, so that the graph can be differentiated for it too."""
    leaf: Tensor = trace.adopt(node)
    leaf._step = Step(None, (), None, node.type)
    leaf._step.noted().owner = weakref.ref(leaf)
    trace.bind(leaf._step, node)
    return leaf


class RunsUsersRule(Rule):
    """A backward step that may run the rule of a `custom_jvp`, which can close over any tensor."""

    opaque = True


def _history(tensors: Iterable[Tensor], start: int) -> bool | None:
    """Do `matters_outside`, but give `None` if a user's rule may yet bring such history in."""
    pending = [tensor._step for tensor in tensors if tensor._step]
    seen, sure = set(pending), True
    while pending:
        step = pending.pop()
        if step.serial < start or (step.rule is None and owner_of(step) is not None):
            return True
        sure = sure and not (isinstance(step.rule, RunsUsersRule) and step.rule.opaque)
        parents = [parent for parent in step.parents if parent and parent not in seen]
        seen.update(parents)
        pending += parents
    return False if sure else None


def matters_outside(tensors: Iterable[Tensor], start: int) -> bool:
    """Whether `tensors` have more history than the variables made since the serial `start`."""
    return bool(_history(tensors, start))


class Keeping:
    """Decides whether anything else may want to differentiate what is derived from `tensors`."""

    def __init__(self, tensors: Iterable[Tensor], start: int) -> None:
        self._start = start
        self._keeps = _history(tensors, start) if grad_enabled.get() else False

    def released(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return `tensors` without history that only led to the variables."""
        keeps = matters_outside(tensors, self._start) if self._keeps is None else self._keeps
        return tensors if keeps else [tensor.detach() for tensor in tensors]

    def gradients(
        self, outputs: Sequence[Tensor], seeds: Sequence[Tensor | None], variables: Sequence[Tensor]
    ) -> list[Tensor]:
        found = gradients(outputs, seeds, variables, create_graph=self._keeps is not False)
        return self.released(found) if self._keeps is None else found


def gradients(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    variables: Sequence[Tensor],
    create_graph: bool,
) -> list[Tensor]:
    """Return a gradient for each variable, with zeros where it has no effect. Nothing is freed."""
    pairs = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y._step]
    found = [None] * len(variables)
    if pairs and variables:
        ys, weights = zip(*pairs, strict=True)
        found = grad(ys, variables, weights, True, create_graph, allow_unused=True)
    return [zeros_like(x) if g is None else g for g, x in zip(found, variables, strict=True)]


def attach(
    rule: Rule, parents: Sequence[Step | None], saved: Any, results: Mapping[int, Tensor]
) -> None:
    """Make `results`, which have no history, those of one step. Each is under its index."""
    call = Step(rule, parents, saved, BUNDLE)
    for index, result in results.items():
        make_result(result, call, index)
