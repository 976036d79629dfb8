"""Apply an elementwise primitive in the body of an operator."""

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.operands import aligned

_KINDS = {"b": "boolean", "i": "integer", "f": "real floating-point", "c": "complex"}


def require_kinds(name: str, x: Tensor, kinds: str) -> None:
    """Raise `TypeError` unless the dtype of `x` is of one of NumPy's `kinds`."""
    if x.dtype.kind not in kinds:
        allowed = " or ".join(word for kind, word in _KINDS.items() if kind in kinds)
        raise TypeError(
            f"{name}: {x.dtype} is not supported. Convert to a dtype that is {allowed}."
        )


def applied(name: str, primitive: p.Elementwise, *operands: Tensor, **params: int) -> Tensor:
    """Broadcast and promote `operands`. Integers become floats if `primitive` takes no others."""
    args = aligned(name, *operands, inexact=set(primitive.kinds) <= set("fc"))
    require_kinds(name, args[0], primitive.kinds)
    return emit(primitive, *args, **params)
