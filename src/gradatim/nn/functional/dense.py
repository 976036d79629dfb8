"""Linear maps, look-ups, dropout and attention."""

import math
from typing import Any

import numpy as np

from gradatim import special
from gradatim.core.context import recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.nn.functional.arguments import check_probability, delivered, setting
from gradatim.ops.arithmetic import sqrt
from gradatim.ops.comparison import where
from gradatim.ops.creation import ones
from gradatim.ops.joining import repeat
from gradatim.ops.operands import Operand, as_scalar, broadcasts, cast
from gradatim.ops.reduction import all
from gradatim.ops.selection import take, tril
from gradatim.random import uniform
from gradatim.special.arguments import real_floats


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


def class_numbers(name: str, numbers: Any, count: int, ignored: int | None = None) -> Tensor:
    """Return `numbers` as a tensor of integers, which must be below `count` and not negative."""
    tensor = as_tensor(numbers)
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"{name}: expected integer indices, got {tensor.dtype}.")
    if recorder.get() is None:
        values = np.asarray(tensor, copy=False)
        wrong = values[((values < 0) | (values >= count)) & (values != ignored)]
        if wrong.size:
            raise IndexError(f"{name}: the index {wrong[0]} is not between 0 and {count - 1}.")
    return tensor


def unwrapped(index: Tensor, count: int) -> Tensor:
    """Push negative indices out of range, so that they raise in compiled code too."""
    index = cast(index, np.dtype(np.int64))
    return where(index < 0, index - count, index)


@operator
def _embedding(index: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    count = weight.shape[0]
    rows = take(weight, unwrapped(index, count), axis=0)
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


def _shared_heads(x: Tensor, query: Tensor) -> Tensor:
    if (
        min(x.ndim, query.ndim) < 3
        or query.shape[-3] // x.shape[-3] * x.shape[-3] != query.shape[-3]
    ):
        raise ValueError(
            f"scaled_dot_product_attention: the heads (axis -3) of {x.shape} don't divide those "
            f"of the query, {query.shape}."
        )
    return repeat(x, query.shape[-3] // x.shape[-3], axis=-3)


@operator
def _attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    query = real_floats("scaled_dot_product_attention", query)
    factor = 1 / sqrt(as_scalar(query.shape[-1], query.dtype)) if scale is None else scale
    scores = (query * setting(factor)) @ key.mT
    if is_causal:
        scores = where(tril(ones(scores.shape[-2:], "bool")), scores, -math.inf)
    if mask is None:
        return special.softmax(scores, -1)
    if not broadcasts(mask.shape, scores.shape):
        raise ValueError(
            f"scaled_dot_product_attention: the mask {mask.shape} doesn't broadcast to the "
            f"scores, {scores.shape}."
        )
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"scaled_dot_product_attention: the mask must be boolean or float, not {mask.dtype}."
        )
    boolean = mask.dtype.kind == "b"
    scores = where(mask, scores, -math.inf) if boolean else scores + cast(mask, scores.dtype)
    blind = all(scores == -math.inf, axis=-1, keepdims=True)
    return where(blind, 0, special.softmax(where(blind, 0, scores), -1))


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(scale * query @ key.mT + attn_mask) @ value`.

    A boolean mask is true where a query may attend. A query that may attend to nothing gives zeros.
    """
    q, k, v = map(as_tensor, (query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < 2 or not (
        may_equal(q.shape[-1], k.shape[-1]) and may_equal(k.shape[-2], v.shape[-2])
    ):
        raise ValueError(
            "scaled_dot_product_attention: expected the shapes (..., L, E), (..., S, E) and "
            f"(..., S, V), got {q.shape}, {k.shape} and {v.shape}."
        )
    if enable_gqa:
        k, v = _shared_heads(k, q), _shared_heads(v, q)
    mask = None if attn_mask is None else as_tensor(attn_mask)
    return dropout(_attention_weights(q, k, mask, is_causal, scale), dropout_p) @ v
