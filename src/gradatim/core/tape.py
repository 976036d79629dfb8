"""The history that tensors keep, so that they can be differentiated."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias
from weakref import ReferenceType

from gradatim.ir import Type

#: Takes a tensor, and may give one.
Hook: TypeAlias = Callable[[Any], Any]

next_serial = itertools.count().__next__
_hook_ids = itertools.count()


class Rule:
    """How a step of the tape passes cotangents back."""

    name = ""
    #: Whether a pass that doesn't retain the graph uses the step up.
    consumable = True
    #: Whether the traced graph lacks this rule, so that only the tape can differentiate it.
    opaque = False

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        """Return a cotangent for each parent. Those not `wanted`, or left off, count as zeros.

        A step with several results gets a dictionary from each one's index to its cotangent.
        """
        raise NotImplementedError

    def reads(self, step: Step) -> Sequence[Step | None]:
        """Return the parents whose values may enter the cotangents that `backward` gives."""
        return step.parents if self.consumable else ()


class Step:
    """One differentiable value on the tape: a leaf, or what `rule` made from `parents`.

    A step refers to older steps and to arrays, never to a tensor, so the tape has no cycles.
    """

    __slots__ = ("notes", "parents", "rule", "saved", "serial", "type")

    def __init__(
        self, rule: Rule | None, parents: Sequence[Step | None], saved: Any, type: Type
    ) -> None:
        self.rule = rule
        self.parents = parents
        self.saved = saved
        self.type = type
        self.serial = next_serial()
        self.notes: Notes | None = None

    def noted(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes


class Notes:
    """What few steps have. Keeping it apart makes the ordinary ones cheap."""

    def __init__(self) -> None:
        self.hooks: dict[int, Hook] = {}
        #: The tensor whose `.grad` a backward pass fills.
        self.owner: ReferenceType[Any] | None = None
        #: Set while its tensor has `stop_gradient`, which cuts the graph here.
        self.frozen = False
        #: The same computation, as the step's own rule sees it: without hooks or cuts.
        self.twin: Step | None = None
        #: The user's line that made the step, if anomalies were being detected.
        self.origin = ""

    def add_hook(self, hook: Hook) -> HookHandle:
        key = next(_hook_ids)
        self.hooks[key] = hook
        return HookHandle(self.hooks, key)


class HookHandle:
    """What `register_hook` returns."""

    def __init__(self, hooks: dict[int, Any], key: int) -> None:
        self._hooks = hooks
        self._key = key

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self._key, None)


class _Freed:
    def __repr__(self) -> str:
        return "FREED"


#: What a step has saved once a pass has used it up.
FREED = _Freed()


class _Result(Rule):
    """One result of a step that has several. It saves its index."""

    consumable = False

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        return ({step.saved: cotangent},)


RESULT = _Result()


class Detour(Rule):
    """One value with a path through each of two parents. The first skips the steps `between`."""

    consumable = False

    def __init__(self, between: Sequence[Step], reaches: bool) -> None:
        self.between = between
        #: Whether the first path still gives those steps their own gradients.
        self.reaches = reaches

    def choose(
        self, flags: tuple[bool, ...], targets: Container[Step], cuts: Container[Step]
    ) -> tuple[bool, ...]:
        """Leave one parent's flag set: the second's, if the pass needs a skipped step."""

        def is_needed(step: Step) -> bool:
            notes = step.notes or Notes()
            asked = not self.reaches and (step in targets or notes.owner)
            return bool(asked or step in cuts or notes.frozen or notes.hooks)

        needed = any(map(is_needed, self.between))
        return flags[0] and not needed, flags[1] and needed

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        return cotangent, cotangent


def result_step(call: Step, index: int, type: Type) -> Step:
    """Return the step for one result of `call`."""
    return Step(RESULT, (call,), index, type)


def twin(step: Step) -> Step:
    """Return the step through which a rule differentiates its own saved result.

    Cotangents that arrive that way are no part of the gradient for the user's tensor.
    """
    notes = step.noted()
    if notes.twin is None or notes.twin.saved is FREED:
        notes.twin = Step(step.rule, step.parents, step.saved, step.type)
        notes.twin.serial = step.serial
        if notes.origin:
            notes.twin.noted().origin = notes.origin
    return notes.twin
