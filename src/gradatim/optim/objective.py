"""A loss and its gradient, as functions of one vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.compiler.curvature import padded
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.ir import Array
from gradatim.ops.creation import zeros_like
from gradatim.optim.evaluation import Evaluator, UserFunction
from gradatim.optim.parts import as_reals
from gradatim.optim.runs import Ranks
from gradatim.optim.unknowns import Unknowns
from gradatim.tree import ravel


class Objective:
    """Its gradients are padded with zeros, as the estimates of curvature need."""

    def __init__(
        self,
        name: str,
        function: UserFunction,
        params: list[Tensor],
        loss_of: Callable[[Any], Any] = lambda loss: loss,
    ) -> None:
        self.unknowns = Unknowns(params)
        self.length = padded(self.unknowns.size)
        self.evaluator = Evaluator(
            functools.partial(_loss_and_gradient, name, params, loss_of), function
        )
        self._name, self._checked = name, False

    def __call__(self, args: Sequence[Any], ranks: Ranks) -> tuple[float, Array, Any]:
        """Return the loss, its gradient and any extra value, at the present parameters."""
        flat, aux = self.evaluator(*args)
        if not self._checked:
            self.evaluator.check_deterministic(self._name, flat, 1, *args)
            self._checked = True
        values = np.zeros(1 + self.length)
        values[: flat.size] = ranks.mean(flat.numpy())
        return float(values[0]), values[1:], aux


def _loss_and_gradient(
    name: str, params: list[Tensor], loss_of: Callable[[Any], Any], function: Any, *args: Any
) -> tuple[Tensor, Any]:
    result, aux = function(*args)
    loss = loss_of(result)
    if not isinstance(loss, Tensor) or loss.size != 1 or loss.dtype.kind == "c":
        raise ValueError(f"{name}: the loss must be a real tensor with one entry, got {loss!r}.")
    gradients = grad(loss, params, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise ValueError(f"{name}: the loss depends on none of this optimiser's parameters.")
    pieces = [zeros_like(p) if g is None else g for p, g in zip(params, gradients, strict=True)]
    return ravel([loss.detach(), *map(as_reals, pieces)])[0], aux
