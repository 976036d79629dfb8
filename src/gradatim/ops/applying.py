"""Elementwise operators: how one is declared, and how its body applies a primitive."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, scalar
from gradatim.core.dispatch import Specialization, apply_to_one, apply_to_two
from gradatim.core.operator import emit, specialize, types_of
from gradatim.core.signatures import Signatures
from gradatim.core.tensor import Tensor
from gradatim.core.varying import VaryingSizes
from gradatim.ir.sizes import Size
from gradatim.ops.arguments import require_kinds
from gradatim.ops.operands import Operand, aligned, as_operands, as_scalar


def _elementwise(body: Callable[..., Tensor]) -> Callable[..., Specialization]:
    """Return a function that records `body` for the types of some tensors."""
    name, varying = body.__name__.lstrip("_"), VaryingSizes()

    def record(cache: Signatures[Specialization], key: Hashable, *args: Tensor) -> Any:
        function, _ = varying.find(
            [dtypes.get_default_dtype(), *[arg._type for arg in args]],
            lambda sizes: (specialize(name, lambda *xs: [body(*xs)], types_of(args, sizes)), None),
        )
        # A result that took the default dtype is right only until that changes.
        if any(arg._type.inexact for arg in args) or not function.types[0].inexact:
            cache.keep(key, function, function)
        return function

    return record


def unary(body: Callable[[Tensor], Tensor]) -> Callable[[Operand], Tensor]:
    """Declare an operator of one operand, which may be a scalar. Its calls cost the least."""
    cache = Signatures[Specialization]()
    record = _elementwise(body)

    @functools.wraps(body)
    def call(x: Any, /) -> Tensor:
        if type(x) is not Tensor:
            x = as_scalar(x, dtypes.int64) if type(x) is Size else as_tensor(x)
        return apply_to_one(cache.get(x._type) or record(cache, x._type, x), x)

    return call


def binary(body: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Operand, Operand], Tensor]:
    """Declare an operator of two operands, either of which may be a scalar."""
    cache = Signatures[Specialization]()
    record = _elementwise(body)

    @functools.wraps(body)
    def call(x1: Any, x2: Any, /) -> Tensor:
        if type(x1) is not Tensor or type(x2) is not Tensor:
            if type(x1) is Tensor and type(x2) in (float, int) and x1._type.inexact:
                x2 = scalar(x2, x1._type.dtype)
            elif type(x2) is Tensor and type(x1) in (float, int) and x2._type.inexact:
                x1 = scalar(x1, x2._type.dtype)
            else:
                x1, x2 = as_operands(x1, x2)
        key = (x1._type, x2._type)
        return apply_to_two(cache.get(key) or record(cache, key, x1, x2), x1, x2)

    return call


def applied(name: str, primitive: p.Elementwise, *operands: Tensor, **params: int) -> Tensor:
    """Broadcast and promote `operands`. Integers become floats if `primitive` takes no others."""
    args = aligned(name, *operands, inexact=set(primitive.kinds) <= set("fc"))
    require_kinds(name, args[0], primitive.kinds)
    return emit(primitive, *args, **params)
