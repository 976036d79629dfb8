"""Tensors that stand for a node, and turn into ordinary ones in place."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradatim.torch.graph import Node, Type
from gradatim.torch.snapshots import last_step

#: A dispatch key above autograd's that PyTorch leaves free. Lazy tensors carry it, so that one
#: which reaches an operator without passing through Python is caught in time.
DISPATCH_KEY = "TESTING_ONLY_GenericWrapper"

_ATOMS = {int, float, bool, str, type(None)}
#: Every lazy tensor that may be alive.
handles: list[weakref.ref[Lazy]] = []
#: By their ids, those that have a class of the user's: that class, the node and a finaliser.
disguised: dict[int, tuple[type, Node, Any]] = {}


class Lazy(torch.Tensor):  # type: ignore[misc]
    """A tensor with a shape and a dtype but no memory. `interception.py` gives it its methods."""

    node: Node


class _Wrapper(torch.Tensor):  # type: ignore[misc]
    __torch_dispatch__ = classmethod(lambda *args: NotImplemented)


def _blank(type: Type) -> Any:
    """Make the tensor that `type.blank` caches."""
    keys = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(DISPATCH_KEY))
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        type.blank = _Wrapper._make_wrapper_subclass(
            _Wrapper,
            type.shape,
            type.stride,
            dtype=type.dtype,
            device=type.device,
            _extra_dispatch_keys=keys,
        ).data
    return type.blank


def lazy_tensor(node: Node) -> Lazy:
    type = node.type
    handle: Lazy = (_blank(type) if type.blank is None else type.blank).data
    if type.requires_grad:
        handle.requires_grad = True
    handle.__class__ = Lazy
    handle.node = node
    node.handle = reference = weakref.ref(handle)
    handles.append(reference)
    return handle


def is_lazy(value: Any) -> bool:
    return type(value) is Lazy or id(value) in disguised


def alive() -> list[Any]:
    """Return the lazy tensors that exist, and forget the others."""
    found = {id(h): (ref, h) for ref in handles if (h := ref()) is not None and is_lazy(h)}
    handles[:] = [reference for reference, _ in found.values()]
    return [handle for _, handle in found.values()]


def is_ordinary(kind: Any) -> bool:
    """Whether PyTorch's functions treat this class as they do `Tensor`, but for their results'."""
    return bool(
        getattr(kind.__torch_function__, "__func__", None)
        is torch.Tensor.__torch_function__.__func__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and kind.__basicsize__ == torch.Tensor.__basicsize__
    )


def disguise(handle: Any, kind: type) -> None:
    """Give a `Lazy` one of the user's classes. Its node is kept aside, where no copy takes it."""
    key = id(handle)
    disguised.pop(key, None)
    if kind is not torch.Tensor:
        disguised[key] = kind, handle.node, weakref.ref(handle, lambda _: disguised.pop(key, None))
        del handle.node
        handle.__class__ = kind


@contextlib.contextmanager
def undisguised(tensors: Iterable[Any]) -> Iterator[None]:
    """Make those that are lazy instances of `Lazy` for the block."""
    changed = []
    try:
        for tensor in tensors if disguised else ():
            if type(tensor) is not Lazy and id(tensor) in disguised:
                tensor.__class__, tensor.node = Lazy, disguised[id(tensor)][1]
                changed.append(tensor)
        yield
    finally:
        for tensor in changed:
            if type(tensor) is Lazy and id(tensor) in disguised:
                disguise(tensor, disguised[id(tensor)][0])


def make_real(handle: Any, tensor: Any) -> None:
    """Turn `handle` into `tensor`, with its history. The object `tensor` is used up."""
    torch._C._swap_tensor_impl(handle, tensor)
    del handle.node
    handle.__class__ = disguised.pop(id(handle), [torch.Tensor])[0]
    # C++ code may still hold the lazy tensor, which is now this object.
    tensor.successor = handle
    if tensor.requires_grad and tensor._use_count() > 1:
        tensor.register_hook(_refuse_gradient)


def make_lazy(tensor: Any, type: Type) -> Any:
    """Turn `tensor` into a lazy one that awaits its node, and return what it was."""
    former = (_blank(type) if type.blank is None else type.blank).data
    former.requires_grad = type.requires_grad
    torch._C._swap_tensor_impl(tensor, former)
    tensor.__class__ = Lazy
    handles.append(weakref.ref(tensor))
    return former


def _refuse_gradient(gradient: Any) -> None:
    raise RuntimeError(
        "A C++ extension was given a tensor that gradatim.torch had not yet computed, so its "
        "gradient would be lost. Call the extension through torch.ops or an autograd.Function."
    )


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors in nested arguments."""
    found, values = [], [value]
    for item in values:
        kind = type(item)
        if kind in _ATOMS:
            continue
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            values += () if _ATOMS.issuperset(map(type, item)) else item
        elif kind is slice or isinstance(item, dict):
            values += (item.start, item.stop, item.step) if kind is slice else item.values()
    return found


class Spent(torch.autograd.Function):  # type: ignore[misc]
    """The history of a value whose graph a backward pass has freed."""

    @staticmethod
    def forward(ctx: Any, boxed: list[Any], *leaves: Any) -> Any:
        # The value comes in a list, or the result would be a view that can't be written to.
        ctx.spent_leaves = leaves
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time (or directly access saved tensors "
            "after they have already been freed). Specify retain_graph=True in the first pass."
        )


@functools.cache
def _spent_named(name: str) -> Any:
    function: Any = type(name, (Spent,), {})
    function._backward_cls.__name__ = name
    return function


def with_spent_history(value: Any, name: str, leaves: Any) -> Any:
    """Return `value` as the result of a step called `name`, which a backward pass can't enter."""
    with torch.inference_mode(False), torch.enable_grad():
        anchor = leaves or [torch.empty(0, requires_grad=True)]
        return torch._C._FunctionBase.__dict__["apply"](_spent_named(name), [value], *anchor)


def spent_leaves(tensor: Any) -> Any:
    """Return the leaves behind a real tensor whose graph has been freed, or else `None`."""
    return getattr(last_step(tensor), "spent_leaves", None)
