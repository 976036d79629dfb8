"""`vmap`: record a function on one example, and batch its graph."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optree

from gradatim import tree
from gradatim.core.aliasing import overlap
from gradatim.core.context import Setting, grad_enabled, in_vmap, with_value
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.core.views import rooted
from gradatim.eager.walk import identified
from gradatim.func import printing
from gradatim.func.arguments import ARRAYS, NUMBERS, Function, check_count, check_function
from gradatim.func.staged import Staged, apply_writes
from gradatim.func.subtrace import Subtrace
from gradatim.ops.arithmetic import positive
from gradatim.ops.joining import concat
from gradatim.ops.manipulation import permute_dims
from gradatim.ops.operands import common_size
from gradatim.tracing.trees import flatten


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: int | None = None,
    chunk_size: int | None = None,
) -> Function:
    """Return `fun`, applied to each example along `in_axes`, with results along `out_axes`.

    An axis is an integer, `None` for what all examples share, or a nest of those that leads into
    the arguments or the results. Keyword arguments are mapped along their first axis. With
    `chunk_size`, no more than that many examples are worked on at once.
    """
    check_function("vmap", fun)
    if chunk_size is not None:
        check_count("vmap", "chunk_size", chunk_size, 1)
    if axis_size is not None:
        check_count("vmap", "axis_size", axis_size, 0)
    axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, in_order, nest = _with_axes("in_axes", (axes, 0), (args, kwargs))
        examples = {
            index: _examples_first(leaf, axis)
            for index, (leaf, axis) in enumerate(zip(leaves, in_order, strict=True))
            if axis is not None
        }
        size = _common_size([x.shape[0] for x in examples.values()], axis_size)
        examples = {index: identified(x, (size, *x.shape[1:])) for index, x in examples.items()}
        trace = Subtrace("vmap", size)
        given: list[_Mapped] = []
        with trace.recording(may_write=True), Setting(in_vmap, True):
            for index, leaf in enumerate(leaves):
                if index in examples:
                    x = examples[index]
                    local = positive(trace.take(x, x._step is not None, batched=True)[1])
                    leaves[index] = local
                    if isinstance(leaf, Tensor):
                        given.append(_Mapped(x, local, local._alias()))
                elif isinstance(leaf, np.ndarray):
                    leaves[index] = as_tensor(leaf)
            call = nest(leaves)
            returned, out_order, nest = _with_axes("out_axes", out_axes, fun(*call[0], **call[1]))
            results = [_result(leaf) for leaf in returned]
        written = [x for x in given if x.local._value is not x.first._value]
        if written or trace.writes:
            _check_apart(trace, given, written)
        new_values = [x.local for x in written] + ([] if trace.token is None else [trace.token])
        batches = _run(
            trace, results + new_values, out_order + [0] * len(new_values), size, chunk_size
        )
        if trace.token is not None:
            printing.join(batches.pop())
        for (batch, local, first), value in zip(written, batches[len(results) :], strict=True):
            with_value(grad_enabled, local._step is not first._step, batch.copy_, value)
        apply_writes(trace)
        return nest(batches[: len(results)])

    return mapped


class _Mapped(NamedTuple):
    """A tensor of examples, the one that stands for each, and what that was at first."""

    batch: Tensor
    local: Tensor
    first: Tensor


def _check_apart(trace: Subtrace, given: list[_Mapped], written: list[_Mapped]) -> None:
    """Raise if a write would reach a mapped argument and another tensor that the function has."""
    changed = [*[x.batch for x in written], *[outer for outer, _ in trace.writes]]
    for tensor in changed:
        if tensor._home:
            tensor._home.before_write(rooted(tensor)[0])
    tensors = [*[x.batch for x in given], *trace.aliases.outers()]
    for place, x in enumerate(tensors[: len(given)]):
        others = tensors[place + 1 :]
        if any(overlap(x, y) and any(z is x or z is y for z in changed) for y in others):
            raise RuntimeError(
                f"vmap: the function writes to entries that a mapped argument ({x._type}) shares "
                "with another tensor. Pass one of the two and index it inside, or pass a copy."
            )


def _with_axes(
    what: str, axes: Any, values: Any
) -> tuple[list[Any], list[Any], Callable[..., Any]]:
    """Return the leaves of `values`, the axis of each, and the function that nests them again."""
    leaves, structure = flatten(values)
    # The places of the leaves are followed, since `axes` may order a dictionary's keys otherwise.
    places = structure.unflatten(range(len(leaves)))
    given, prefix = optree.tree_flatten(
        axes, is_leaf=lambda axis: axis is None, namespace=structure.namespace
    )
    try:
        groups = prefix.flatten_up_to(places)
    except ValueError:
        shown, nested = (axes[0], places[0]) if what == "in_axes" else (axes, places)
        raise ValueError(
            f"vmap: {what} must be one axis, or be nested as the values are. Got {shown!r} for "
            f"{tree.map(lambda _: '*', nested)!r}."
        ) from None
    if not all(axis is None or type(axis) is int for axis in given):
        raise TypeError(f"vmap: {what} must hold integers or None, got {given!r}.")
    found = {i: axis for axis, group in zip(given, groups, strict=True) for i in tree.leaves(group)}
    return leaves, [found[index] for index in range(len(leaves))], structure.unflatten


def _examples_first(leaf: Any, axis: int) -> Tensor:
    if not isinstance(leaf, ARRAYS) or not -leaf.ndim <= axis < leaf.ndim:
        got = f"the shape {leaf.shape}" if isinstance(leaf, ARRAYS) else repr(leaf)
        raise ValueError(
            f"vmap: an argument to map must be an array with an axis {axis}, got {got}. Give "
            "None in in_axes for what all examples share."
        )
    return move_axis(as_tensor(leaf), axis, 0)._local()


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x if order == sorted(order) else permute_dims(x, order)


def _common_size(sizes: list[int], given: int | None) -> int:
    sizes = sizes if given is None else [*sizes, given]
    if not sizes:
        raise ValueError("vmap: no argument is mapped. Give an axis in in_axes, or axis_size.")
    if (size := common_size(sizes)) is None:
        raise ValueError(f"vmap: the mapped axes must have one size, got the sizes {sizes}.")
    return size


def _result(leaf: Any) -> Tensor:
    if not isinstance(leaf, NUMBERS):
        raise TypeError(
            f"vmap: the function must return tensors, arrays or numbers, got {type(leaf).__name__}."
        )
    return as_tensor(leaf)._local()


def _run(
    trace: Subtrace, results: list[Tensor], axes: list[int | None], size: int, chunk: int | None
) -> list[Tensor]:
    for result, axis in zip(results, axes, strict=True):
        if axis is not None and not -result.ndim - 1 <= axis <= result.ndim:
            raise ValueError(
                f"vmap: out_axes has {axis}, but the result has {result.ndim + 1} axes."
            )
    staged = Staged(trace, results)
    for index, axis in enumerate(axes):
        if axis is None and (staged.varies(index) or size == 0):
            raise ValueError(
                f"vmap: out_axes has None for a result ({results[index]._type}) that has no one "
                "value for all examples. Give it an axis."
            )
    if chunk is None or chunk >= size:
        batches = staged(size=size)
    else:
        mapped = [input for input in staged.inputs if input.batched]
        parts = [
            staged({i: i.outer[start : start + chunk] for i in mapped}, min(chunk, size - start))
            for start in range(0, size, chunk)
        ]
        batches = [concat(pieces) for pieces in zip(*parts, strict=True)]
    pairs = zip(batches, axes, strict=True)
    return [x[0] if axis is None else move_axis(x, 0, axis) for x, axis in pairs]
