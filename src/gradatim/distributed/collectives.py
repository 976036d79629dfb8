"""What ranks do together. Every rank must make the same calls, in the same order."""

import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gradatim.core.context import no_grad, recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.subclasses import check_plain
from gradatim.core.tensor import Tensor
from gradatim.distributed.host_call import on_host
from gradatim.distributed.world import world
from gradatim.ir import Array
from gradatim.nn.module import Module, live_state
from gradatim.tree import leaves

T = TypeVar("T")


def rank() -> int:
    """Return this process's number, from 0."""
    return job.rank if (job := world()) else 0


def world_size() -> int:
    """Return how many processes the job has."""
    return job.size if (job := world()) else 1


def shard(array: T) -> T:
    """Return this rank's run of rows. The first ranks get one more, if they don't divide evenly."""
    rows: Any = array
    if not hasattr(rows, "__len__") or getattr(rows, "ndim", 1) == 0 or isinstance(rows, dict):
        raise TypeError(f"shard: expected an array or a tensor with rows, got {array!r}.")
    each, extra = divmod(len(rows), world_size())
    start, stop = (index * each + min(index, extra) for index in (rank(), rank() + 1))
    part: T = rows[start:stop]
    return part


def total(array: Array) -> Array:
    return job.all_reduce(array) if (job := world()) else np.array(array)


def _largest(array: Array) -> Array:
    job = world()
    if job is None or array.dtype.kind != "f":
        return job.all_reduce(array, "MAX") if job else np.array(array)
    # MPI's maximum may drop a NaN, and not in the same way on every rank.
    missing = np.isnan(array)
    largest, lost = job.all_reduce(np.stack([np.where(missing, 0, array), missing]), "MAX")
    return np.where(lost, np.nan, largest).astype(array.dtype)


def _smallest(array: Array) -> Array:
    reverse = np.negative if array.dtype.kind == "f" else np.invert
    return np.asarray(reverse(_largest(np.asarray(reverse(array)))))


def _require_alike(name: str, arrays: Sequence[Array], setting: object, remedy: str) -> None:
    """Raise on every rank unless all make the same call. MPI would mix their bytes unchecked."""
    layout = [f"{array.dtype}{list(array.shape)}" for array in arrays]
    digest = np.frombuffer(hashlib.sha256(repr((setting, layout)).encode()).digest(), np.int32)
    highest, inverted_lowest = _largest(np.array([digest, ~digest]))
    if not np.array_equal(highest, ~inverted_lowest):
        raise ValueError(
            f"{name}: the ranks pass different shapes, dtypes or options. Rank {rank()} has "
            f"{', '.join(layout)} and {setting!r}. {remedy}"
        )


def _reduced(op: str, reduce: Callable[[Array], Array], array: Array) -> Array:
    _require_alike("all_reduce", [array], op, "Convert the value to one dtype on every rank.")
    return reduce(array)


_REDUCTIONS = {
    op: functools.partial(_reduced, op, reduce)
    for op, reduce in {"sum": total, "mean": total, "max": _largest, "min": _smallest}.items()
}


def all_reduce(x: Any, op: str = "sum") -> Tensor:
    """Return the "sum", "mean", "max" or "min" of `x` over the ranks, with no history.

    `x` must have the same shape and dtype on every rank. Bools count as integers.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"all_reduce: op must be one of {list(_REDUCTIONS)}, got {op!r}.")
    tensor = as_tensor(x).detach()
    if tensor.dtype.kind == "c" and op in ("max", "min"):
        raise TypeError(f"all_reduce: complex numbers have no {op}. Pass their real parts.")
    if tensor.dtype.kind == "b":
        tensor = tensor.astype(np.int64)
    if world():
        tensor = on_host(_REDUCTIONS[op], tensor)
    return tensor / world_size() if op == "mean" else tensor


def _held(params: Any) -> Iterator[Any]:
    for leaf in leaves(list(params) if isinstance(params, Iterator) else params):
        if isinstance(leaf, Module):
            yield from live_state(leaf).values()
        elif isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype != object):
            check_plain(leaf)
            yield leaf
        else:
            raise TypeError(
                f"broadcast: a {type(leaf).__name__} can't be overwritten. Pass a module, or "
                "tensors or arrays."
            )


def broadcast(params: T, root: int = 0) -> T:
    """Overwrite nested tensors or arrays, or a module's parameters and buffers, with the root's."""
    if recorder.get():
        raise RuntimeError("broadcast: call it outside gd.jit, before the training starts.")
    if not 0 <= operator.index(root) < world_size():
        raise ValueError(f"broadcast: root must be a rank below {world_size()}, got {root}.")
    items = list(_held(params))
    if (job := world()) is None:
        return params
    arrays = [x.numpy() if isinstance(x, Tensor) else np.array(x, order="C") for x in items]
    _require_alike("broadcast", arrays, root, "Build the same model on every rank.")
    with no_grad():
        for item, array in zip(items, arrays, strict=True):
            job.broadcast(array.reshape(-1).view(np.uint8), root)
            if job.rank != root:
                item[...] = array
    return params
