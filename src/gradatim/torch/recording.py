"""Turn a call of a function of the table into a node."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gradatim.torch.calls import (
    Fallback,
    ResultFacts,
    TorchCall,
    call_for,
    unusual_context,
    usual_context,
)
from gradatim.torch.functions import Entry
from gradatim.torch.graph import NUMBERS, Node, Type
from gradatim.torch.lazy import Lazy, lazy_tensor, make_lazy
from gradatim.torch.reads import settle
from gradatim.torch.sources import StepStart, checked_type, has_hooks, source

_CONSTANTS = {
    type(None),
    type(...),
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}
_BOUNDS = (int, type(None))
_WRITTEN = "a tensor was written to while a recorded call still needed it"


def usable(handle: Lazy) -> Node | None:
    """Return the node of a lazy tensor, unless it is finished with and has now become real."""
    node = handle.node
    # Otherwise a running sum would keep the graphs of all steps.
    done = node.serial < StepStart.serial or (
        node.value is not None and not node.type.requires_grad
    )
    if done and settle(handle):
        return None
    snapshot = (node.base or node).snapshot
    if snapshot and snapshot.changed():
        raise Fallback(_WRITTEN)
    return node


def node_for(tensor: Any) -> Node:
    return (type(tensor) is Lazy and usable(tensor)) or source(tensor)


def _encoded(values: Iterable[Any], operands: list[Any], numbers: bool) -> list[Any]:
    """Return the template of `values`, and append their nodes to `operands`."""
    template: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Lazy and (node := usable(value)):
            operands.append(node)
            template.append(node.type)
        elif kind is int or kind is float:
            if numbers:
                operands.append(node := Node(NUMBERS[kind], (), NUMBERS[kind]))
                node.value = value
                template.append(node.type)
            else:
                template.append(value if kind is int else (float, value))
        elif kind in _CONSTANTS:
            template.append(value)
        elif kind is slice:
            start, stop, step = value.start, value.stop, value.step
            if type(start) in _BOUNDS and type(stop) in _BOUNDS and step is None:
                template.append((slice, start, stop, step))
            else:
                template.append((slice, *map(_slice_bound, (start, stop, step))))
        elif kind is tuple or kind is list:
            template.append((kind, *_encoded(value, operands, numbers)))
        elif isinstance(value, torch.Tensor):
            operands.append(node := source(value))
            template.append(node.type)
        elif isinstance(value, tuple | list):
            template.append((tuple, *_encoded(value, operands, numbers)))
        elif kind is bool:
            template.append((bool, value))
        elif kind is Constant:
            template.append((type(value.number), value.number))
        elif isinstance(value, np.floating | np.integer):
            template += _encoded([value.item()], operands, numbers)
        else:
            raise Fallback(f"an argument is of the class {kind.__name__}")
    return template


def _slice_bound(bound: Any) -> int | None:
    if type(bound) in _BOUNDS or isinstance(bound, np.integer):
        return None if bound is None else int(bound)
    raise Fallback(f"the bound of a slice is of the class {type(bound).__name__}")


class Constant:
    """A number that is compiled in, where the function would take it as an input."""

    def __init__(self, number: float) -> None:
        self.number = number


def record(function: Any, entry: Entry, args: Sequence[Any], kwargs: Any) -> Any:
    """Return the result of a call as lazy tensors, or raise `Fallback` with nothing changed."""
    if context := unusual_context():
        raise Fallback(f"{context} is not supported")
    writes, names = entry.writes, ()
    if kwargs:
        writes, names = writes or bool(kwargs.get("inplace")), tuple(kwargs)
        if kwargs.get("out") is not None:
            raise Fallback("out= is not supported")
        args = [*args, *kwargs.values()]
    if writes:
        return _record_write(function, entry, args, names)
    nodes: list[Node] = []
    template = tuple(_encoded(args, nodes, entry.numbers))
    call = call_for(function, torch.is_grad_enabled(), template, names, False)
    if call.fallback:
        raise Fallback(*call.fallback.args)
    for place in call.saves:
        (nodes[place].base or nodes[place]).saved = True
    if call.container is None:
        result = call.results[0]
        return _tensor(Node(call, nodes, result.type), result, nodes)
    bundle = Node(call, nodes, None)
    results = enumerate(call.results)
    return call.container([_tensor(Node(n, (bundle,), r.type), r, nodes) for n, r in results])


def _tensor(node: Node, result: ResultFacts, operands: Sequence[Node]) -> Any:
    if result.alias is None:
        if result.saved:
            node.saved = True
        return lazy_tensor(node)
    viewed = operands[result.alias]
    if result.same:
        return viewed.snapshot.tensor() if type(viewed.call) is Type else viewed.handle()  # type: ignore[union-attr]
    node.base = base = viewed.base or viewed
    handle = lazy_tensor(node)
    if type(node.call) is int:
        base.saved = True  # PyTorch refuses a write to one of several views.
    if type(base.call) is not Type:
        if not base.aliases:
            base.aliases = []
        base.aliases.append(node.handle)  # type: ignore[attr-defined]
    return handle


def _record_write(function: Any, entry: Entry, args: Sequence[Any], names: Any) -> Any:
    """Point the first argument at a new node, which is right only if nothing shares its memory."""
    target, nodes = args[0], list[Node]()
    old = usable(target) if type(target) is Lazy else None
    before = old.type if old else checked_type(target)
    template = (before, *_encoded(args[1:], nodes, entry.numbers))
    call = call_for(function, torch.is_grad_enabled(), template, names, True)
    if call.fallback:
        raise Fallback(*call.fallback.args)
    result = call.results[0]
    for place in call.saves:
        (nodes[place - 1].base or nodes[place - 1]).saved = True
    if before.requires_grad and not call.grad:
        raise Fallback("a tensor that needs a gradient is written to under no_grad")
    if before.requires_grad and target.is_leaf:
        raise Fallback
    if old:
        base = old.base or old
        holders = [holder() for holder in (base.handle, *base.aliases)]
        shared = (
            base.saved or base.snapshot or any(h is not None and h is not target for h in holders)
        )
    else:
        shared = not result.type.requires_grad or not _is_alone(target)
    if shared or result.type.stride != before.stride:
        raise Fallback(f"{entry.name} writes to memory that is shared or saved for backward")
    if not old:
        old = source(former := make_lazy(target, result.type))
        old.value = former
    elif result.type.requires_grad and not before.requires_grad:
        make_lazy(target, result.type)
    if old.handle() is target:
        del old.handle
    target.node = node = Node(call, [old, *nodes], result.type)
    node.handle = weakref.ref(target)
    node.saved = result.saved
    return None if call.function is torch.Tensor.__setitem__ else target


def _is_alone(tensor: Any) -> bool:
    """Whether no view, array or graph shares a real tensor. NumPy's memory is never resizable."""
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata) + tensor._use_count()
    return bool(
        type(tensor) is torch.Tensor
        and users == 3
        and storage.resizable()
        and not storage.is_shared()
        and not has_hooks(tensor)
    )


def constant_like(function: Any, like: Type) -> Any:
    """Return `torch.ones` or `torch.zeros` as a lazy tensor, whose value the compiler knows."""
    call = _constant_call(function, like)
    return lazy_tensor(Node(call, (), call.results[0].type))


@functools.lru_cache(maxsize=1024)
def _constant_call(function: Any, like: Type) -> TorchCall:
    template = (tuple, *like.shape), like.dtype, like.device
    with usual_context():
        call = call_for(function, True, template, ("dtype", "device"), False)
    if call.fallback:
        raise Fallback(*call.fallback.args)
    return call
