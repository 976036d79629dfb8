"""Calls that need a look at their arguments, or some work at once, before they are recorded.

Each rule takes the function and its arguments. It gives the result, raises `Fallback`, or gives
`NotImplemented` for a call that is not of its kind.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradatim.torch.calls import Fallback, unusual_context
from gradatim.torch.functions import TABLE, spellings
from gradatim.torch.graph import Type
from gradatim.torch.lazy import Lazy
from gradatim.torch.reads import settle
from gradatim.torch.recording import Constant, constant_like, record
from gradatim.torch.snapshots import as_array

Tensor = torch.Tensor
REWRITES: dict[Any, Callable[..., Any]] = {}
_BASIC = {slice, int, type(None), type(...)}


def _rule(names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda rule: REWRITES.update(dict.fromkeys(spellings(names), rule))


def _record(function: Any, *args: Any, **kwargs: Any) -> Any:
    return record(function, TABLE[function], args, kwargs)


def _named_arguments(names: str, args: Any, kwargs: Any) -> list[Any]:
    """Return the first arguments, which have these names, however they were given."""
    values = dict(zip(names.split(), args, strict=False)) | kwargs
    return [values.get(name) for name in names.split()]


@_rule("pow __pow__ __ipow__")
def _power(function: Any, *args: Any, **kwargs: Any) -> Any:
    # The usual exponents become products and roots.
    if len(args) == 2 and type(n := args[1]) in (int, float) and abs(n) <= 16 and n % 0.5 == 0:
        args = args[0], Constant(n)
    return record(function, TABLE[function], args, kwargs)


@_rule("ones_like zeros_like")
def _constant(function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or type(args[0]) is not Lazy or not _copy_is_dense(like := args[0].node.type):
        return NotImplemented
    if kwargs and not kwargs.items() <= {"dtype": like.dtype, "device": like.device}.items():
        return NotImplemented
    return constant_like(torch.ones if function is torch.ones_like else torch.zeros, like)


@functools.lru_cache(maxsize=1024)
def _copy_is_dense(like: Type) -> bool:
    return bool(torch.empty_like(like.empty()).is_contiguous())


@_rule("detach data")
def _detach(function: Any, *args: Any, **kwargs: Any) -> Any:
    lazy = args and type(args[0]) is Lazy and function.__name__ != "detach_"
    return _record(function, *args, **kwargs) if lazy else NotImplemented


@_rule("requires_grad_")
def _requires_grad(function: Any, tensor: Any, requires_grad: bool = True) -> Any:
    return tensor if requires_grad is True and tensor.requires_grad else NotImplemented


@_rule("to type_as view_as reshape_as expand_as")
def _like_another(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Pass on the other tensor's type alone, since the result doesn't depend on its values."""
    if len(args) == 2 and isinstance(other := args[1], Tensor):
        name = function.__name__
        if name in ("to", "type_as"):
            function, args = Tensor.to, (args[0], other.device, other.dtype)
        else:
            function, args = getattr(Tensor, name.removesuffix("_as")), (args[0], other.shape)
    if function not in TABLE:
        return NotImplemented
    if type(args[0]) is not Lazy and not args[0].requires_grad:
        return function(*args, **kwargs)
    return _record(function, *args, **kwargs)


@_rule("as_tensor")
def _as_tensor(function: Any, data: Any, dtype: Any = None, device: Any = None) -> Any:
    if type(data) is not Lazy:
        return NotImplemented
    return _record(Tensor.to, data, device or data.device, dtype or data.dtype)


