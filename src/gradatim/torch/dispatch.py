"""Decide for each call whether it is recorded, reads a value, or falls back on PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, get_default_nowrap_functions, resolve_name
from torch.utils._pytree import tree_map_only

from gradatim.torch import gradients
from gradatim.torch.calls import Refusal
from gradatim.torch.functions import TABLE, spellings
from gradatim.torch.lazy import (
    DISPATCH_KEY,
    Lazy,
    disguise,
    disguised,
    is_lazy,
    is_ordinary,
    spent_leaves,
    tensors_in,
    undisguised,
)
from gradatim.torch.programs import NotFinite
from gradatim.torch.reads import is_finished, settle, value_of, with_history
from gradatim.torch.recording import record
from gradatim.torch.replay import run_all_on_pytorch
from gradatim.torch.rewrites import REWRITES
from gradatim.torch.runs import current, ledgers
from gradatim.torch.sources import keep_alive, shares_memory_with_source

Tensor = torch.Tensor
_unseen = torch._C.DisableTorchFunction
_sequence = torch.autograd._get_sequence_nr

#: What a lazy tensor answers as it is.
_METADATA = spellings(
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
_HOOKS = spellings("register_hook register_post_accumulate_grad_hook retain_grad")


_OURS = {Tensor, Lazy}


def _tensor_backward(self: Any, gradient: Any = None, **options: Any) -> None:
    gradients.backward(self, gradient, **options)


_PASSES: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: gradients.grad,
    torch.autograd.backward: gradients.backward,
    Tensor.backward: _tensor_backward,
}


class Recording(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def]
        if not _OURS.issuperset(types):
            return _with_subclasses(function, types, args, kwargs or {})
        if Lazy in types or function in _PASSES:
            return dispatch(function, args, kwargs or {})
        if function in _METADATA or ledgers[-1].paused or not torch.is_grad_enabled():
            return function(*args, **kwargs) if kwargs else function(*args)
        if (function in TABLE or function in REWRITES) and _needs_gradient(args, kwargs):
            return dispatch(function, args, kwargs or {})
        if function in _HOOKS:
            keep_alive(args[0])
        return on_pytorch(function, args, kwargs or {}, None)


def _with_subclasses(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Do as `Tensor.__torch_function__` does, which gives results the class of the arguments."""
    if function in _METADATA and Lazy not in types:
        return function(*args, **kwargs)
    tensors, kinds = tensors_in((args, kwargs)), [kind for kind in types if kind not in _OURS]
    ordinary = len(kinds) == 1 and issubclass(kinds[0], Tensor) and is_ordinary(kinds[0])
    if not ordinary:
        make_all_real(tensors, f"{kinds[0].__name__} changes what PyTorch's functions do")
    if function not in _PASSES and not any(map(is_lazy, tensors)):
        recording = ordinary and function in TABLE and torch.is_grad_enabled()
        with _unseen():
            recorded = recording and not current().paused and _needs_gradient(tensors, None)
        if not recorded:
            return on_pytorch(function, args, kwargs, None)

    def converted(result: Any) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(map(converted, result))
        if type(result) is Lazy and not any(result is x for x in tensors):
            disguise(result, kinds[0])
        elif isinstance(result, Tensor) and not isinstance(result, kinds[0]):
            return torch.Tensor.as_subclass(result, kinds[0])
        return result

    with undisguised(tensors):
        result = dispatch(function, args, kwargs)
    return (
        converted(result) if ordinary and function not in get_default_nowrap_functions() else result
    )


def _needs_gradient(args: Any, kwargs: Any) -> bool:
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Tensor):
            if arg.requires_grad:
                return True
        elif type(arg) in (list, tuple) and _needs_gradient(tensors_in(arg), None):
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
            needed = isinstance(args[0], Tensor) and _needs_gradient(args, kwargs)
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
    refusal = None
    with _unseen():
        try:
            if rewrite := REWRITES.get(function):
                result = rewrite(function, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            elif entry:
                return record(function, entry, args, kwargs)
            elif function in _METADATA:
                return function(*args, **kwargs)
            elif function in _PASSES:
                return _PASSES[function](*args, **kwargs)
        except Refusal as error:
            refusal = error
        if function in _PASSES:
            assert refusal
            if refusal.args:
                current().refuse(str(refusal), excused=type(refusal) is NotFinite)
            run_all_on_pytorch()
        else:
            args, kwargs = _real_arguments(function, args, kwargs, refusal)
    if function not in _PASSES:
        return on_pytorch(function, args, kwargs, str(refusal) if refusal else None)
    result = function(*args, **kwargs)
    if not kwargs.get("create_graph") or function is not torch.autograd.grad:
        with _unseen():
            gradients.end_step(compiled=False)
    return result


def _real_arguments(function: Any, args: Any, kwargs: Any, refusal: Refusal | None) -> Any:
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
    if refusal is None or refusal.args:
        current().refuse(str(refusal or f"{_name(function)} is not supported"))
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


def _below_python(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator that C++ code has called on a lazy tensor."""
    make_all_real((args, kwargs), f"{operator} is called from C++")

    def real(tensor: Any) -> Any:
        tensor = getattr(tensor, "successor", tensor)
        if DISPATCH_KEY in str(torch._C._dispatch_keys(tensor)):
            raise RuntimeError(
                f"{operator} was given a copy of a tensor that gradatim.torch had not yet "
                "computed. Run this part outside accelerate()."
            )
        return tensor

    with _unseen():
        args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
        return operator(*args, **kwargs)


_library = torch.library.Library("_", "IMPL")
_library.fallback(_below_python, DISPATCH_KEY)


def _operator(function: Any, inherited: Any) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if type(other) in (Lazy, float, int, Tensor):
            return dispatch(function, (self, other), {})
        return inherited(self, other)

    return method


def _torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if not _OURS.issuperset(types):
        return _with_subclasses(function, types, args, kwargs or {})
    return dispatch(function, args, kwargs or {})


Lazy.__torch_function__ = classmethod(_torch_function)
Lazy.is_leaf = property(lambda self: not self.node.type.requires_grad)
# The commonest calls skip PyTorch's parsing of arguments, which costs as much as recording them.
Lazy.shape = property(lambda self: self.node.type.shape)
Lazy.dim = lambda self: len(self.node.type.shape)
for _dunder, _function in {
    "add": Tensor.add,
    "radd": Tensor.add,
    "sub": Tensor.sub,
    "rsub": Tensor.__rsub__,
    "mul": Tensor.mul,
    "rmul": Tensor.mul,
    "truediv": Tensor.div,
    "pow": Tensor.pow,
}.items():
    setattr(Lazy, f"__{_dunder}__", _operator(_function, getattr(Tensor, f"__{_dunder}__")))
