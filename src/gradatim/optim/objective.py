"""A loss as a function of one float64 vector, which holds all the parameters that can move."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.compiler.curvature import padded
from gradatim.core.context import grad_enabled, recorder, with_value
from gradatim.core.dtypes import real_of
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.ir import Array
from gradatim.ops.creation import zeros_like
from gradatim.optim.parts import as_reals, count
from gradatim.optim.peers import Peers
from gradatim.tracing.jit import jit
from gradatim.tracing.trace import Trace
from gradatim.tree import ravel


class Objective:
    """Its vectors are padded with zeros, as the estimates of curvature need."""

    def __init__(self, name: str, loss_fn: Callable[..., Tensor], params: list[Tensor]) -> None:
        if not callable(loss_fn):
            raise TypeError(
                f"{name}.run: expected a function that computes the loss, got "
                f"{type(loss_fn).__name__}."
            )
        self.loss_fn = loss_fn
        ends = [0, *itertools.accumulate(map(count, params))]
        self._size = ends[-1]
        self._places = [
            (parameter, slice(*span), real_of(parameter.dtype), parameter.dtype, parameter.shape)
            for parameter, span in zip(params, itertools.pairwise(ends), strict=True)
        ]
        self._compiled = jit(functools.partial(_loss_and_gradient, name, loss_fn, params))

    def position(self) -> Array:
        """Return the parameters' present values."""
        x = np.zeros(padded(self._size))
        for parameter, span, real, _, _ in self._places:
            x[span] = parameter.numpy().reshape(-1).view(real)
        return x

    def move_to(self, x: Array) -> Array:
        """Round `x` in place to the parameters' dtypes, give it to them, and return it."""
        for parameter, span, real, dtype, shape in self._places:
            entries = x[span].astype(real)
            parameter._value = entries.view(dtype).reshape(shape)
            if real.itemsize < x.itemsize:
                x[span] = entries
        return x

    def __call__(self, args: Sequence[Any], peers: Peers | None) -> tuple[float, Array]:
        """Return the loss and its gradient at the parameters' present values."""
        flat = with_value(grad_enabled, True, self._compiled, *args)
        values = np.zeros(1 + padded(self._size))
        used = values[: 1 + self._size]
        used[:] = flat.numpy()
        if peers:
            used[:] = peers.average(used)
        return float(values[0]), values[1:]


def _loss_and_gradient(
    name: str, loss_fn: Callable[..., Tensor], params: list[Tensor], *args: Any
) -> Tensor:
    loss = loss_fn(*args)
    if not isinstance(loss, Tensor) or loss.size != 1 or loss.dtype.kind == "c":
        raise ValueError(f"{name}: the loss must be a real tensor with one entry, got {loss!r}.")
    if isinstance(trace := recorder.get(), Trace) and trace.suppliers:
        warnings.warn(
            f"{name}: the loss draws random numbers, so the line search compares different "
            "functions and will soon stop. Draw the points outside and pass them to run, and call "
            "eval() on a model with dropout.",
            stacklevel=1,
        )
    gradients = grad(loss, params, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise ValueError(f"{name}: the loss depends on none of this optimiser's parameters.")
    pieces = [zeros_like(p) if g is None else g for p, g in zip(params, gradients, strict=True)]
    return ravel([loss.detach(), *map(as_reals, pieces)])[0]
