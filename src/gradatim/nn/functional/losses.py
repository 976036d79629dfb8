"""Losses."""

import math
import warnings
from typing import Any

from gradatim import special
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.nn.functional.activations import logsigmoid
from gradatim.nn.functional.arguments import (
    check_probability,
    class_numbers,
    same_shape,
    setting,
)
from gradatim.ops.arguments import aligned_floats, check_choice, real_floats
from gradatim.ops.arithmetic import abs, square
from gradatim.ops.comparison import where
from gradatim.ops.creation import ones
from gradatim.ops.manipulation import moveaxis
from gradatim.ops.operands import Operand, as_operands, cast, fitted
from gradatim.ops.reduction import mean, sum
from gradatim.ops.selection import take, take_along_axis, unwrapped

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
]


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
def _huber_loss(x: Tensor, y: Tensor, reduction: str, delta: float) -> Tensor:
    if not isinstance(delta, Tensor) and not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}.")
    x, y = aligned_floats("huber_loss", x, y)
    gap = x - y
    losses = where(abs(gap) < delta, 0.5 * gap * gap, (abs(gap) - 0.5 * delta) * delta)
    return _reduced("huber_loss", losses, reduction)


def huber_loss(
    input: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Return half the squared differences, continued as straight lines beyond `delta`."""
    x, y = _compared("huber_loss", input, target)
    return _huber_loss(x, y, reduction, setting(delta))


@operator
def _smooth_l1_loss(x: Tensor, y: Tensor, reduction: str, beta: float) -> Tensor:
    if not isinstance(beta, Tensor) and not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, got {beta}.")
    x, y = aligned_floats("smooth_l1_loss", x, y)
    gap = x - y
    losses = where(abs(gap) < beta, 0.5 * gap * (gap / beta), abs(gap) - 0.5 * beta)
    return _reduced("smooth_l1_loss", losses, reduction)


def smooth_l1_loss(
    input: Operand, target: Operand, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """Return `huber_loss` with `delta=beta`, divided by `beta`. At zero that is `l1_loss`."""
    x, y = _compared("smooth_l1_loss", input, target)
    return _smooth_l1_loss(x, y, reduction, setting(beta))


def _weighted(shares: Tensor, surprise: Tensor) -> Tensor:
    """Return the product, in which an impossible outcome that has no share counts for nothing."""
    return where((shares == 0) & (surprise == math.inf), 0, shares * surprise)


@operator
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return the cross entropy of `sigmoid(input)` for the probabilities `target`."""
    name = "binary_cross_entropy_with_logits"
    x, target = real_floats(name, input), as_tensor(target)
    if not same_shape(x.shape, target.shape):
        raise ValueError(f"{name}: the target {target.shape} must have the shape {x.shape}.")
    target = cast(target, x.dtype)
    positive = target if pos_weight is None else target * as_tensor(pos_weight, x.dtype)
    losses = _weighted(positive, -logsigmoid(x)) + _weighted(1 - target, -logsigmoid(-x))
    losses = losses if weight is None else losses * as_tensor(weight, x.dtype)
    return _reduced(name, losses, reduction)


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
        return _reduced(name, sum(_weighted(shares * weight, surprise), -1), reduction)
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
