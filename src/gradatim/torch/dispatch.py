"""Decide for each call whether it is recorded, reads a value, or falls back on PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import resolve_name
from torch.utils._pytree import tree_map_only

from gradatim.torch import gradients
from gradatim.torch.calls import Fallback
from gradatim.torch.functions import TABLE, spellings
from gradatim.torch.lazy import Lazy, disguised, spent_leaves, tensors_in, undisguised
from gradatim.torch.programs import NotFinite
from gradatim.torch.reads import is_finished, settle, value_of, with_history
from gradatim.torch.recording import record
from gradatim.torch.replay import run_all_on_pytorch
from gradatim.torch.rewrites import REWRITES
from gradatim.torch.runs import current
from gradatim.torch.sources import shares_memory_with_source

Tensor = torch.Tensor
_unseen = torch._C.DisableTorchFunction
_sequence = torch.autograd._get_sequence_nr

#: What a lazy tensor answers as it is.
METADATA = spellings(
    "shape ndim dtype device layout requires_grad is_cuda is_cpu is_meta is_mps is_xpu is_sparse "
    "is_sparse_csr is_nested is_quantized is_mkldnn itemsize nbytes retains_grad dim ndimension "
    "size numel nelement stride is_contiguous is_floating_point is_complex is_conj is_neg "
    "is_inference element_size get_device result_type is_same_size __len__ __dir__"
)
#: These read only the type of their first argument.
_MAKERS = spellings(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like new new_empty "
    "new_zeros new_ones new_full new_tensor"
)
#: These read values, and give what has no gradient and shares no memory.
_READS = spellings(
    "item tolist __bool__ __float__ __int__ __index__ __complex__ __contains__ equal allclose "
    "isclose is_nonzero argmax argmin argsort argwhere nonzero count_nonzero all any long int "
    "bucketize searchsorted tensor"
)
_PRINTS = spellings("__repr__ __format__")
#: Even under `no_grad`, these need more of a tensor than its values.
_INTROSPECTION = spellings("register_hook retain_grad data_ptr storage untyped_storage")


def _tensor_backward(self: Any, gradient: Any = None, **options: Any) -> None:
    gradients.backward(self, gradient, **options)


PASSES: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: gradients.grad,
    torch.autograd.backward: gradients.backward,
    Tensor.backward: _tensor_backward,
}


def needs_gradient(args: Any, kwargs: Any) -> bool:
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Tensor):
            if arg.requires_grad:
                return True
        elif type(arg) in (list, tuple) and needs_gradient(tensors_in(arg), None):
            return True
    return False


def _name(function: Any) -> str:
    name = resolve_name(function) or getattr(function, "__name__", str(function))
    return str(name).removesuffix(".__get__")


def _before_a_write(function: Any, args: Any, kwargs: Any) -> None:
    """A write that changes a tensor's history can't be rewound, so its readers must run first."""
    name = function.__name__
    writes = not name.startswith("__") or name.startswith(("__i", "__setitem"))
    if writes and name != "requires_grad_" and args and torch.is_grad_enabled():
        with _unseen():
            needed = isinstance(args[0], Tensor) and needs_gradient(args, kwargs)
            if needed and shares_memory_with_source(args[0]):
                run_all_on_pytorch()


def on_pytorch(function: Any, args: Any, kwargs: Any, reason: str | None) -> Any:
    """Call PyTorch on real tensors, and note it if that makes history."""
    if getattr(function, "__name__", "").endswith("_") or kwargs.get("inplace"):
        _before_a_write(function, args, kwargs)
    before = _sequence()
    result = function(*args, **kwargs)
    if _sequence() != before and not current().has_cause():
        with _unseen():
            needing = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
            if any(spent_leaves(x) is None for x in needing):
                current().refuse(reason or f"{_name(function)} is not supported")
    return result


def dispatch(function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    entry = TABLE.get(function)
    fallback = None
    with _unseen():
        try:
            if rewrite := REWRITES.get(function):
                result = rewrite(function, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            elif entry:
                return record(function, entry, args, kwargs)
            elif function in METADATA:
                return function(*args, **kwargs)
            elif function in PASSES:
                return PASSES[function](*args, **kwargs)
        except Fallback as error:
            fallback = type(error)(*error.args)  # Without the frames, which hold tensors.
        if function in PASSES:
            assert fallback
            if fallback.args:
                current().refuse(str(fallback), excused=type(fallback) is NotFinite)
            run_all_on_pytorch()
            by_place = function is torch.autograd.grad and len(args) > 1
            gradients.check_stand_ins(args[:1], args[1] if by_place else kwargs.get("inputs"))
        else:
            args, kwargs = _real_arguments(function, args, kwargs, fallback)
    if function not in PASSES:
        return on_pytorch(function, args, kwargs, str(fallback) if fallback else None)
    result = function(*args, **kwargs)
    if not kwargs.get("create_graph") or function is not torch.autograd.grad:
        with _unseen():
            gradients.end_step(compiled=False)
    return result


def _real_arguments(function: Any, args: Any, kwargs: Any, fallback: Fallback | None) -> Any:
    """Return arguments that PyTorch can take. Only a call that needs their history falls back."""

    def replaced(real: Callable[[Any], Any]) -> Any:
        def replace(handle: Any) -> Any:
            value = real(handle.node)
            if id(handle) in disguised:
                value.__class__ = disguised[id(handle)][0]
                vars(value).update({k: v for k, v in vars(handle).items() if k != "node"})
            return value

        return tree_map_only(Lazy, replace, (args, kwargs))

    if function in _MAKERS and args and type(args[0]) is Lazy:
        args = (args[0].node.type.empty(), *args[1:])
    if function in _READS or (function is Tensor.numpy and kwargs.get("force")):
        return replaced(lambda node: value_of(node, kept=function is Tensor.numpy))
    if function in _PRINTS:
        return replaced(functools.partial(with_history, kept=False))
    handles = [x for x in tensors_in((args, kwargs)) if type(x) is Lazy]
    if all(is_finished(handle.node) for handle in handles):
        for handle in handles:
            if type(handle) is Lazy:
                settle(handle)
        return args, kwargs
    if not torch.is_grad_enabled() and _reads_only(function, args, kwargs):
        return replaced(value_of)
    if fallback is None or fallback.args:
        current().refuse(str(fallback or f"{_name(function)} is not supported"))
    run_all_on_pytorch()
    return args, kwargs


def _reads_only(function: Any, args: Any, kwargs: Any) -> bool:
    name = getattr(function, "__name__", "_")
    if function in _INTROSPECTION or name == "__set__" or kwargs.get("out") is not None:
        return False
    special = name.endswith("_") or kwargs.get("inplace")
    return not special or not any(type(x) is Lazy for x in tensors_in(args[:1] or kwargs))


def make_all_real(arguments: Any, reason: str) -> None:
    """Prepare the arguments of something that no hook of PyTorch's can see into."""
    with _unseen(), undisguised(tensors := tensors_in(arguments)):
        for handle in tensors:
            if type(handle) is Lazy and not settle(handle):
                if torch.is_grad_enabled():
                    current().refuse(reason)
                run_all_on_pytorch()
