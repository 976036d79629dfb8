"""The self-scaled Broyden method, for small models and losses that must get very small."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradatim.core.context import enable_grad, no_grad, recorder
from gradatim.core.conversion import from_array
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.ir import Array
from gradatim.ops.creation import eye, zeros_like
from gradatim.ops.manipulation import concat
from gradatim.optim.line_search import Trial, strong_wolfe
from gradatim.optim.optimizer import checked_parameters
from gradatim.tracing.jit import jit

_NO_PROGRESS = "Rounding prevents further progress."


@dataclass(frozen=True)
class Result:
    """Where a run has got to. `message` says why it stopped, and is empty while it goes on."""

    loss: float
    iterations: int
    evaluations: int
    message: str = ""


def _dot(a: Array, b: Array) -> float:
    # BLAS would wake its threads, which then spin on the cores that the next step needs.
    return float(np.einsum("i,i", a, b))


def _outer_update(matrix: Tensor, scale: float, vectors: Tensor, weights: Tensor) -> Tensor:
    matrix = scale * matrix
    for vector, weight in zip(vectors, weights, strict=True):
        matrix = matrix + weight * (vector[:, None] * vector[None, :])
    return matrix


class _InverseHessian:
    """The dense estimate H of the inverse Hessian, in float64."""

    def __init__(self, size: int) -> None:
        self.is_new = True
        self._matrix = eye(size, dtype="float64")
        self._outer_update = jit(_outer_update)

    def times(self, vector: Array) -> Array:
        product: Array = np.einsum("ij,j", np.asarray(self._matrix, copy=False), vector)
        return product

    def update(self, s: Array, y: Array, s_b_s: float) -> None:
        """Take in a step `s` and the change `y` in the gradient. `s_b_s` is sᵀH⁻¹s."""
        h_y = self.times(y)
        y_s, y_h_y = _dot(y, s), _dot(y, h_y)
        if not (y_s > 0 and y_h_y > 0 and s_b_s > 0):
            return
        with np.errstate(all="ignore"):
            tau, phi = _self_scaling(np.float64(s_b_s) / y_s, np.float64(y_h_y) / y_s, len(s))
            vectors = np.stack(
                [
                    h_y / math.sqrt(y_h_y),
                    (s / y_s - h_y / y_h_y) * math.sqrt(y_h_y),
                    s / math.sqrt(y_s),
                ]
            )
            weights = np.array([-1 / tau, phi / tau, 1])
        if tau > 0 and np.isfinite(weights).all() and np.isfinite(vectors).all():
            self._matrix = self._outer_update(self._matrix, float(1 / tau), vectors, weights)
            self.is_new = False


def _self_scaling(b: Any, h: Any, size: int) -> tuple[Any, Any]:
    """Return the scale τ of the old matrix, and the weight φ of the Broyden family's free term."""
    a = h * b - 1
    if not a > 1e-12:
        # The step is parallel to Hy, so the free term vanishes.
        return min(1, 1 / b), 1.0
    rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    root, tau = sigma ** (1 / (1 - max(size, 2))), min(1, 1 / b)
    tau = tau * min(root, 1 / theta) if theta > 0 else min(tau * root, sigma)
    return tau, (1 - theta) / sigma


def _check_memory(size: int) -> None:
    needed = 2 * 8 * size * size
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise MemoryError(
            f"SSBroyden: {size} parameters need {needed / 2**30:.0f} GiB for the matrix, which is "
            "more than this machine has. Use a smaller model, or Adam."
        )


