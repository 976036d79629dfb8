"""The methods and Python operators of a tensor that only stand for a function of `gd`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

import numpy as np

from gradatim.core.foreign import TENSOR_MEMBERS, check_keywords, lacks
from gradatim.core.subclasses import check_elementwise
from gradatim.ir.sizes import Size

#: The class that has these methods, which is `Tensor`.
T = TypeVar("T")


class _Method(Protocol):
    """A function in the body of `Methods`, as a type checker should see it."""

    @overload
    def __get__(self, instance: None, owner: type[Methods[T]], /) -> Callable[..., T]: ...
    @overload
    def __get__(self, instance: Methods[T], owner: Any = None, /) -> Callable[..., T]: ...


class _Table:
    """The functions of higher layers that tensors' methods call. Those layers fill it."""

    if TYPE_CHECKING:  # At run time it would slow every look-up.

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def provide(self, **functions: Callable[..., Any]) -> None:
        vars(self).update(functions)


table = _Table()


def _binary(name: str, reflected: bool = False) -> _Method:
    functions, differs = vars(table), name in ("multiply", "pow")

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        if differs and type(other) is np.matrix:
            check_elementwise(other)
        return functions[name](other, self) if reflected else functions[name](self, other)

    return method


def _three_forms(name: str) -> tuple[_Method, _Method, _Method]:
    """Return the plain, the reflected and the in-place method for a binary operator."""

    def in_place(self: Any, other: Any) -> Any:
        return table.update(self, getattr(table, name), other)

    return _binary(name), _binary(name, reflected=True), in_place


def _method(name: str) -> _Method:
    functions = vars(table)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            check_keywords(name, kwargs)
        return functions[name](self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"Return `gd.{name}` of this tensor."
    return method


@lacks(TENSOR_MEMBERS)
class Methods(Generic[T]):
    """A base of `Tensor`."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _three_forms("add")
    __sub__, __rsub__, __isub__ = _three_forms("subtract")
    __mul__, __rmul__, __imul__ = _three_forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _three_forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_forms("floor_divide")
    __mod__, __rmod__, __imod__ = _three_forms("remainder")
    __pow__, __rpow__, __ipow__ = _three_forms("pow")
    __matmul__, __rmatmul__, __imatmul__ = _three_forms("matmul")
    __and__, __rand__, __iand__ = _three_forms("bitwise_and")
    __or__, __ror__, __ior__ = _three_forms("bitwise_or")
    __xor__, __rxor__, __ixor__ = _three_forms("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _three_forms("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _three_forms("bitwise_right_shift")
    __divmod__: Any = _binary("divmod")
    __rdivmod__: Any = _binary("divmod", reflected=True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("abs")
    __invert__, __round__ = _method("bitwise_invert"), _method("round")

    __hash__ = object.__hash__

    abs = _method("abs")
    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    astype = _method("astype")
    broadcast_to = _method("broadcast_to")
    ceil = _method("ceil")
    clip = _method("clip")
    conj = conjugate = _method("conj")
    cos = _method("cos")
    cosh = _method("cosh")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    detach = _method("detach")
    diagonal = _method("diagonal")
    dot = _method("dot")
    exp = _method("exp")
    expand_dims = _method("expand_dims")
    expm1 = _method("expm1")
    flip = _method("flip")
    floor = _method("floor")
    isfinite = _method("isfinite")
    isinf = _method("isinf")
    isnan = _method("isnan")
    log = _method("log")
    log1p = _method("log1p")
    matmul = _method("matmul")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero: Any = _method("nonzero")
    pow = _method("pow")
    prod = _method("prod")
    ravel = _method("ravel")
    reciprocal = _method("reciprocal")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    sign = _method("sign")
    sin = _method("sin")
    sinh = _method("sinh")
    split: Any = _method("split")
    sqrt = _method("sqrt")
    square = _method("square")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    tan = _method("tan")
    tanh = _method("tanh")
    tile = _method("tile")
    trace = _method("trace")
    var = _method("var")

    def reshape(self, *shape: Any, **options: Any) -> T:
        """Return `gd.reshape` of this tensor. The sizes may be given apart."""
        sizes = shape[0] if len(shape) == 1 else shape or options.pop("shape", ())
        result: T = table.reshape(self, sizes, **options)
        return result

    def transpose(self, *axes: Any) -> T:
        """Return `gd.transpose` of this tensor. The axes may be given apart."""
        together = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        result: T = table.transpose(self, axes[0] if together else axes or None)
        return result

    def copy(self) -> T:
        """Return a tensor with this value and this history, which is written to apart."""
        result: T = table.asarray(self, copy=True)
        return result

    def flatten(self) -> T:
        """Return a copy with one axis."""
        result: T = table.asarray(self.reshape(-1), copy=True)
        return result


_OPERANDS = (Methods, float, int, complex, Size, np.ndarray, np.generic, list, tuple)
