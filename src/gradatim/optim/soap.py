"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Array, Type
from gradatim.ops.comparison import where
from gradatim.ops.creation import eye, zeros, zeros_like
from gradatim.ops.manipulation import moveaxis
from gradatim.ops.products import tensordot
from gradatim.optim.groups import Group, Hyperparameter
from gradatim.optim.optimizer import Optimizer, Params, State
from gradatim.optim.schedules import Schedule

#: A longer axis is not rotated, since its two square matrices would outweigh the model.
_LONGEST_ROTATED = 4096
_KEEP, _START, _REFINE = range(3)


def _next_basis(gram: Array, basis: Array, action: Array) -> Array:
    if action == _KEEP or not np.isfinite(gram).all():
        return basis.copy()
    if action == _START:
        return np.ascontiguousarray(np.linalg.eigh(gram).eigenvectors[:, ::-1])
    # One step of orthogonal iteration.
    return np.linalg.qr(gram @ basis).Q


class _Refresh(p.Primitive):
    """It runs on the host, so that a compiled step factorises only when that is due."""

    differentiable = False

    def result_type(self, gram: Type, basis: Type, action: Type, **params: Any) -> Type:
        return basis

    def evaluator(self, *types: Type, **params: Any) -> Callable[..., Array]:
        function: Callable[..., Array] = params["function"]
        return function


_refresh = _Refresh("soap_basis")


@operator
def _refreshed(gram: Tensor, basis: Tensor, action: Tensor) -> Tensor:
    return emit(_refresh, gram, basis, action, function=_next_basis)


def _axes(parameter: Tensor) -> list[int]:
    """Return the axes to rotate. A vector has none, and gets Adam's step."""
    sizes = parameter.shape if parameter.ndim > 1 else ()
    return [axis for axis, size in enumerate(sizes) if 1 < size <= _LONGEST_ROTATED]


def _rotated(x: Tensor, state: State, back: bool = False) -> Tensor:
    for axis in _axes(x):
        x = moveaxis(tensordot(x, state[f"basis{axis}"], axes=([axis], [int(back)])), -1, axis)
    return x


class SOAP(Optimizer):
    """Adam on each weight matrix, rotated so that its gradient's rows and columns are uncorrelated.

    Its weight decay shrinks the parameters directly, as that of `AdamW` does.

    >>> layer = gd.nn.Linear(2, 2)
    >>> soap = gd.optim.SOAP(layer.parameters(), lr=0.01)
    >>> step = gd.jit(lambda: soap.minimize(gd.sum((layer(np.eye(2)) - 5) ** 2)))
    >>> bool(step() > step())
    True
    """

    _kind = "SOAP"
    betas = Hyperparameter()
    eps = Hyperparameter()
    precondition_frequency = Hyperparameter()

    def __init__(
        self,
        params: Params,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        precondition_frequency: int = 10,
        *,
        maximize: bool = False,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "precondition_frequency": precondition_frequency,
            "maximize": maximize,
        }
        super().__init__(params, defaults, schedule, clip_norm, clip_value)

    def initial_state(self, parameter: Tensor, group: Group) -> State:
        state = {"steps": zeros((), "float64")}
        state |= {name: zeros_like(parameter) for name in ("mean", "square")}
        for axis in _axes(parameter):
            basis = eye(parameter.shape[axis], dtype=parameter.dtype)
            state |= {f"gram{axis}": zeros_like(basis), f"basis{axis}": basis}
        return state

    def update(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Group
    ) -> Tensor:
        (first, second), steps = group["betas"], state["steps"] + 1
        gradient = -gradient if group["maximize"] else gradient
        mean = first * state["mean"] + (1 - first) * gradient
        square = second * state["square"] + (1 - second) * _rotated(gradient, state) ** 2
        correction = (1 / (1 - second**steps).sqrt()).astype(value.dtype)
        scaled = _rotated(mean, state) / (square.sqrt() * correction + group["eps"])
        step = (rate / (1 - first**steps)).astype(value.dtype) * _rotated(scaled, state, back=True)

        due = where(steps % group["precondition_frequency"] == 0, _REFINE, _KEEP)
        action = where(steps == 1, _START, due)
        for axis in _axes(value):
            others = [other for other in range(value.ndim) if other != axis]
            product = tensordot(gradient, gradient, axes=(others, others))
            gram = state[f"gram{axis}"] = second * state[f"gram{axis}"] + (1 - second) * product
            state[f"basis{axis}"] = _refreshed(gram, state[f"basis{axis}"], action)
        state.update(steps=steps, mean=mean, square=square)
        if decay := group["weight_decay"]:
            value = value * (1 - rate * decay).astype(value.dtype)
        result: Tensor = value - step
        return result
