"""Python's and NumPy's floats, while they are traced."""

import math
import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.methods import table
from gradatim.core.tensor import Tensor


def _are_numbers(operands: Any) -> bool:
    return all(isinstance(x, TracedNumber | Number | np.generic) for x in operands)


def _among_scalars(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def keeping_kind(self: Tensor, *others: Any) -> Tensor:
        result: Tensor = table.among_scalars(method, self, *others)
        if type(result) is Tensor and _are_numbers(others):
            result.__class__ = TracedNumber
        return result

    return keeping_kind


def _comparison(method: Callable[..., Any]) -> Callable[..., Any]:
    def compare(self: Tensor, other: Any) -> Any:
        result = method(self, other)
        if isinstance(result, Tensor) and result._home and _are_numbers([other]):
            answer = result._home.look(result, bool)
            return result if answer is None else answer
        return result

    return compare


def _looking(question: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that answers as the number would. Only that answer is then guarded."""

    def method(self: "TracedNumber", *args: Any) -> Any:
        as_number = self._as_number
        home = self._home if recorder.get() else None
        answer = home and home.look(self, lambda value: question(as_number(value), *args))
        return otherwise(self, *args) if answer is None else answer

    return method


def _unknown(self: Tensor, *args: Any) -> Any:
    return self._array("Python's arithmetic")


class TracedNumber(Tensor):
    """A NumPy float that was passed to a compiled function, or what arithmetic makes of it.

    It is immutable: `a += b` makes a new one. Where Python looks at it, it acts as its value.
    """

    __slots__ = ()
    _as_number = staticmethod(operator.itemgetter(()))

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

    __eq__, __ne__ = _comparison(Tensor.__eq__), _comparison(Tensor.__ne__)
    __lt__, __le__ = _comparison(Tensor.__lt__), _comparison(Tensor.__le__)
    __gt__, __ge__ = _comparison(Tensor.__gt__), _comparison(Tensor.__ge__)

    __bool__ = _looking(bool, Tensor.__bool__)
    __int__ = _looking(int, Tensor.__int__)
    __round__ = _looking(round, _unknown)
    __floor__ = _looking(math.floor, _unknown)
    __ceil__ = _looking(math.ceil, _unknown)
    __trunc__ = _looking(math.trunc, _unknown)
    __hash__ = _looking(hash, object.__hash__)
    __repr__ = _looking(repr, Tensor.__repr__)
    __str__ = _looking(str, Tensor.__repr__)
    __format__ = _looking(format, Tensor.__format__)
    is_integer = _looking(operator.methodcaller("is_integer"), _unknown)
    number = _looking(lambda number: number, _unknown)

    def example(self) -> Any:
        """Return some number of the type that this stands for."""
        return self._as_number(np.zeros((), self.dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *args, **kwargs)
        if type(result) is Tensor and _are_numbers(args):
            result.__class__ = TracedNumber
        return result


class TracedFloat(TracedNumber):
    """The same for a Python float or complex. It still promotes as one does."""

    __slots__ = ()
    _as_number = staticmethod(operator.methodcaller("item"))
