"""Tensors that stand for a node, and turn into ordinary ones in place."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gradatim.torch.graph import Node, Type

#: A dispatch key above autograd's that PyTorch leaves free. Lazy tensors carry it, so that one
#: which reaches an operator without passing through Python is caught in time.
DISPATCH_KEY = "TESTING_ONLY_GenericWrapper"

#: Every lazy tensor that may be alive.
handles: list[weakref.ref[Lazy]] = []


class Lazy(torch.Tensor):  # type: ignore[misc]
    """A tensor with a shape and a dtype but no memory. `dispatch.py` gives it its methods."""

    node: Node


class _Wrapper(torch.Tensor):  # type: ignore[misc]
    __torch_dispatch__ = classmethod(lambda *args: NotImplemented)


def _blank(type: Type) -> Any:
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


def alive() -> list[Lazy]:
    """Return the lazy tensors that exist, and forget the others."""
    found = {id(h): (ref, h) for ref in handles if type(h := ref()) is Lazy}
    handles[:] = [reference for reference, _ in found.values()]
    return [handle for _, handle in found.values()]


def make_real(handle: Any, tensor: Any) -> None:
    """Turn `handle` into `tensor`, with its history. The object `tensor` is used up."""
    torch._C._swap_tensor_impl(handle, tensor)
    handle.__class__ = torch.Tensor
    del handle.node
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


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict | slice):
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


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
    return getattr(tensor.grad_fn, "spent_leaves", None)
