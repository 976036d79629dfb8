"""Attention."""

import math

from gradatim import special
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.nn.functional.arguments import setting
from gradatim.nn.functional.dense import dropout
from gradatim.ops.arguments import real_floats
from gradatim.ops.comparison import where
from gradatim.ops.creation import ones
from gradatim.ops.diagonals import tril
from gradatim.ops.elementary import sqrt
from gradatim.ops.operands import Operand, as_scalar, broadcasts, cast
from gradatim.ops.reduction import all
from gradatim.ops.repeating import repeat

__all__ = ["scaled_dot_product_attention"]


def _divides(size: int, whole: int) -> bool:
    return size != 0 and whole // size * size == whole


def _shared_heads(x: Tensor, query: Tensor) -> Tensor:
    if min(x.ndim, query.ndim) < 3 or not _divides(x.shape[-3], query.shape[-3]):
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
