"""Connect the operators to tensors' methods, and to NumPy's functions of the same names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim.core.dtypes import float64
from gradatim.core.tensor import Tensor, TracedFloat, table
from gradatim.ir.sizes import Size
from gradatim.ops import (
    arithmetic,
    bitwise,
    comparison,
    complex_parts,
    creation,
    cumulative,
    data_types,
    diagonals,
    distances,
    einsum,
    elementary,
    extrema,
    indexing,
    joining,
    manipulation,
    products,
    reduction,
    rounding,
    searching,
    selection,
    sorting,
    statistics,
)
from gradatim.ops.operands import as_operands, as_scalar, is_scalar

_FAMILIES = (
    arithmetic,
    bitwise,
    comparison,
    complex_parts,
    creation,
    cumulative,
    data_types,
    diagonals,
    distances,
    einsum,
    elementary,
    extrema,
    indexing,
    joining,
    manipulation,
    products,
    reduction,
    rounding,
    searching,
    selection,
    sorting,
    statistics,
)
OPERATORS: dict[str, Any] = {
    "bitwise_and": comparison.logical_and,
    "bitwise_or": comparison.logical_or,
    "bitwise_invert": comparison.logical_not,
} | {name: getattr(family, name) for family in _FAMILIES for name in family.__all__}
_NUMPY_NAMES = {
    "absolute": "abs",
    "concatenate": "concat",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "power": "pow",
}
_WRITERS = (np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis)


def _as_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_arrays, value))
    return np.asarray(value) if isinstance(value, Tensor) else value


def _on_arrays(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Let NumPy do what we have no operator for. Conversion raises if a gradient would be lost."""
    outputs = kwargs.get("out")
    if any(isinstance(out, Tensor) for out in (outputs if type(outputs) is tuple else [outputs])):
        raise TypeError("NumPy can't write to a tensor through out=. Use copy_ on the result.")
    return function(*_as_arrays(args), **{key: _as_arrays(arg) for key, arg in kwargs.items()})


def _counterpart(function: Any) -> Callable[..., Tensor] | None:
    return OPERATORS.get(_NUMPY_NAMES.get(function.__name__, function.__name__))


def _numpy_ufunc(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    ours = _counterpart(ufunc)
    if method == "at" and isinstance(args[0], Tensor):
        raise TypeError(f"np.{ufunc.__name__}.at can't write to a tensor. Assign to it instead.")
    if ours and method == "__call__" and not kwargs:
        return ours(*args)
    return _on_arrays(getattr(ufunc, method), args, kwargs)


def _numpy_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in (np.shape, np.ndim, np.size) and len(args) == 1 and not kwargs:
        return getattr(args[0], function.__name__)
    if function is np.transpose:
        axes = args[1] if len(args) > 1 else kwargs.get("axes")
        return args[0].T if axes is None else manipulation.permute_dims(args[0], axes)
    if function in _WRITERS and isinstance(args[0], Tensor):
        raise TypeError(f"np.{function.__name__} can't write to a tensor. Assign to it instead.")
    ours = _counterpart(function)
    if ours and "out" not in kwargs and not (function is np.where and len(args) == 1):
        return ours(*args, **kwargs)
    return _on_arrays(function, args, kwargs)


def _stays_a_float(name: str) -> Callable[..., Any]:
    """Return the method by which arithmetic among Python scalars, traced or not, gives one."""
    method = getattr(Tensor, name)

    def keeping_kind(self: TracedFloat, *others: Any) -> Any:
        if not all(map(is_scalar, others)):
            return method(self, *others)
        result = method(*as_operands(self, *others))
        result.__class__ = TracedFloat
        return result

    return keeping_kind


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(TracedFloat, f"__{_name}__", _stays_a_float(f"__{_name}__"))
    setattr(TracedFloat, f"__r{_name}__", _stays_a_float(f"__r{_name}__"))
    # A float is immutable: `a += b` makes a new one.
    setattr(TracedFloat, f"__i{_name}__", _stays_a_float(f"__{_name}__"))
for _name in ("neg", "pos", "abs"):
    setattr(TracedFloat, f"__{_name}__", _stays_a_float(f"__{_name}__"))


def _as_a_number(name: str, function: Callable[..., Tensor], reflected: bool) -> Callable[..., Any]:
    """Return the method by which a symbolic size is a scalar, where the result is no size."""
    among_sizes = getattr(Size, name, None)

    def method(self: Size, other: Any) -> Any:
        if among_sizes and isinstance(other, Size | int | np.integer):
            return among_sizes(self, other if isinstance(other, Size) else int(other))
        operands = [other, self] if reflected else [self, other]
        if not is_scalar(other):
            return function(*operands)
        result = function(*[as_scalar(x, float64) for x in operands])
        result.__class__ = TracedFloat
        return result

    return method


for _name, _function in {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "pow": arithmetic.pow,
}.items():
    setattr(Size, f"__{_name}__", _as_a_number(f"__{_name}__", _function, False))
    setattr(Size, f"__r{_name}__", _as_a_number(f"__r{_name}__", _function, True))


def _compared(name: str, function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Return the method by which a symbolic size is compared with each entry of a tensor."""
    among_sizes = getattr(Size, name)

    def method(self: Size, other: Any) -> Any:
        is_array = isinstance(other, Tensor | np.ndarray)
        return function(self, other) if is_array else among_sizes(self, other)

    return method


for _name, _function in {
    "__eq__": comparison.equal,
    "__ne__": comparison.not_equal,
    "__lt__": comparison.less,
    "__le__": comparison.less_equal,
    "__gt__": comparison.greater,
    "__ge__": comparison.greater_equal,
}.items():
    setattr(Size, _name, _compared(_name, _function))

table.provide(
    **OPERATORS,
    getitem=indexing.getitem,
    assign=indexing.assign,
    update=indexing.update,
    numpy_ufunc=_numpy_ufunc,
    numpy_function=_numpy_function,
)
