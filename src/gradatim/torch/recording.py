"""Turn a call of a function of the table into a node."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gradatim.torch.calls import Call, Refusal, Result, call_for, unusual_context
from gradatim.torch.functions import Entry
from gradatim.torch.graph import NUMBERS, Node, Type, serials, type_of
from gradatim.torch.lazy import Lazy, lazy_tensor, make_lazy, spent_leaves
from gradatim.torch.reads import settle
from gradatim.torch.snapshots import DTYPES, Snapshot

PLAIN = (torch.Tensor, torch.nn.Parameter)
_CONSTANTS = {type(None), type(...), str, torch.dtype, torch.device, torch.layout}
_CONSTANTS |= {torch.memory_format}
_WRITTEN = "a tensor was written to while a recorded call still needed it"


class Step:
    """Where the last backward pass ended, among our nodes and among autograd's."""

    serial = 0
    sequence = 0
    #: The inputs of that pass, kept so that the next snapshots can reuse their views.
    inputs: Sequence[Node] = ()

    @staticmethod
    def begin(inputs: Sequence[Node] = ()) -> None:
        Step.serial, Step.sequence = next(serials), torch.autograd._get_sequence_nr()
        Step.inputs = inputs


#: The node for each real tensor, by its id, while anything uses the node.
_sources: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
#: The sources that have a history of PyTorch's, which can still be entered.
foreign: weakref.WeakSet[Node] = weakref.WeakSet()


def checked_type(tensor: Any) -> Type:
    """Return the type of a real tensor, if a recorded call can take it."""
    if type(tensor) not in PLAIN:
        raise Refusal(f"{type(tensor).__name__} is a subclass of Tensor")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_inference():
        raise Refusal("sparse, nested and inference tensors are not supported")
    if tensor.dtype not in DTYPES or tensor.is_neg():
        raise Refusal(f"{tensor.dtype} is not supported")
    step = tensor.grad_fn
    if step and step._sequence_nr() >= Step.sequence and spent_leaves(tensor) is None:
        raise Refusal(f"PyTorch has computed one of its arguments ({step.name()})")
    return type_of(tensor)


def source(tensor: Any, type: Type) -> Node:
    """Return the input that stands for a real tensor as it is now."""
    known = _sources.get(id(tensor))
    earlier = known.snapshot if known else None
    if earlier and earlier.tensor() is not tensor:
        earlier = None
    if known and earlier:
        if known.type is type and not earlier.changed():
            return known
        earlier.outdated = True
    node = _sources[id(tensor)] = Node(type, (), type)
    node.snapshot = Snapshot(tensor, type, earlier)
    if earlier:
        node.floor = 0
    if type.requires_grad and (tensor.grad_fn or has_hooks(tensor)):
        node.value = tensor  # Its gradient matters even if the user drops it.
        node.spent = spent_leaves(tensor)
        if tensor.grad_fn and node.spent is None:
            foreign.add(node)
    return node


def keep_alive(tensor: Any) -> None:
    """Have the recorded calls hold a real tensor, whose gradient a hook is about to wait for."""
    node = _sources.get(id(tensor))
    if node and node.snapshot and node.snapshot.tensor() is tensor:
        node.value = tensor


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad)


def usable(handle: Lazy) -> Node | None:
    """Return the node of a lazy tensor, unless it is left from an earlier step and is now real."""
    node = handle.node
    if node.serial < Step.serial and settle(handle):
        return None
    snapshot = (node.base or node).snapshot
    if snapshot and snapshot.changed():
        raise Refusal(_WRITTEN)
    return node


def node_for(tensor: Any) -> Node:
    return (type(tensor) is Lazy and usable(tensor)) or source(tensor, checked_type(tensor))


