"""Losses."""

import math
import warnings
from typing import Any

from gradatim import special
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.nn.functional.arguments import (
    check_probability,
    class_numbers,
    same_shape,
    setting,
    unwrapped,
)
from gradatim.ops.arguments import aligned_floats, check_choice, real_floats
from gradatim.ops.arithmetic import abs, square
from gradatim.ops.comparison import where
from gradatim.ops.creation import ones
from gradatim.ops.manipulation import moveaxis
from gradatim.ops.operands import Operand, as_operands, cast, fitted
from gradatim.ops.reduction import mean, sum
from gradatim.ops.selection import take, take_along_axis


def _reduced(name: str, losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    check_choice(name, "reduction", reduction, ("mean", "sum", "none"))
    if reduction == "mean":
        return mean(losses) if weights is None else sum(losses) / sum(weights)
    return sum(losses) if reduction == "sum" else losses


def _compared(name: str, input: Operand, target: Operand) -> list[Tensor]:
    x, y = as_operands(input, target)
    if x.ndim and y.ndim and not same_shape(x.shape, y.shape):
        warnings.warn(
            f"{name}: the input {x.shape} and the target {y.shape} differ in shape, so they "
            "broadcast, which is rarely meant. Reshape one of them.",
            stacklevel=3,
        )
    return [x, y]


@operator
def _mse_loss(x: Tensor, y: Tensor, reduction: str) -> Tensor:
    x, y = aligned_floats("mse_loss", x, y)
    return _reduced("mse_loss", square(x - y), reduction)


def mse_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """Return the mean of the squared differences, their "sum", or with "none" each of them."""
    x, y = _compared("mse_loss", input, target)
    return _mse_loss(x, y, reduction)


@operator
def _l1_loss(x: Tensor, y: Tensor, reduction: str) -> Tensor:
    x, y = aligned_floats("l1_loss", x, y)
    return _reduced("l1_loss", abs(x - y), reduction)


def l1_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """Return the mean of the absolute differences, their "sum", or with "none" each of them."""
    x, y = _compared("l1_loss", input, target)
    return _l1_loss(x, y, reduction)


@operator
def _cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    name, axis = "cross_entropy", min(1, x.ndim - 1)
    surprise = -special.log_softmax(moveaxis(real_floats(name, x), axis, -1), -1)
    count, dtype = surprise.shape[-1], surprise.dtype
    weight = ones(count, dtype) if weight is None else cast(weight, dtype)
    smooths = isinstance(smoothing, Tensor) or smoothing != 0
    if target.dtype.kind == "f":
        shares = moveaxis(fitted(target, x.shape), axis, -1)
        if smooths:
            shares = shares * (1 - smoothing) + ones((), dtype) / count * smoothing
        terms = where((shares == 0) & (surprise == math.inf), 0, shares * weight * surprise)
        return _reduced(name, sum(terms, -1), reduction)
    target = cast(fitted(target, surprise.shape[:-1]), dtypes.int64)
    kept = target != ignored
    index = unwrapped(where(kept, target, 0))
    weights = take(weight, index, axis=0)
    losses = weights * take_along_axis(surprise, index[..., None], axis=-1)[..., 0]
    if smooths:
        losses = losses * (1 - smoothing) + mean(weight * surprise, -1) * smoothing
    return _reduced(name, where(kept, losses, 0), reduction, where(kept, weights, 0))


def cross_entropy(
    input: Operand,
    target: Any,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross entropy of logits, whose classes lie along axis 1 (or their only axis).

    `target` holds class numbers, or probabilities in the shape of `input`.
    """
    name, x, target = "cross_entropy", as_tensor(input), as_tensor(target)
    check_probability(name, label_smoothing)
    axis = min(1, x.ndim - 1)
    numbered = target.dtype.kind != "f"
    expected = x.shape[:axis] + x.shape[axis + 1 :] if numbered else x.shape
    if not x.ndim or not same_shape(target.shape, expected):
        raise ValueError(
            f"{name}: the target {target._type} doesn't fit the logits {x.shape}. Give integer "
            "classes without the class axis, or floating-point probabilities with it."
        )
    weight = None if weight is None else as_tensor(weight)
    if weight is not None and not same_shape(weight.shape, (x.shape[axis],)):
        raise ValueError(f"{name}: expected {x.shape[axis]} weights, got the shape {weight.shape}.")
    if numbered:
        target = class_numbers(name, target, x.shape[axis], ignore_index)
    return _cross_entropy(x, target, weight, ignore_index, reduction, setting(label_smoothing))
