"""Gradient descent and Adam, with PyTorch's arguments and arithmetic."""

from collections.abc import Iterable

from gradatim.core.tensor import Tensor
from gradatim.ops.arithmetic import sqrt
from gradatim.ops.comparison import where
from gradatim.ops.creation import zeros, zeros_like
from gradatim.optim.optimizer import Optimizer, check_range


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        check_range("SGD", "momentum", momentum)
        check_range("SGD", "weight_decay", weight_decay)
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs some momentum and no dampening.")
        self.momentum = momentum
        self.dampening = dampening
        self.weight_decay = weight_decay
        self.nesterov = nesterov
        self.maximize = maximize
        super().__init__(params, lr)

    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"started": zeros((), bool), "velocity": zeros_like(parameter)}

    def _update(self, value: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        gradient = _descent(value, gradient, self.weight_decay, self.maximize)
        if self.momentum:
            carried = self.momentum * state["velocity"] + (1 - self.dampening) * gradient
            velocity = where(state["started"], carried, gradient)
            state.update(velocity=velocity, started=state["started"] | True)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - self._lr.astype(value.dtype) * gradient


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        check_range("Adam", "betas[0]", betas[0], 1)
        check_range("Adam", "betas[1]", betas[1], 1)
        check_range("Adam", "eps", eps)
        check_range("Adam", "weight_decay", weight_decay)
        self.betas = betas
        self.eps = eps
        self.weight_decay = weight_decay
        self.maximize = maximize
        self._amsgrad = amsgrad
        super().__init__(params, lr)

    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = ["mean", "square"] + ["largest_square"] * self._amsgrad
        return {"steps": zeros((), "float64")} | {name: zeros_like(parameter) for name in moments}

    def _update(self, value: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        first, second = map(float, self.betas)
        gradient = _descent(value, gradient, self.weight_decay, self.maximize)
        steps = state["steps"] + 1
        mean = first * state["mean"] + (1 - first) * gradient
        square = second * state["square"] + (1 - second) * gradient * gradient
        state.update(steps=steps, mean=mean, square=square)
        if self._amsgrad:
            square = state["largest_square"] = where(
                square < state["largest_square"], state["largest_square"], square
            )
        rate = (self._lr / (1 - first**steps)).astype(value.dtype)
        correction = (1 / sqrt(1 - second**steps)).astype(value.dtype)
        return value - rate * mean / (sqrt(square) * correction + self.eps)


def _descent(value: Tensor, gradient: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    gradient = -gradient if maximize else gradient
    return gradient + weight_decay * value if weight_decay else gradient
