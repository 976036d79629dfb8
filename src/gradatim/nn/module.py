"""Modules and their parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from gradatim.core.context import eagerly, no_grad, recorder
from gradatim.core.conversion import as_tensor, make_leaf, to_tensor
from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor


class Parameter(Tensor):
    """A leaf that needs a gradient, and that modules find. It is made eagerly, even in a trace."""

    __slots__ = ()

    def __new__(cls, data: Any, dtype: Any = None) -> Self:
        if isinstance(data, Tensor) and data._home is not None:
            data = data._home.concrete(data)
        with eagerly():
            tensor: Any = to_tensor(data, dtype)
            make_leaf(tensor)
        tensor.__class__ = cls
        parameter: Self = tensor
        return parameter

    def __init__(self, data: Any, dtype: Any = None) -> None:
        pass


class Module(Stateful):
    """Subclass it, keep parameters and modules in attributes, and define `forward`."""

    training = True
    _buffer_names: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current := recorder.get():
            current.uses(self)
        return self.forward(*args, **kwargs)

    def _members(self) -> Iterator[tuple[str, Any]]:
        """Yield each module and parameter inside, once, with its dotted name."""
        if current := recorder.get():
            current.uses(self)
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self)]
        while pending:
            name, value = pending.pop()
            if id(value) in seen or not isinstance(value, Module | Parameter | list | tuple | dict):
                continue
            seen.add(id(value))
            if isinstance(value, Module | Parameter):
                yield name, value
            if not isinstance(value, Parameter):
                inside = vars(value) if isinstance(value, Module) else value
                items = inside.items() if isinstance(inside, dict) else enumerate(inside)
                pending += reversed([(_dotted(name, key), item) for key, item in items])

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return each parameter in attributes, lists, tuples and dicts, with its name, once."""
        return [(name, value) for name, value in self._members() if isinstance(value, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Return the parameters, in the order of `named_parameters`."""
        return [parameter for _, parameter in self.named_parameters()]

    def register_buffer(self, name: str, tensor: Any) -> None:
        """Keep a copy of `tensor` as the attribute `name`: state that is saved but not trained."""
        if isinstance(tensor, Tensor) and tensor._home is not None:
            tensor = tensor._home.concrete(tensor)
        with eagerly():
            setattr(self, name, to_tensor(tensor))
        self._buffer_names = tuple(dict.fromkeys([*self._buffer_names, name]))

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, value in self._members():
            if isinstance(value, Parameter):
                state[name] = value
            else:
                state |= {_dotted(name, key): getattr(value, key) for key in value._buffer_names}
        return state

    def state_dict(self) -> dict[str, Tensor]:
        """Return the present value of each parameter and buffer, by name."""
        return {name: tensor.detach() for name, tensor in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values in `state`. If any name or shape doesn't fit, nothing changes."""
        own = self._state()
        problems = [f"{name} is missing" for name in own if name not in state]
        problems += [f"{name} is unknown" for name in state if name not in own]
        problems += [
            f"{name} has the shape {np.shape(state[name])}, not {tensor.shape}"
            for name, tensor in own.items()
            if name in state and tuple(np.shape(state[name])) != tensor.shape
        ]
        if problems:
            raise ValueError(
                f"load_state_dict: this is not the state of this {type(self).__name__}: "
                f"{'; '.join(problems)}."
            )
        values = {name: as_tensor(state[name], tensor.dtype) for name, tensor in own.items()}
        with no_grad():
            for name, tensor in own.items():
                tensor.copy_(values[name])

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and on all inside it."""
        for _, member in list(self._members()):
            if isinstance(member, Module):
                member.training = mode
        return self

    def eval(self) -> Self:
        """Clear `training` on this module and on all inside it."""
        return self.train(False)


def _dotted(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
