"""Views: tensors that show every write to the tensor that they were taken from.

Values are immutable, so a view has a value of its own, and knows the path from its base. A write
always goes to the base, and makes the views of that stale. A stale view follows its path again
when it is next read. Until then it has a subclass of `Tensor`, so other tensors pay nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import copy_context
from typing import Any

from gradatim.core import windows
from gradatim.core.context import grad_enabled, recorder, with_value
from gradatim.core.dispatch import watching
from gradatim.core.layouts import Layout, contiguous
from gradatim.core.links import Link, Path, follow, is_strided, layout_of
from gradatim.core.methods import table
from gradatim.core.tensor import Tensor, View, Views, wrap
from gradatim.ir import Array

_LONGEST_PATH = 6


def views_of(base: Tensor) -> Views:
    if base._views is None:
        views = Views()
        # Another thread may have run meanwhile.
        if base._views is None:
            base._views = views
    return base._views


def attach(view: Tensor, base: Tensor, path: Path) -> None:
    """Make `view`, which has the present entries of `base` at `path`, a view of it."""
    view._view = View(base, path, base._step)
    views_of(base).add(view)


def as_view(result: Tensor, x: Tensor, *links: Link) -> Tensor:
    """Make `result`, which has just been read from `x` through `links`, a view. Return it."""
    if result._home is not x._home:
        x = x._local()
    known = x._view
    if known is None or _is_variable(x):
        base, path, seen = x, links, x._step
    else:
        base, path, seen = known.base, known.path + links, known.seen
        if len(path) > _LONGEST_PATH:
            path = table.shortened(base.shape, path)
    views = base._views
    if views is None:
        views = views_of(base)
    elif views.written and is_strided(links):
        result = windows.read(x, links, copy=_is_small(result, base))
    result._view = View(base, path, seen)
    views.add(result)
    return result


def _is_variable(x: Tensor) -> bool:
    step = x._step or x._parked
    return step is not None and step.rule is None


def _is_small(view: Tensor, base: Tensor) -> bool:
    """Whether a copy of `view` is cheaper than the copy of `base` that sharing could cause."""
    return 2 * view._type.size <= base._type.size


def rooted(x: Tensor) -> tuple[Tensor, Path]:
    """Return the tensor behind `x` that is no view, and the path from it."""
    path: Path = ()
    while view := x._view:
        x, path = view.base, view.path + path
    return x, path


def lineage(x: Tensor) -> Iterator[Tensor]:
    """Yield `x`, and each tensor that it is a view of."""
    yield x
    while view := x._view:
        yield (x := view.base)


def is_leaf(x: Tensor) -> bool:
    """Whether `x` is a leaf that needs a gradient. A stale view stays so."""
    step = _STEP.__get__(x)
    return step is not None and step.rule is None


def rejoin(x: Tensor) -> None:
    """Have a view that was cut from the history of its base follow that again."""
    for view in lineage(x):
        if (known := view._view) and not _STEP.__get__(view) and known.base._step:
            known.seen = view._parked = None
            outdate(view)
            make_stale(view)


def layout(x: Tensor) -> Layout | None:
    """Return how NumPy would hold `x`, or `None` if it is no view, in a trace or outside."""
    root, path = rooted(x)
    outer = root._home.strided_source(root) if root._home else None
    start = None if outer is None else layout(outer)
    return layout_of(start or contiguous(root.shape), path) if start or path else None


def outdate(base: Tensor) -> None:
    """Make the views of `base` stale, as it is about to change. It may be repeated."""
    if views := base._views:
        for reference in [*views.values()]:
            if (view := reference()) is not None:
                outdate(view)
                make_stale(view)
        views.clear()


def set_value(x: Tensor, array: Array) -> None:
    """Give an eager tensor an array that nothing will write to. It keeps its history."""
    if x._view:
        with_value(grad_enabled, False, x.copy_, wrap(array, x._type))
    else:
        outdate(x)
        x._value = array


def make_stale(view: Tensor) -> None:
    view.__class__ = Stale
    _VALUE.__set__(view, None)


def _refresh(view: Tensor) -> None:
    """Follow the path again. It runs in a context of its own, and so may set any mode."""
    known = view._view
    assert known is not None
    base, step = known.base, _STEP.__get__(view)
    own = step or view._parked
    # As for any tensor, a write under `no_grad` leaves the history. So does being a leaf.
    same = known.seen is (base._step or base._parked)
    keeps = own is not None and (same or own.rule is None)
    cut = step is None and known.seen is not None
    recorder.set(view._home)
    watching.set(None)
    grad_enabled.set(not keeps and not cut)
    if view._home is None and is_strided(known.path):
        new = windows.read(base, known.path, copy=views_of(base).written and _is_small(view, base))
    else:
        new = follow(base, known.path)
    if new._type.dtype != view._type.dtype:
        # `Module.to` has converted the base.
        new = table.astype(new, view._type.dtype)
    value = new._value
    if keeps and view._home:
        value = view._home.rewritten(wrap(value, view._type, own, view._home), value)
    _VALUE.__set__(view, value)
    if not keeps:
        _STEP.__set__(view, new._step)
        view._parked = None
        if new._step and step and step.notes and step.notes.owner:
            new._step.noted().owner = step.notes.owner
        if not cut:
            known.seen = base._step
    views_of(base).add(view)
    view.__class__ = Tensor


def _refreshing(slot: Any) -> property:
    def get(view: Tensor) -> Any:
        copy_context().run(_refresh, view)
        return slot.__get__(view)

    def set(view: Tensor, value: Any) -> None:
        copy_context().run(_refresh, view)
        slot.__set__(view, value)

    return property(get, set)


_VALUE, _STEP = vars(Tensor)["_value"], vars(Tensor)["_step"]


class Stale(Tensor):
    """A view whose base has been written to since it was last read."""

    __slots__ = ()

    _value: Any = _refreshing(_VALUE)
    _step: Any = _refreshing(_STEP)

    def __reduce__(self) -> tuple[Any, ...]:
        copy_context().run(_refresh, self)
        return self.__reduce__()


# Messages name a value's type, and users know only the one.
Stale.__name__ = Tensor.__name__