class SSBroyden:
    """A quasi-Newton method with a dense matrix, whose memory is the parameter count squared."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = checked_parameters("SSBroyden", params)
        self._free: list[Tensor] = []
        self._inverse: _InverseHessian | None = None
        self._compiled: tuple[Any, Callable[..., Any]] | None = None

    def run(
        self,
        loss_fn: Callable[..., Tensor],
        *args: Any,
        max_iter: int = 1000,
        callback: Callable[[Result], Any] | None = None,
    ) -> Result:
        """Minimise `loss_fn(*args)`, which is compiled, and keep the curvature for the next run.

        `callback` gets a `Result` after each iteration. However the run ends, the parameters
        are those of the last iteration that was completed.
        """
        if recorder.get():
            raise RuntimeError("SSBroyden.run compiles the loss itself. Call it outside gd.jit.")
        if max_iter < 0:
            raise ValueError(f"SSBroyden: max_iter must be at least 0, got {max_iter}.")
        self._prepare(loss_fn)
        assert self._compiled is not None and self._inverse is not None
        compiled, inverse, evaluations = self._compiled[1], self._inverse, 0
        x = np.concatenate([p.numpy().ravel() for p in self._free], dtype=np.float64)

        def evaluate(origin: Array, direction: Array, step: float) -> Trial:
            nonlocal evaluations
            evaluations += 1
            self._assign(origin + step * direction)
            with enable_grad():
                loss, flat = compiled(*args)
            gradient = np.asarray(flat, np.float64)
            return Trial(step, loss.item(), _dot(gradient, direction), gradient)

        here, iterations, message = evaluate(x, np.zeros_like(x), 0), 0, "It reached max_iter."
        if not math.isfinite(here.loss + here.slope):
            return Result(
                here.loss, 0, evaluations, "The loss or its gradient is not finite at the start."
            )
        try:
            while iterations < max_iter:
                direction = -inverse.times(here.gradient)
                slope, found = _dot(here.gradient, direction), None
                if slope < 0:
                    first = min(1, 1 / math.sqrt(-slope)) if inverse.is_new else 1
                    start = here._replace(step=0, slope=slope)
                    found = strong_wolfe(functools.partial(evaluate, x, direction), start, first)
                if found is None:
                    if inverse.is_new:
                        message = _NO_PROGRESS
                        break
                    # The matrix may be what is at fault, so steepest descent has the last word.
                    inverse = _InverseHessian(len(x))
                    continue
                s = found.step * direction
                inverse.update(
                    s, found.gradient - here.gradient, -found.step * _dot(s, here.gradient)
                )
                x, here, iterations, self._inverse = x + s, found, iterations + 1, inverse
                if callback:
                    self._assign(x)
                    callback(Result(here.loss, iterations, evaluations))
        finally:
            self._assign(x)
        return Result(here.loss, iterations, evaluations, message)

    def _prepare(self, loss_fn: Callable[..., Tensor]) -> None:
        free = [parameter for parameter in self.params if parameter.requires_grad]
        if not free:
            raise ValueError("SSBroyden: every parameter has stop_gradient=True, so none can move.")
        if list(map(id, free)) != list(map(id, self._free)):
            size = sum(parameter.size for parameter in free)
            _check_memory(size)
            self._free, self._inverse, self._compiled = free, _InverseHessian(size), None
        if self._compiled is None or self._compiled[0] != loss_fn:
            self._compiled = loss_fn, jit(functools.partial(_loss_and_gradient, loss_fn, free))

    def _assign(self, x: Array) -> None:
        ends = np.cumsum([parameter.size for parameter in self._free])
        with no_grad(), np.errstate(over="ignore"):
            for parameter, part in zip(self._free, np.split(x, ends[:-1]), strict=True):
                parameter.copy_(from_array(part.reshape(parameter.shape).astype(parameter.dtype)))


def _loss_and_gradient(
    loss_fn: Callable[..., Tensor], params: list[Tensor], *args: Any
) -> tuple[Tensor, Tensor]:
    loss = loss_fn(*args)
    if not isinstance(loss, Tensor) or loss.size != 1:
        raise ValueError(f"SSBroyden: the loss must be a tensor with one entry, got {loss!r}.")
    gradients = grad(loss, params, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise ValueError("SSBroyden: the loss depends on none of this optimiser's parameters.")
    pieces = [zeros_like(p) if g is None else g for p, g in zip(params, gradients, strict=True)]
    return loss.detach(), concat(pieces, axis=None)
