"""Linear maps, look-ups and dropout."""

from typing import Any

from gradatim.core.conversion import as_tensor
from gradatim.core.dtypes import int64
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.nn.functional.arguments import (
    check_probability,
    class_numbers,
    delivered,
    setting,
)
from gradatim.ops.arguments import real_floats
from gradatim.ops.axes import integer
from gradatim.ops.comparison import where
from gradatim.ops.creation import arange
from gradatim.ops.known_values import values_of
from gradatim.ops.operands import Operand, cast
from gradatim.ops.selection import positions, take, unwrapped
from gradatim.random import uniform

__all__ = ["dropout", "embedding", "linear", "one_hot"]


@operator
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input @ weight.T + bias`."""
    x, weight = as_tensor(input), as_tensor(weight)
    if not (x.ndim and weight.ndim in (1, 2) and may_equal(x.shape[-1], weight.shape[-1])):
        raise ValueError(
            f"linear: the input {x.shape} doesn't fit the weight {weight.shape}. They must be "
            "(..., n_in) and (n_out, n_in)."
        )
    y = x @ weight.T
    return y if bias is None else y + bias


@operator
def _embedding(index: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    count = weight.shape[0]
    rows = take(weight, unwrapped(index), axis=0)
    if padding_idx is None:
        return rows
    if not -count <= padding_idx < count:
        raise IndexError(f"embedding: padding_idx {padding_idx} is no row of {weight.shape}.")
    return where((index == padding_idx % count)[..., None], rows.detach(), rows)


def embedding(input: Any, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """Return the rows of `weight` that `input` names. Row `padding_idx` gets no gradient."""
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: the weight must be a matrix, got the shape {weight.shape}.")
    return _embedding(class_numbers("embedding", input, weight.shape[0]), weight, padding_idx)


@operator
def _one_hot(index: Tensor, count: int) -> Tensor:
    return cast(positions(unwrapped(index), count)[..., None] == arange(count), int64)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """Return integers with a new last axis, along which only the entry that `tensor` names is 1.

    By default there is one class more than the largest entry, which then can't be traced.
    """
    if integer("one_hot", "num_classes", num_classes) == -1:
        num_classes = int(values_of(tensor, "one_hot without num_classes").max(initial=-1)) + 1
    if num_classes < 1:
        raise ValueError(f"one_hot: there must be at least one class, got {num_classes}.")
    return _one_hot(class_numbers("one_hot", tensor, num_classes), num_classes)


@operator
def _dropout(x: Tensor, draws: Tensor, p: float) -> Tensor:
    x = real_floats("dropout", x)
    return where(draws < p, 0, x / (1 - setting(p)))


def dropout(input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each entry with probability `p` and divide the others by `1 - p`, if `training`."""
    check_probability("dropout", p)
    x = as_tensor(input)
    if not training or (not isinstance(p, Tensor) and p == 0):
        return x
    return delivered(_dropout(x, uniform(0, 1, x.shape, "float32"), p), input, inplace)