def _encoded(values: Iterable[Any], operands: list[Any], numbers: bool) -> list[Any]:
    """Return the template of `values`, and append their nodes and real tensors to `operands`."""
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
            bounds = value.start, value.stop, value.step
            template.append((slice, *[n if n is None else _index(n) for n in bounds]))
        elif isinstance(value, torch.Tensor):
            operands.append(value)
            template.append(checked_type(value))
        elif isinstance(value, tuple | list):
            container = list if isinstance(value, list) else tuple
            template.append((container, *_encoded(value, operands, numbers)))
        elif kind is bool:
            template.append((bool, value))
        elif kind is Constant:
            template.append((type(value.number), value.number))
        elif isinstance(value, np.floating | np.integer):
            template += _encoded([value.item()], operands, numbers)
        else:
            raise Refusal(f"an argument is of the class {kind.__name__}")
    return template


def _index(bound: Any) -> int:
    if type(bound) is int or isinstance(bound, np.integer):
        return operator.index(bound)
    raise Refusal(f"the bound of a slice is of the class {type(bound).__name__}")


class Constant:
    """A number that is compiled in, where the function would take it as an input."""

    def __init__(self, number: float) -> None:
        self.number = number


def record(function: Any, entry: Entry, args: Sequence[Any], kwargs: Any) -> Any:
    """Return the result of a call as lazy tensors, or raise `Refusal` with nothing changed."""
    if context := unusual_context():
        raise Refusal(f"{context} is not supported")
    operands: list[Any] = []
    writes, names = entry.writes, ()
    if kwargs:
        writes, names = writes or bool(kwargs.get("inplace")), tuple(kwargs)
        if kwargs.get("out") is not None:
            raise Refusal("out= is not supported")
        args = [*args, *kwargs.values()]
    template = tuple(_encoded(args, operands, entry.numbers))
    call = call_for(function, torch.is_grad_enabled(), template, names, writes)
    if call.refusal:
        raise Refusal(*call.refusal.args)
    if writes:
        return _record_write(call, args[0], operands)
    nodes = [x if type(x) is Node else source(x, t) for x, t in zip(operands, call.types)]  # noqa: B905
    for place in call.saves:
        (nodes[place].base or nodes[place]).saved = True
    if call.container is None:
        result = call.results[0]
        return _tensor(Node(call, nodes, result.type), result, nodes)
    bundle = Node(call, nodes, None)
    results = enumerate(call.results)
    return call.container([_tensor(Node(n, (bundle,), r.type), r, nodes) for n, r in results])


def _tensor(node: Node, result: Result, operands: Sequence[Node]) -> Any:
    if result.alias is None:
        if result.saved:
            node.saved = True
        return lazy_tensor(node)
    viewed = operands[result.alias]
    if result.same:
        return viewed.snapshot.tensor() if type(viewed.call) is Type else viewed.handle()  # type: ignore[union-attr]
    node.base = base = viewed.base or viewed
    handle = lazy_tensor(node)
    if type(base.call) is not Type:
        if not base.aliases:
            base.aliases = []
        base.aliases.append(node.handle)  # type: ignore[attr-defined]
    return handle


def _record_write(call: Call, target: Any, operands: list[Any]) -> Any:
    """Point `target` at a new node, which is right only if nothing else sees its memory."""
    result, old = call.results[0], operands[0]
    rest = zip(operands[1:], call.types[1:], strict=True)
    nodes = [x if type(x) is Node else source(x, type_) for x, type_ in rest]
    for place in call.saves:
        if place:
            (nodes[place - 1].base or nodes[place - 1]).saved = True
    if not call.grad and call.types[0].requires_grad:
        raise Refusal("a tensor that needs a gradient is written to under no_grad")
    if type(old) is not Node and target.requires_grad and target.is_leaf:
        raise Refusal
    if type(old) is Node:
        shared = old.base or old.saved or old.snapshot or any(a() is not None for a in old.aliases)
    else:
        shared = not result.type.requires_grad or not _is_alone(target)
    if shared or result.type.stride != call.types[0].stride:
        raise Refusal(f"{call.entry.name} writes to memory that is shared or saved for backward")
    former = None
    if type(old) is not Node or result.type.requires_grad != old.type.requires_grad:
        former = make_lazy(target, result.type)
    if type(old) is not Node:
        old = source(former, call.types[0])
        old.value = former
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
