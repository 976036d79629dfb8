"""What optimisers share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from gradatim.core.context import eagerly, no_grad, recorder
from gradatim.core.conversion import to_tensor
from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad


def checked_parameters(name: str, params: Iterable[Tensor]) -> list[Tensor]:
    """Return `params` as a list of leaves, each once."""
    items = [params] if isinstance(params, Tensor) else list(params)
    if not items:
        raise ValueError(f"{name}: there are no parameters. Pass module.parameters().")
    for index, item in enumerate(items):
        if not isinstance(item, Tensor) or not item._type.inexact:
            raise TypeError(
                f"{name}: params[{index}] must be a floating-point tensor, got {item!r}."
            )
        if item._step is not None and item._step.rule is not None:
            raise ValueError(
                f"{name}: params[{index}] is computed from other tensors. Pass the leaves."
            )
    return list(dict.fromkeys(items))


def check_range(name: str, argument: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        raise ValueError(f"{name}: {argument} must be at least 0 and below {below}, got {value}.")


class Optimizer(Stateful):
    """Steps each parameter from its gradient. Its state is tensors, so `gd.jit` compiles it too."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        self.params = checked_parameters(type(self).__name__, params)
        with eagerly():
            self._lr = to_tensor(0.0, "float64")
            self.lr = lr
            self._states = [self._initial_state(parameter) for parameter in self.params]

    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _update(self, value: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Return a parameter's next value, and replace the entries of `state` with theirs."""
        raise NotImplementedError

    @property
    def lr(self) -> Any:
        """The learning rate. A compiled step reads it on every call."""
        return self._lr.detach() if recorder.get() else self._lr.item()

    @lr.setter
    def lr(self, rate: Any) -> None:
        if not (recorder.get() and isinstance(rate, Tensor)):
            check_range(type(self).__name__, "lr", float(rate))
        with no_grad():
            self._lr.copy_(rate)

    def step(self) -> None:
        """Update each parameter that has a `.grad`."""
        self._apply([parameter.grad for parameter in self.params])

    def minimize(self, loss: Tensor) -> None:
        """Differentiate `loss` for the parameters and update them. No `.grad` changes."""
        free = [parameter for parameter in self.params if parameter.requires_grad]
        gradients = dict(
            zip(free, grad(loss, free, allow_unused=True) if free else [], strict=True)
        )
        if all(gradient is None for gradient in gradients.values()):
            raise ValueError(
                "minimize: the loss depends on none of this optimiser's parameters. Compute it "
                "from them, outside no_grad."
            )
        self._apply([gradients.get(parameter) for parameter in self.params])

    def _apply(self, gradients: Sequence[Tensor | None]) -> None:
        if current := recorder.get():
            current.uses(self)
        writes = []
        with no_grad():
            for parameter, gradient, state in zip(
                self.params, gradients, self._states, strict=True
            ):
                if gradient is not None:
                    following = dict(state)
                    writes.append((parameter, self._update(parameter, gradient, following)))
                    writes += [(state[key], following[key]) for key in state]
            # Nothing is written until all is computed, so an error leaves the model whole.
            for tensor, value in writes:
                tensor.copy_(value)

    def clear_grad(self) -> None:
        """Set `.grad` of each parameter to `None`."""
        for parameter in self.params:
            parameter.clear_grad()

    zero_grad = clear_grad
