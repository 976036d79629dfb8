"""Writes: `x[key] = value`, `x += value` and their like. A write to a view goes to its base."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim.core import views, windows
from gradatim.core.context import grad_enabled, on_write, recorder
from gradatim.core.conversion import as_copy
from gradatim.core.dispatch import watching
from gradatim.core.interrupts import completely
from gradatim.core.links import Path, follow, is_strided, replaced
from gradatim.core.subclasses import check_plain
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor
from gradatim.ir import Array, Type, array_type
from gradatim.ops import keys
from gradatim.ops.creation import asarray
from gradatim.ops.indexing import Index, basic_key, lined_up, small_row, small_window, with_entries
from gradatim.ops.manipulation import astype, filled_with


def assign(x: Tensor, key: Any, value: Any) -> None:
    """Do `x[key] = value`. Where an index is repeated, the last write wins."""
    value = value if isinstance(value, Tensor) else asarray(value, dtype=x.dtype)
    x, root, path = _target(x)
    if key is ... and value._type is x._type and (path or not grad_enabled.get()):
        # Values are immutable, so the two can share one.
        _store(root, path, as_copy(value._local()._alias()))
    elif not _assign_in_place(root, path, key, value):
        _take(root, replaced(root, path, with_entries(follow(root, path), key, value)))
    _rejoin(x)


def update(x: Tensor, function: Callable[[Tensor, Any], Tensor], other: Any) -> Tensor:
    """Do `x += other`, or its like."""
    local, root, path = _target(x)
    _rejoin(local)
    new = function(local, other)
    if new.shape != x.shape:
        raise ValueError(f"The result ({new._type}) doesn't fit in place in {x._type}.")
    if not np.can_cast(new.dtype, x.dtype, "same_kind"):
        raise TypeError(f"The result ({new._type}) can't be stored in place in {x._type}.")
    _store(root, path, new if new.dtype == x.dtype else astype(new, x.dtype))
    _rejoin(local)
    return x


def _target(x: Tensor) -> tuple[Tensor, Tensor, Path]:
    """Return the local tensor for `x`, the one that a write to it changes, and the path between."""
    x = x._local()
    if x._home:
        x._home.before_write(views.rooted(x)[0])
    if grad_enabled.get():
        for tensor in views.lineage(x) if x._view else (x,):
            if views.is_leaf(tensor):
                raise RuntimeError(
                    f"Can't write to a leaf ({tensor._type}) that needs a gradient, as that would "
                    "lose the leaf. Write inside gd.no_grad(), or compute a new tensor."
                )
    root, path = views.rooted(x)
    if tell := on_write.get():
        tell(root)
    return x, root, path


def _rejoin(x: Tensor) -> None:
    if x._view and grad_enabled.get():
        views.rejoin(x)


def _take(root: Tensor, new: Tensor) -> None:
    views.outdate(root)
    root._take(new)


def _store(root: Tensor, path: Path, value: Tensor) -> None:
    """Give the view at the end of `path` a value of its own type."""
    if path and is_strided(path) and small_window(root, path) is not None:
        _write_window(root, path, value._local())
    else:
        _take(root, replaced(root, path, value))


def _assign_in_place(root: Tensor, path: Path, key: Any, value: Tensor) -> bool:
    """Do an eager write to a few entries, if it is one."""
    if root._home or value._home or not is_strided(path):
        return False
    if not keys.is_plain(key):
        items = keys.items_of(key)
        if (key := basic_key(items)) is None:
            if not (row := small_row(root, path, items)):
                return _scatter_in_place(root, path, items, value)
            old = windows.read(root, row[0], copy=True)
            _write_window(root, row[0], with_entries(old, tuple(row[1]), value))
            return True
    path = (*path, Index(key))
    if (type := _type_of(small_window(root, path))) is None:
        return False
    if value.dtype != type.dtype:
        value = astype(value, type.dtype)
    if value._type is not type:
        value = filled_with(lined_up(value, type.shape), type.shape)
    _write_window(root, path, value)
    return True


def _type_of(array: Array | None) -> Type | None:
    return None if array is None else array_type(array.shape, array.dtype)


def _write_window(root: Tensor, path: Path, value: Tensor) -> None:
    # The value may be a view of the root, and is read before it goes stale.
    entries = value._value
    step = windows.step_of_write(root, path, value) if grad_enabled.get() else root._step
    if entries.base is root._value:
        entries = entries.copy()
    completely(_commit, root, step, lambda array: windows.put(array, path, entries))


def _scatter_in_place(root: Tensor, path: Path, items: list[Any], value: Tensor) -> bool:
    """Write at a few indices, where there is no history to extend."""
    if recorder.get() or watching.get() is not None or value.dtype != root.dtype:
        return False
    if any(map(keys.is_mask, items)) or (grad_enabled.get() and (root._step or value._step)):
        return False
    check_plain(items)
    key = tuple(np.array(item) if keys.is_array(item) else item for item in items)
    entries = value.numpy()
    try:
        shape = windows.entries(root._value, path)[key].shape
    except (IndexError, ValueError):
        return False
    if 0 in shape or entries.shape not in ((), shape) or root._value.size < 1024:
        return False

    def write(array: Array) -> None:
        # NumPy assigns in the order of the indices, so the last write wins here too.
        windows.entries(array, path, copy=False)[key] = entries

    completely(_commit, root, root._step, write)
    return True


def _commit(root: Tensor, step: Step | None, write: Callable[[Array], None]) -> None:
    views.outdate(root)
    views.views_of(root).written = True
    write(windows.own_array(root))
    if grad_enabled.get():
        root._take_history(step)
