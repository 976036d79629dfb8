"""Views that go into a compiled function, and those that come out of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gradatim.core.aliasing import entangled
from gradatim.core.links import Link, Path
from gradatim.core.tensor import Tensor
from gradatim.core.views import as_view, layout, rooted
from gradatim.ir import Shape
from gradatim.ir.size_guards import SizeGuards
from gradatim.ir.sizes import Size
from gradatim.tracing.cache_keys import state_of
from gradatim.tracing.templates import SIZES
from gradatim.tracing.trace import CapturedTensor, Trace


class _SharedView(NamedTuple):
    """A tensor from outside that the trace has as a view of another. Both are known by slots."""

    view: int
    base: int
    path: Path
    #: Whether its history was that of its base.
    follows: bool


class Sharing:
    """What a trace assumes of views among the tensors from outside.

    A base that the function reaches only through a view has a slot after all the others.
    """

    def __init__(self, trace: Trace, captures: Sequence[CapturedTensor]) -> None:
        slots = {id(capture.local): slot for slot, capture in enumerate(captures)}
        self.links: list[_SharedView] = []
        #: For each such base, the slot of its view, and all that the trace assumes of it.
        self._bases: list[tuple[int, Hashable]] = []
        for slot, capture in enumerate(captures):
            assert capture.tensor is not None
            if (view := capture.local._view) is not None:
                follows = _follows(capture.tensor)
                self.links.append(_SharedView(slot, slots[id(view.base)], view.path, follows))
            if capture.view and not capture.direct:
                self._bases.append((slots[id(capture.view.local)], state_of(capture.tensor)))
        self._linked = {link.view for link in self.links}
        self._written = {slots[id(local)] for local in trace.aliases.written()}
        self._written.update(link.base for link in self.links)
        strided = [c for c in captures if c.direct and c.local in trace.strided]
        self._strides = [(slots[id(c.local)], _strides(c.tensor)) for c in strided]
        self.writes = bool(self._written)
        #: Whether `holds` must be asked. If not, it is enough that no tensor is a view.
        has_views = any(c.tensor is not None and c.tensor._view for c in captures)
        self.may_change = bool(strided or (self.writes and has_views))

    def with_bases(self, tensors: list[Tensor]) -> list[Tensor]:
        """Add the last slots to `tensors`."""
        for slot, _ in self._bases:
            view = tensors[slot]._view
            tensors.append(view.base if view else tensors[slot])
        return tensors

    def holds(self, reached: list[Tensor]) -> bool:
        """Whether the trace is right for a call in which the function reaches these tensors."""
        for slot, strides in self._strides:
            if _strides(reached[slot]) != strides:
                return False
        if not self._written or not any([tensor._view for tensor in reached]):  # noqa: C419 (a list is quicker)
            return not self.links
        count, tensors = len(reached), self.with_bases(reached)
        for link in self.links:
            view = tensors[link.view]._view
            if view is None or view.base is not tensors[link.base] or view.path != link.path:
                return False
            if _follows(tensors[link.view]) != link.follows:
                return False
        for base, (_, state) in zip(tensors[count:], self._bases, strict=True):
            if state_of(base) != state or sum(tensor is base for tensor in tensors) > 1:
                return False
        families = entangled(tensors, self._written)
        return all(slot in self._linked for f in families for slot in f if tensors[slot]._view)


def _strides(x: Tensor | None) -> Shape | None:
    found = layout(x) if x is not None and x._view else None
    return None if found is None or found.is_contiguous() else found.strides


def _follows(x: Tensor) -> bool:
    return x._view is not None and x._view.seen is x._view.base._step


def _with_numbers(part: Any, number: Callable[[Size], Any]) -> Any:
    """Return a path, or a part of one, with `number(size)` for each symbolic size."""
    if isinstance(part, tuple):
        return tuple.__new__(type(part), [_with_numbers(item, number) for item in part])
    if type(part) is slice:
        return slice(*_with_numbers((part.start, part.stop, part.step), number))
    if isinstance(part, Link) and dataclasses.is_dataclass(part):
        fields = [getattr(part, field.name) for field in dataclasses.fields(part)]
        return type(part)(*_with_numbers(tuple(fields), number))
    return number(part) if type(part) is Size else part


def _has_symbols(path: Path) -> bool:
    sizes: list[Size] = []
    _with_numbers(path, sizes.append)
    return bool(sizes)


class _Returned(NamedTuple):
    result: int
    #: The slot of its base, or else the index of that among the results.
    slot: int | None
    base: int
    path: Path
    indices: list[int]


class ReturnedViews:
    """The results that are views of a tensor from outside, or that overlap another result."""

    def __init__(
        self,
        trace: Trace,
        returned: Iterable[Tensor],
        slots: Mapping[CapturedTensor, int],
        index_of: Callable[[Tensor], int],
    ) -> None:
        made = [tensor for tensor in dict.fromkeys(returned) if not trace.capture_of(tensor)]
        # Views that nothing else can see are spared computing their base.
        shared = {
            place
            for family in entangled(made, range(len(made)))
            if len(family) > 1
            for place in family
        }
        self.views: list[_Returned] = []
        for place, tensor in enumerate(made):
            root, path = rooted(tensor)
            capture = trace.capture_of(root)
            if path and (capture or place in shared):
                indices = [index_of(index) for link in path for index in link.indices()]
                slot, base = (slots[capture], -1) if capture else (None, index_of(root))
                self.views.append(_Returned(index_of(tensor), slot, base, path, indices))
        #: Those whose paths have symbols.
        self._sized = {view.result for view in self.views if _has_symbols(view.path)}

    def attach(
        self, tensors: Sequence[Tensor], results: dict[int, Tensor], found: Sequence[Any]
    ) -> None:
        """Make views of those `results`, in a call on the outside `tensors`."""
        for index, slot, base, path, indices in self.views:
            if index in self._sized:
                path = _with_numbers(path, SizeGuards(found[SIZES]).value)
            if indices:
                values = (int(results[at]) for at in indices)
                path = tuple(link.with_indices(values) for link in path)
            source = results[base] if slot is None else tensors[slot]
            results[index] = as_view(results[index], source, *path)