@_rule("F.dropout")
def _dropout(
    function: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not 0 <= p <= 1 or unusual_context() or type(input) is not Lazy:
        return NotImplemented
    if not training or p == 0:
        return input
    # The mask is drawn now, so that the random stream is PyTorch's.
    mask = function(input.node.type.empty().fill_(1), p, True, inplace)
    # The draw can't be taken back, so the product falls back on its own if it must.
    return Lazy.__torch_function__(Tensor.mul_ if inplace else Tensor.mul, (Lazy,), (input, mask))


@_rule("F.batch_norm")
def _batch_norm(function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("training"):
        raise Fallback("batch_norm is supported only in evaluation mode")
    return _record(function, *args, **kwargs)


def _check_range(index: Any, size: int, least: int = 0) -> None:
    """Leave an index out of range to PyTorch, which raises at the user's line."""
    if type(index) is Lazy:
        settle(index)
    if type(index) is not Tensor or index.dtype not in (torch.int32, torch.int64):
        raise Fallback("an index is neither a mask nor a plain tensor of int32 or int64")
    if index.is_cpu and index.numel():
        values = as_array(index)
        if values.min() < least or values.max() >= size:
            raise Fallback


@_rule("index_select index_add gather scatter_add")
def _along_a_dimension(function: Any, *args: Any, **kwargs: Any) -> Any:
    input, dim, index = _named_arguments("input dim index", args, kwargs)
    if type(dim) is not int or not -input.dim() <= dim < input.dim():
        return NotImplemented
    _check_range(index, input.shape[dim])
    return _record(function, *args, **kwargs)


@_rule("F.embedding")
def _embedding(function: Any, input: Any, weight: Any, **options: Any) -> Any:
    _check_range(input, len(weight))
    return _record(function, input, weight, **options)


@_rule("__getitem__")
def _get_item(function: Any, x: Any, key: Any) -> Any:
    if not _is_basic(key):
        key = _advanced_key(x, key)
    return record(function, TABLE[function], (x, key), None)


@_rule("__setitem__")
def _set_item(function: Any, x: Any, key: Any, value: Any) -> Any:
    if not _is_basic(key):
        key = _advanced_key(x, key)
        indices = [part for part in key if isinstance(part, Tensor)]
        try:
            places = torch.stack([i.flatten() for i in torch.broadcast_tensors(*indices)], 1)
        except RuntimeError:
            raise Fallback from None
        if (places < 0).any() or len(places.unique(dim=0)) < len(places):
            raise Fallback("an assignment has negative or repeated indices")
    if type(value) in (int, float) and x.is_floating_point():
        value = torch.tensor(value, dtype=x.dtype, device=x.device)
    return _record(function, x, key, value)


def _is_basic(key: Any) -> bool:
    return _BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in _BASIC


def _advanced_key(x: Any, key: Any) -> tuple[Any, ...]:
    """Return `key` with ints, and checked tensors of indices, for its lists, arrays and masks."""
    parts = [_key_part(part) for part in (key if type(key) is tuple else (key,))]
    masks = [isinstance(part, Tensor) and part.dtype is torch.bool for part in parts]
    widths = [
        part.dim() if mask else int(part is not None and part is not ...)
        for part, mask in zip(parts, masks, strict=True)
    ]
    if sum(widths) > x.dim() or sum(part is ... for part in parts) > 1:
        raise Fallback("an index has too many parts")
    result: list[Any] = []
    axis = 0
    for part, mask, width in zip(parts, masks, widths, strict=True):
        if mask and part.shape != x.shape[axis : axis + width]:
            raise Fallback
        if isinstance(part, Tensor) and not mask:
            _check_range(part, x.shape[axis], -x.shape[axis])
        result += part.nonzero(as_tuple=True) if mask else [part]
        axis += x.dim() - sum(widths) if part is ... else width
    return tuple(result)


def _key_part(part: Any) -> Any:
    if type(part) in _BASIC:
        return part
    if type(part) is Lazy:
        settle(part)
    elif isinstance(part, np.ndarray | np.integer | range) or (
        type(part) in (list, tuple) and part and all(isinstance(n, int | np.integer) for n in part)
    ):
        array = np.array(part)
        part = torch.from_numpy(array) if array.dtype.kind in "bi" else part
    if type(part) is not Tensor or part.is_floating_point():
        raise Fallback(f"an index is of the class {type(part).__name__}")
    if part.dim() == 0 and part.dtype not in (torch.int32, torch.int64):
        raise Fallback("an index is a single bool")
    return part if part.dim() else int(part)
