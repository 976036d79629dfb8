"""Linear maps, look-ups and dropout."""

from typing import Any

from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.nn.functional.arguments import (
    check_probability,
    class_numbers,
    delivered,
    setting,
    unwrapped,
)
from gradatim.ops.arguments import real_floats
from gradatim.ops.comparison import where
from gradatim.ops.operands import Operand
from gradatim.ops.selection import take
from gradatim.random import uniform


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
