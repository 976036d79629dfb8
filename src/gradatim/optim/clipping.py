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
from gradatim.ops.comparison import where
from gradatim.ops.creation import full, zeros, zeros_like
from gradatim.ops.extrema import clip, maximum
from gradatim.optim.groups import in_range
from gradatim.optim.parts import as_reals, from_reals
from gradatim.optim.peers import Peers, peers_of

# As in PyTorch, so that the steps are the same.
_NORM_OFFSET = 1e-6


def norm_of(gradients: Sequence[Tensor], order: float = 2.0) -> Tensor:
    """Return the norm of all the entries together, in the widest of their precisions."""
    sizes = [abs(gradient) for gradient in gradients if gradient.size]
    if not sizes:
        return zeros(())
    largest = functools.reduce(maximum, map(reduction.max, sizes))
    if order == math.inf:
        return largest
    # Unscaled, the powers could overflow or underflow.
    unit = where((largest > 0) & (largest < math.inf), largest, 1)
    sums = [reduction.sum((size.astype(unit.dtype) / unit) ** order) for size in sizes]
    return unit * functools.reduce(Tensor.__add__, sums) ** (1 / order)


def scaled_to(gradients: Sequence[Tensor], norm: Tensor, limit: Tensor) -> list[Tensor]:
    factor = clip(limit.astype(norm.dtype) / (norm + _NORM_OFFSET), max=1)
    return [gradient * factor.astype(gradient.dtype) for gradient in gradients]


def clamped(gradient: Tensor, limit: Tensor) -> Tensor:
    reals = as_reals(gradient)
    limit = limit.astype(reals.dtype)
    return from_reals(clip(reals, -limit, limit), gradient)


def _limit(name: str, argument: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) and value != math.inf:
        in_range(name, argument, value)
    return as_tensor(value, np.float64)


class _Gradients:
    """Each `.grad` as a step would see it: under `DataParallel`, its mean over the processes."""

    def __init__(self, parameters: Tensor | Iterable[Tensor]) -> None:
        self.values: dict[Tensor, Tensor] = {}
        #: The weight of the processes that have that gradient at all.
        self._shares: dict[Tensor, Tensor] = {}
        groups: dict[Peers, list[Tensor]] = {}
        for item in [parameters] if isinstance(parameters, Tensor) else parameters:
            if (peers := peers_of(item)) and item.requires_grad:
                groups.setdefault(peers, []).append(item)
            elif item.grad is not None:
                self.values[item] = item.grad
        for peers, items in groups.items():
            own = [as_reals(zeros_like(x) if x.grad is None else x.grad) for x in items]
            present = [full((), x.grad is not None, dtype=own[0].dtype) for x in items]
            means = peers.averaged(own + present)
            self.values |= {x: from_reals(mean, x) for x, mean in zip(items, means, strict=False)}
            self._shares |= zip(items, means[len(items) :], strict=True)

    def write(self, gradients: Iterable[Tensor]) -> None:
        """Set each `.grad` that there is, so that a step sees these."""
        for parameter, gradient in zip(self.values, gradients, strict=True):
            if (share := self._shares.get(parameter)) is not None:
                gradient = gradient / where(share > 0, share, 1).astype(gradient.dtype)
            if parameter.grad is not None:
                parameter.grad = gradient


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: float = 2.0
) -> Tensor:
    """Scale each `.grad` so that their joint norm is at most `max_norm`. Return what it was."""
    limit = _limit("clip_grad_norm_", "max_norm", max_norm)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be above 0, got {norm_type}.")
    found = _Gradients(parameters)
    gradients = list(found.values.values())
    norm = norm_of(gradients, norm_type)
    found.write(scaled_to(gradients, norm, limit))
    return norm


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor) -> None:
    """Bring each entry of each `.grad` to between `-clip_value` and `clip_value`."""
    limit = _limit("clip_grad_value_", "clip_value", clip_value)
    found = _Gradients(parameters)
    found.write([clamped(gradient, limit) for gradient in found.values.values()])
