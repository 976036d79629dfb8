"""Gradient descent, Adam and AdamW, with PyTorch's arguments and arithmetic."""

from gradatim.core.tensor import Tensor
from gradatim.ops.comparison import where
from gradatim.ops.creation import zeros, zeros_like
from gradatim.ops.extrema import maximum
from gradatim.optim.groups import Group, Hyperparameter
from gradatim.optim.optimizer import Optimizer, Params, State
from gradatim.optim.schedules import Schedule


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    _kind = "SGD"
    momentum = Hyperparameter()
    dampening = Hyperparameter()
    nesterov = Hyperparameter()

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults, schedule, clip_norm, clip_value)

    def initial_state(self, parameter: Tensor, group: Group) -> State:
        return {"started": zeros((), bool), "velocity": zeros_like(parameter)}

    def update(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Group
    ) -> Tensor:
        gradient = _descent(value, gradient, group["weight_decay"], group["maximize"])
        if momentum := group["momentum"]:
            carried = momentum * state["velocity"] + (1 - group["dampening"]) * gradient
            velocity = where(state["started"], carried, gradient)
            state.update(velocity=velocity, started=state["started"] | True)
            gradient = gradient + momentum * velocity if group["nesterov"] else velocity
        return value - rate.astype(value.dtype) * gradient


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    _kind = "Adam"
    betas = Hyperparameter()
    eps = Hyperparameter()
    amsgrad = Hyperparameter()
    decoupled_weight_decay = Hyperparameter()

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, schedule, clip_norm, clip_value)

    def initial_state(self, parameter: Tensor, group: Group) -> State:
        moments = ["mean", "square"] + ["largest_square"] * group["amsgrad"]
        return {"steps": zeros((), "float64")} | {name: zeros_like(parameter) for name in moments}

    def update(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Group
    ) -> Tensor:
        (first, second), decay = group["betas"], group["weight_decay"]
        if decay and group["decoupled_weight_decay"]:
            value, decay = value * (1 - rate * decay).astype(value.dtype), 0
        gradient = _descent(value, gradient, decay, group["maximize"])
        steps = state["steps"] + 1
        mean = first * state["mean"] + (1 - first) * gradient
        square = second * state["square"] + (1 - second) * gradient * gradient
        state.update(steps=steps, mean=mean, square=square)
        if group["amsgrad"]:
            if "largest_square" not in state:
                raise ValueError("Adam: amsgrad needs state of its own. Set it in the constructor.")
            square = state["largest_square"] = maximum(square, state["largest_square"])
        rate = (rate / (1 - first**steps)).astype(value.dtype)
        correction = (1 / (1 - second**steps).sqrt()).astype(value.dtype)
        result: Tensor = value - rate * mean / (square.sqrt() * correction + group["eps"])
        return result


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly (Loshchilov and Hutter, 2019)."""

    _kind = "AdamW"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            maximize=maximize,
            decoupled_weight_decay=True,
            schedule=schedule,
            clip_norm=clip_norm,
            clip_value=clip_value,
        )


def _descent(value: Tensor, gradient: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    gradient = -gradient if maximize else gradient
    return gradient + weight_decay * value if weight_decay else gradient
