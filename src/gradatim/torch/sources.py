"""Real tensors as the inputs of recorded calls, and where one step ends and the next begins."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gradatim.torch.calls import Fallback
from gradatim.torch.graph import Node, Type, serials, type_of
from gradatim.torch.lazy import is_ordinary, spent_leaves
from gradatim.torch.snapshots import DTYPES, Snapshot, last_step

PLAIN = (torch.Tensor, torch.nn.Parameter)
#: The nodes for each real tensor, by its id and latest first, while anything uses them.
_sources: dict[int, list[weakref.ref[Node]]] = {}
#: The sources that have a history of PyTorch's.
foreign: weakref.WeakSet[Node] = weakref.WeakSet()


class StepStart:
    """Where the last backward pass ended, among our nodes and among autograd's."""

    serial = 0
    sequence = 0
    #: The inputs of that pass, kept so that the next snapshots can reuse their views.
    inputs: Sequence[Node] = ()

    @staticmethod
    def begin(inputs: Sequence[Node] = ()) -> None:
        StepStart.serial, StepStart.sequence = next(serials), torch.autograd._get_sequence_nr()
        StepStart.inputs = inputs
        for key, references in list(_sources.items()):
            references[:] = [reference for reference in references if reference()]
            if not references:
                del _sources[key]


def checked_type(tensor: Any) -> Type:
    """Return the type of a real tensor, if a recorded call can take it."""
    if type(tensor) not in PLAIN and not is_ordinary(type(tensor)):
        raise Fallback(f"{type(tensor).__name__} changes what PyTorch's functions do")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_inference():
        raise Fallback("sparse, nested and inference tensors are not supported")
    if tensor.dtype not in DTYPES or tensor.is_neg() or tensor.is_meta:
        raise Fallback(f"{tensor.dtype} on {tensor.device} is not supported")
    if isinstance(step := last_step(tensor), RuntimeError):
        raise Fallback
    new = step and step._sequence_nr() >= StepStart.sequence and spent_leaves(tensor) is None
    if new and not _prepares_points(step):
        raise Fallback(f"PyTorch has computed one of its arguments ({step.name()})")
    return type_of(tensor)


def _prepares_points(last: Any) -> bool:
    """Whether a history is short and has no parameter. A model begun on PyTorch stays there."""
    steps = [last]
    for step in steps:
        if len(steps) > 8 or isinstance(getattr(step, "variable", None), torch.nn.Parameter):
            return False
        steps += [earlier for earlier, _ in step.next_functions if earlier]
    return True


def _known(tensor: Any) -> Any:
    for reference in _sources.get(id(tensor), ()):
        node: Any = reference()
        if node:
            return node if node.snapshot.tensor() is tensor else None
    return None


def source(tensor: Any) -> Node:
    """Return the input that stands for a real tensor as it is now."""
    known, earlier, same = _known(tensor), None, False
    if known:
        earlier = known.snapshot
        same = earlier.has_same_layout(tensor)
        if same and not earlier.changed():
            return known  # type: ignore[no-any-return]
        earlier.outdated = True
    same = same and not last_step(tensor)
    type = known.type if same else checked_type(tensor)
    node = Node(type, (), type)
    node.snapshot = Snapshot(tensor, type, earlier if same else None)
    older = [ref for ref in _sources[id(tensor)] if ref()] if known else ()
    _sources[id(tensor)] = [weakref.ref(node), *older]
    if known:
        node.floor = 0
    if type.requires_grad and (not tensor.is_leaf or has_hooks(tensor)):
        node.value = tensor  # Its gradient matters even if the user drops it.
        node.spent = spent_leaves(tensor)
        if tensor.grad_fn:
            foreign.add(node)
    return node


def shares_memory_with_source(tensor: Any) -> bool:
    nodes: list[Any] = [reference() for known in _sources.values() for reference in known]
    return any(node and torch._C._is_alias_of(node.snapshot.alias, tensor) for node in nodes)


def keep_alive(tensor: Any) -> None:
    """Have the recorded calls hold a real tensor, whose gradient a hook is about to wait for."""
    if node := _known(tensor):
        node.value = tensor


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad)
