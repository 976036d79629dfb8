"""From the user's data to tensors."""

from __future__ import annotations

import reprlib
import weakref
from numbers import Complex
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.context import grad_enabled, recorder, user_line
from gradatim.core.floats import TracedFloat
from gradatim.core.methods import table
from gradatim.core.subclasses import check_plain
from gradatim.core.tape import Step, result_step
from gradatim.core.tensor import Tensor, compact, wrap
from gradatim.ir import Array, DType, Node, array_type, constant
from gradatim.ir.node import NO_PARAMS

_SCALAR_TYPES = {dtype: array_type((), dtype) for dtype in dtypes.SUPPORTED}


def from_array(array: Array) -> Tensor:
    """Return a tensor for an array that nothing else holds. In a trace it is a constant."""
    current = recorder.get()
    if current:
        tensor: Tensor = current.adopt(constant(array))
        return tensor
    return wrap(array, array_type(array.shape, array.dtype))


def scalar(value: complex, dtype: DType) -> Tensor:
    """Return a tensor with no axes."""
    array = np.array(value, dtype)
    return from_array(array) if recorder.get() else wrap(array, _SCALAR_TYPES[dtype])


def scalar_type(x: Any) -> type:
    """Return the type of a Python scalar, or the one that a traced scalar stands for."""
    if type(x) is TracedFloat:
        return complex if x.dtype.kind == "c" else float
    return type(x)


def as_tensor(data: Any, dtype: Any = None) -> Tensor:
    """Return `data` as a tensor: itself if it is one, with its history, and otherwise a copy."""
    if dtype is None and type(data) is Tensor:
        return data
    current = recorder.get()
    if isinstance(data, Tensor):
        tensor = data
        if dtype is None and type(data) is TracedFloat:
            dtype = dtypes.with_scalar(dtypes.bool, scalar_type(data))
    elif current and isinstance(data, np.ndarray):
        check_plain(data)
        tensor = current.array(data)
    elif isinstance(data, list | tuple) and _holds_tensors(data):
        tensor = table.stack([as_tensor(item, dtype) for item in data])
    else:
        return from_array(_copied(data, dtype))
    if dtype is None or (
        tensor.dtype == dtypes.as_dtype(dtype) and type(tensor) is not TracedFloat
    ):
        return tensor
    converted: Tensor = table.astype(tensor, dtype)
    return converted


def _copied(data: Any, dtype: Any) -> Array:
    check_plain(data)
    array = np.asarray(data)
    kind = array.dtype.kind
    # NumPy would parse text, and make NaN of `None`.
    if kind not in "biufc" and not all(isinstance(x, Complex) for x in array.flat):
        raise TypeError(f"A tensor is made of numbers, got {reprlib.repr(data)}.")
    from_python = _is_python_data(data)
    if dtype is None and from_python and kind in "fc":
        dtype = dtypes.with_scalar(dtypes.bool, float if kind == "f" else complex)
    dtype = dtypes.as_dtype(array.dtype if dtype is None else dtype)
    dtypes.check_keeps_imaginary(array.dtype, dtype)
    # From Python's numbers, NumPy refuses one that the dtype can't hold, and doesn't wrap it.
    return np.array(data if from_python else array, dtype, order="C")


def _holds_tensors(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_tensors, data))
    return isinstance(data, Tensor)


def _is_python_data(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


def to_tensor(data: Any, dtype: Any = None, stop_gradient: bool = True) -> Tensor:
    """Return a new leaf with a copy of `data`. It has no history, even if `data` has."""
    tensor = detach(as_tensor(data, dtype))
    if not stop_gradient:
        if grad_enabled.get() and _is_computed(data):
            raise ValueError(
                f"{user_line()}: to_tensor(t, stop_gradient=False) would cut t from what it was "
                "computed from. Use gd.variable(t) to keep that history, or "
                "gd.variable(t.detach()) to cut it."
            )
        make_leaf(tensor)
    return tensor


def _is_computed(data: Any) -> bool:
    """Whether `data` holds a tensor that needs a gradient and is no leaf."""
    if isinstance(data, list | tuple):
        return any(map(_is_computed, data))
    if not isinstance(data, Tensor):
        return False
    tensor = data._local()
    while tensor._home and (outer := tensor._home.source_of(tensor)) is not None:
        tensor = outer
    return tensor._step is not None and tensor._step.rule is not None


def variable(data: Any, dtype: Any = None) -> Tensor:
    """Return a tensor to differentiate against. It keeps the history of `data`, if that has one.

    >>> radius = gd.variable(2.0)
    >>> x = gd.variable(3 * radius)
    >>> (slope,) = gd.grad(x**2, x, create_graph=True)
    >>> slope.item(), gd.grad(slope, radius)[0].item()
    (12.0, 6.0)
    """
    source = as_tensor(data, dtype)
    if not (grad_enabled.get() and source.requires_grad):
        return to_tensor(source, stop_gradient=False)
    tensor: Tensor = table.positive(source)
    tensor.retain_grads()
    return tensor


def detach(x: Tensor, /) -> Tensor:
    """Return the same value with no history."""
    x = as_tensor(x)._local()
    return x._home.adopt(fresh(x._value)) if x._home else wrap(compact(x._value), x._type)


def as_copy(result: Tensor) -> Tensor:
    """Return an operator's result, which is a copy in NumPy, in memory of its own size."""
    if result._home is None:
        result._value = compact(result._value)
    return result


def make_leaf(tensor: Tensor) -> None:
    """Start a history at a local tensor that has none."""
    if not tensor._type.inexact:
        raise TypeError(
            f"A tensor of {tensor._type} can't have a gradient: only floating-point ones can. "
            "Convert it with astype('float64') first."
        )
    tensor._step = Step(None, (), None, tensor._type)
    tensor._step.noted().owner = weakref.ref(tensor)
    if tensor._home:
        tensor._value = fresh(tensor._value)
        tensor._home.bind(tensor._step, tensor._value)


def fresh(node: Node) -> Node:
    """Return the value of `node` as a node that is no other, and that depends on nothing."""
    return Node(p.stop_gradient, (node,), NO_PARAMS, node.type)


def origin(node: Node) -> Node:
    """Return the node that `node` repeats, however often it was made `fresh`."""
    while node.op is p.stop_gradient:
        node = node.args[0]
    return node


def taped_node(tensor: Tensor) -> Node:
    """Return the node of a traced tensor, cut off if the tape has no history for it."""
    node: Node = tensor._value
    return node if tensor._step else fresh(node)


def make_result(tensor: Tensor, call: Step, index: int) -> Tensor:
    """Make a local tensor that has no history one of the results of `call`, and return it."""
    tensor._step = result_step(call, index, tensor._type)
    if tensor._home:
        tensor._home.bind(tensor._step, tensor._value)
    return tensor


table.provide(to_tensor=to_tensor, detach=detach, make_leaf=make_leaf)
