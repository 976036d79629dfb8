"""Tensors from outside a trace that are views of one another.

Each enters as an input of its own, so one trace serves every slice of a data set. That is right
until the function writes to one that overlaps another. From then on the views among them are views
in the trace too, and only their base is written to outside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from gradatim.core import views
from gradatim.core.context import grad_enabled, with_value
from gradatim.core.layouts import contiguous
from gradatim.core.links import is_strided, layout_of
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor, View

#: Marks a tensor from outside that is no leaf there. It has no parents here, so it never runs.
MADE_OUTSIDE = Rule()
# More are taken to overlap, since testing each pair would cost more than it saves.
_MOST_TESTED = 8


def entangled(tensors: Sequence[Tensor], written: Container[int]) -> list[list[int]]:
    """Return the places of the tensors with each base, if a write to some needs that base."""
    families: dict[int, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if tensor._view or tensor._views is not None:
            families[id(views.rooted(tensor)[0])].append(place)
    return [
        family
        for family in families.values()
        if any(
            _needs_its_base(tensors[a])
            or len(family) > _MOST_TESTED
            or any(overlap(tensors[a], tensors[b]) for b in family if b != a)
            for a in family
            if a in written
        )
    ]


def _needs_its_base(x: Tensor) -> bool:
    """Whether `x` is a view that may be read-only, or that lacks the history of its base."""
    view = x._view
    return view is not None and (not is_strided(view.path) or bool(view.base._step and not x._step))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether a write to one of two tensors may change the other."""
    (root, first), (other, second) = views.rooted(a), views.rooted(b)
    if root is not other or a.dtype != b.dtype:
        return root is other
    whole = contiguous(root.shape)
    return layout_of(whole, first).may_overlap(layout_of(whole, second))


@dataclass(eq=False)
class _Member:
    outer: Tensor
    local: Tensor
    #: What `local` began with.
    value: Any
    step: Step | None
    written: bool = False


class Aliases:
    """What one trace knows of them. `base_of(view)` gives the local tensor for a view's base."""

    def __init__(self) -> None:
        self._members: dict[int, _Member] = {}
        self._any_written = False
        self._linking = False

    def copy(self, locals_: dict[int, Tensor]) -> Aliases:
        """Return the same for a trace that has these local tensors in place of those ids."""
        other = Aliases()
        other._any_written = self._any_written
        for key, m in self._members.items():
            if (local := locals_.get(key)) is not None:
                other._members[id(local)] = _Member(m.outer, local, m.value, m.step, m.written)
        return other

    def admit(self, outer: Tensor, local: Tensor, base_of: Callable[[Tensor], Tensor]) -> None:
        """Note that the new tensor `local` stands for `outer`."""
        self._members[id(local)] = _Member(outer, local, local._value, local._step)
        if self._any_written:
            self._link(outer, base_of)

    def outer(self, local: Tensor) -> Tensor | None:
        member = self._members.get(id(local))
        return None if member is None else member.outer

    def outers(self) -> list[Tensor]:
        return [member.outer for member in self._members.values()]

    def written(self) -> list[Tensor]:
        """Return the local tensors that the function has written to, if only for a while."""
        return [member.local for member in self._members.values() if member.written]

    def write(self, local: Tensor, base_of: Callable[[Tensor], Tensor]) -> None:
        """Note that `local` is about to be written to."""
        member = self._members.get(id(local))
        if member and not member.written:
            member.written = self._any_written = True
            self._link(member.outer, base_of)

    def _link(self, outer: Tensor, base_of: Callable[[Tensor], Tensor]) -> None:
        if self._linking or not (outer._view or outer._views is not None):
            return
        root = views.rooted(outer)[0]
        family = [m for m in self._members.values() if views.rooted(m.outer)[0] is root]
        written = [place for place, member in enumerate(family) if member.written]
        if not entangled([member.outer for member in family], written):
            return
        loose = [member for member in family if member.outer._view and not member.local._view]
        changed = [(m, m.local._alias()) for m in loose if m.local._value is not m.value]
        self._linking = True
        try:
            for member in loose:
                self._attach(member, base_of)
            # What was written to until now overlapped nothing else, so the order doesn't matter.
            for member, value in changed:
                with_value(grad_enabled, value._step is not member.step, member.local.copy_, value)
        finally:
            self._linking = False

    def _attach(self, member: _Member, base_of: Callable[[Tensor], Tensor]) -> None:
        known, local = member.outer._view, member.local
        if known is None or local._view:
            return
        base = self._members[id(base_of(member.outer))]
        self._attach(base, base_of)
        if member.step and member.outer._step and member.outer._step.rule:
            member.step.rule = MADE_OUTSIDE
        seen = base.step if known.seen is known.base._step else known.seen
        local._view = View(base.local, known.path, seen)
        views.views_of(base.local)
        views.outdate(local)
        views.make_stale(local)
