"""Modules in a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from gradatim.nn.module import Module


class Sequential(Module):
    """Applies modules or functions in turn. They are named "0", "1" and so on, or by a dict."""

    def __init__(self, *layers: Any) -> None:
        self._names: tuple[str, ...] = ()
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        for name, layer in layers[0].items() if named else enumerate(layers):
            self._add(str(name), layer)

    def _add(self, name: str, layer: Callable[..., Any]) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(
                f"Sequential: expected modules or functions, each as an argument, got {layer!r}."
            )
        if hasattr(self, name):
            raise ValueError(f"Sequential: the name {name!r} is taken. Choose another.")
        # As attributes, they get the names that PyTorch's files have.
        setattr(self, name, layer)
        self._names = (*self._names, name)

    def append(self, layer: Callable[..., Any]) -> Self:
        """Add `layer` at the end."""
        self._add(str(len(self)), layer)
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])

    def forward(self, x: Any) -> Any:
        for name in self._names:
            x = getattr(self, name)(x)
        return x
