"""Limit the size of gradients."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradatim.core.context import no_grad
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ops import reduction
from gradatim.ops.creation import zeros
from gradatim.ops.extrema import clip, maximum
from gradatim.optim.groups import in_range
from gradatim.optim.parts import as_reals, from_reals

# As in PyTorch, so that the steps are the same.
_NORM_OFFSET = 1e-6


def norm_of(gradients: Sequence[Tensor], order: float = 2.0) -> Tensor:
    """Return the norm of all the entries together, in float64, where float32 can't overflow."""
    sizes = [abs(gradient).astype(np.float64) for gradient in gradients if gradient.size]
    if not sizes:
        return zeros((), np.float64)
    if order == math.inf:
        return functools.reduce(maximum, map(reduction.max, sizes))
    total = functools.reduce(Tensor.__add__, [reduction.sum(size**order) for size in sizes])
    return total ** (1 / order)


def scaled_to(gradients: Sequence[Tensor], norm: Tensor, limit: Tensor) -> list[Tensor]:
    factor = clip(limit / (norm + _NORM_OFFSET), max=1)
    return [gradient * factor.astype(gradient.dtype) for gradient in gradients]


def clamped(gradient: Tensor, limit: Tensor) -> Tensor:
    return from_reals(clip(as_reals(gradient), -limit, limit), gradient)


def _limit(name: str, argument: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) and value != math.inf:
        in_range(name, argument, value)
    return as_tensor(value, np.float64)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> dict[Tensor, Tensor]:
    items = [parameters] if isinstance(parameters, Tensor) else parameters
    return {item: gradient for item in items if (gradient := item.grad) is not None}


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: float = 2.0
) -> Tensor:
    """Scale each `.grad` so that their joint norm is at most `max_norm`. Return what it was."""
    limit = _limit("clip_grad_norm_", "max_norm", max_norm)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be above 0, got {norm_type}.")
    found = _gradients(parameters)
    gradients = list(found.values())
    norm = norm_of(gradients, norm_type)
    for parameter, gradient in zip(found, scaled_to(gradients, norm, limit), strict=True):
        parameter.grad = gradient
    return norm


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor) -> None:
    """Bring each entry of each `.grad` to between `-clip_value` and `clip_value`."""
    limit = _limit("clip_grad_value_", "clip_value", clip_value)
    for parameter, gradient in _gradients(parameters).items():
        parameter.grad = clamped(gradient, limit)
