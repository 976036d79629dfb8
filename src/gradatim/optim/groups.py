"""Parameters, in groups that each have their own settings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gradatim.core.context import Setting, eagerly, no_grad, recorder
from gradatim.core.conversion import to_tensor
from gradatim.core.tensor import Tensor

_FLAGS = ("amsgrad", "decoupled_weight_decay", "maximize", "nesterov")
_MAGNITUDES = ("eps", "lr", "momentum", "weight_decay")


def listed(params: Iterable[Any]) -> list[Any]:
    """Return the items of `params`. Those of a dict come with their names."""
    return list(params.items() if isinstance(params, Mapping) else params)


def named_parameters(name: str, params: Iterable[Any]) -> dict[Tensor, str | None]:
    """Return the leaves in `params`, each once, with the name that it came with, if any."""
    if isinstance(params, set | frozenset):
        raise TypeError(
            f"{name}: a set has no fixed order, which saved state and DataParallel need. Pass a "
            "list."
        )
    if not isinstance(params, Iterable):
        raise TypeError(
            f"{name}: the first argument is the parameters, got {type(params).__name__}. Pass "
            "module.parameters()."
        )
    items = [params] if isinstance(params, Tensor) else listed(params)
    if not items:
        raise ValueError(f"{name}: there are no parameters. Pass module.parameters().")
    found: dict[Tensor, str | None] = {}
    for index, item in enumerate(items):
        named = type(item) is tuple and len(item) == 2 and isinstance(item[0], str)
        key: Any = item[0] if named else None
        item = item[1] if named else item
        if not isinstance(item, Tensor) or not item._type.inexact:
            got = item._type if isinstance(item, Tensor) else type(item).__name__
            raise TypeError(f"{name}: params[{index}] must be a floating-point tensor, got {got}.")
        if item._step is not None and item._step.rule is not None:
            raise ValueError(
                f"{name}: params[{index}] is computed from other tensors. Pass the leaves."
            )
        found[item] = found.get(item) or key
    return found


def in_range(
    name: str, argument: str, value: Any, below: float = math.inf, least: float = 0
) -> float:
    """Return `value` as a float, which must be at least one limit and below another."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name}: {argument} must be a number, got {value!r}.")
    if not least <= float(value) < below:
        raise ValueError(
            f"{name}: {argument} must be at least {least} and below {below}, got {value}."
        )
    return float(value)


def checked_settings(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as plain Python values, or raise at one that makes no sense.

    A setting that only an optimiser of the user's knows is left as it is.
    """
    checked: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _FLAGS:
            checked[key] = bool(value)
        elif key == "dampening":
            checked[key] = in_range(name, key, value, least=-math.inf)
        elif key == "precondition_frequency":
            if in_range(name, key, value, least=1) % 1:
                raise ValueError(f"{name}: {key} must be a whole number of steps, got {value}.")
            checked[key] = int(value)
        elif key in _MAGNITUDES:
            checked[key] = in_range(name, key, value)
        elif key != "betas":
            checked[key] = value
        elif isinstance(value, Iterable) and len(pair := list(value)) == 2:
            checked[key] = tuple(in_range(name, f"betas[{i}]", pair[i], 1) for i in (0, 1))
        else:
            raise ValueError(f"{name}: betas must be two numbers, got {value!r}.")
    if checked.get("nesterov") and (not checked.get("momentum", 1) or checked.get("dampening")):
        raise ValueError(f"{name}: nesterov needs some momentum and no dampening.")
    return checked


def new_scalar(name: str, argument: str, value: Any) -> Tensor:
    """Return a number as a tensor, which compiled code reads on every call."""
    number = in_range(name, argument, value)
    with eagerly():
        return to_tensor(number, "float64")


def read_scalar(scalar: Tensor) -> Any:
    return scalar.detach() if recorder.get() else scalar.item()


def write_scalar(name: str, argument: str, scalar: Tensor, value: Any) -> None:
    if not (recorder.get() and isinstance(value, Tensor)):
        value = in_range(name, argument, value)
    with no_grad():
        scalar.copy_(value)


class Group(Mapping[str, Any]):
    """One of `param_groups`: its "params", its "lr" and its other settings, which can be set."""

    def __init__(self, name: str, params: list[Tensor], settings: Mapping[str, Any]) -> None:
        self._name = name
        self._params = params
        self._settings = checked_settings(name, settings)
        self._lr = new_scalar(name, "lr", self._settings.pop("lr"))

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return list(self._params)
        return read_scalar(self._lr) if key == "lr" else self._settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            write_scalar(self._name, key, self._lr, value)
        elif key in self._settings:
            self._settings.update(checked_settings(self._name, self._settings | {key: value}))
        else:
            raise KeyError(f"{self._name}: {key!r} is none of the settings {list(self)[1:]}.")

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._settings])

    def __len__(self) -> int:
        return len(self._settings) + 2

    def __repr__(self) -> str:
        return repr({**self, "params": f"<{len(self._params)} tensors>"})


class Hyperparameter:
    """An optimiser's attribute that stands for the same setting of all its groups."""

    def __set_name__(self, owner: type, key: str) -> None:
        self._key = key

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        group = optimizer.param_groups[0]
        if self._key not in group:
            raise AttributeError(f"{type(optimizer).__name__} has no setting {self._key!r}.")
        return group[self._key]

    def __set__(self, optimizer: Any, value: Any) -> None:
        with Setting(recorder, None):
            differ = len({group[self._key] for group in optimizer.param_groups}) > 1
        if differ:
            raise ValueError(
                f"{type(optimizer).__name__}: the groups differ in {self._key}, and this would "
                f"make them equal. Set param_groups[i][{self._key!r}]."
            )
        for group in optimizer.param_groups:
            group[self._key] = value
