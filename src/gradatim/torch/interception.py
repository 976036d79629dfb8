"""The ways in which a call reaches us: the mode, a lazy tensor's methods, and the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, get_default_nowrap_functions
from torch.utils._pytree import tree_map_only

from gradatim.torch.dispatch import (
    METADATA,
    PASSES,
    dispatch,
    make_all_real,
    needs_gradient,
    on_pytorch,
)
from gradatim.torch.functions import TABLE, spellings
from gradatim.torch.lazy import (
    DISPATCH_KEY,
    Lazy,
    disguise,
    is_lazy,
    is_ordinary,
    tensors_in,
    undisguised,
)
from gradatim.torch.rewrites import REWRITES
from gradatim.torch.runs import current, ledgers
from gradatim.torch.sources import keep_alive

Tensor = torch.Tensor
_unseen = torch._C.DisableTorchFunction
_HOOKS = spellings("register_hook register_post_accumulate_grad_hook retain_grad")
_BASE_CLASSES = {Tensor, Lazy}


class RecordingMode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def]
        if not _BASE_CLASSES.issuperset(types):
            return _with_subclasses(function, types, args, kwargs or {})
        if Lazy in types or function in PASSES:
            return dispatch(function, args, kwargs or {})
        if function in METADATA or ledgers[-1].paused or not torch.is_grad_enabled():
            return function(*args, **kwargs) if kwargs else function(*args)
        if (function in TABLE or function in REWRITES) and needs_gradient(args, kwargs):
            return dispatch(function, args, kwargs or {})
        if function in _HOOKS:
            keep_alive(args[0])
        return on_pytorch(function, args, kwargs or {}, None)


def _with_subclasses(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Do as `Tensor.__torch_function__` does, which gives results the class of the arguments."""
    if function in METADATA and Lazy not in types:
        return function(*args, **kwargs)
    tensors, kinds = (
        tensors_in((args, kwargs)),
        [kind for kind in types if kind not in _BASE_CLASSES],
    )
    ordinary = len(kinds) == 1 and issubclass(kinds[0], Tensor) and is_ordinary(kinds[0])
    if not ordinary:
        make_all_real(tensors, f"{kinds[0].__name__} changes what PyTorch's functions do")
    if function not in PASSES and not any(map(is_lazy, tensors)):
        recording = ordinary and function in TABLE and torch.is_grad_enabled()
        with _unseen():
            recorded = recording and not current().paused and needs_gradient(tensors, None)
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
    if not _BASE_CLASSES.issuperset(types):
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
