"""Python floats, while they are traced."""

from collections.abc import Callable
from typing import Any

from gradatim.core.methods import table
from gradatim.core.tensor import Tensor


def _among_scalars(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def keeping_kind(self: Tensor, *others: Any) -> Tensor:
        result: Tensor = table.among_scalars(method, self, *others)
        return result

    return keeping_kind


class TracedFloat(Tensor):
    """A Python float that was passed to a compiled function. It still promotes as a float does.

    So does what arithmetic makes of it and other Python scalars, which may be complex. A float is
    immutable: `a += b` makes a new one.
    """

    __slots__ = ()

    __add__ = __iadd__ = _among_scalars(Tensor.__add__)
    __sub__ = __isub__ = _among_scalars(Tensor.__sub__)
    __mul__ = __imul__ = _among_scalars(Tensor.__mul__)
    __truediv__ = __itruediv__ = _among_scalars(Tensor.__truediv__)
    __floordiv__ = __ifloordiv__ = _among_scalars(Tensor.__floordiv__)
    __mod__ = __imod__ = _among_scalars(Tensor.__mod__)
    __pow__ = __ipow__ = _among_scalars(Tensor.__pow__)
    __radd__ = _among_scalars(Tensor.__radd__)
    __rsub__ = _among_scalars(Tensor.__rsub__)
    __rmul__ = _among_scalars(Tensor.__rmul__)
    __rtruediv__ = _among_scalars(Tensor.__rtruediv__)
    __rfloordiv__ = _among_scalars(Tensor.__rfloordiv__)
    __rmod__ = _among_scalars(Tensor.__rmod__)
    __rpow__ = _among_scalars(Tensor.__rpow__)
    __neg__ = _among_scalars(Tensor.__neg__)
    __pos__ = _among_scalars(Tensor.__pos__)
    __abs__ = _among_scalars(Tensor.__abs__)
