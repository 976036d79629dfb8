"""The steps that lead from a tensor to a view of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import TypeAlias

from gradatim.core.layouts import Layout
from gradatim.core.tensor import Tensor
from gradatim.ir import Array

_strided = attrgetter("strided")


class Link:
    """One operation that gives a view in NumPy, such as a slice. Each is beside its operator."""

    __slots__ = ()

    #: Whether `of_array` works.
    strided = True

    def read(self, x: Tensor) -> Tensor:
        """Return the entries of `x` that the view has, as a tensor of their own."""
        raise NotImplementedError

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        """Return `x` with `value` for those entries."""
        raise NotImplementedError

    def layout(self, layout: Layout) -> Layout:
        raise NotImplementedError

    def of_array(self, array: Array, copy: bool | None) -> Array:
        """Return NumPy's own view. If there is none, `copy=False` raises `ValueError`."""
        raise NotImplementedError

    def indices(self) -> list[Tensor]:
        """Return the traced integers that it depends on."""
        return []

    def with_indices(self, values: Iterator[int]) -> Link:
        """Return the link with the next of `values` in place of each of those."""
        return self


class ReadOnly(Link):
    """A view that NumPy lets nobody write to."""

    __slots__ = ()

    strided = False

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        raise ValueError(
            "The result of broadcast_to or diagonal is a read-only view, as in NumPy. Write to "
            "its copy(), or to the tensor that it was taken from."
        )


Path: TypeAlias = tuple[Link, ...]


def is_strided(path: Path) -> bool:
    return all(map(_strided, path))


def follow(x: Tensor, path: Iterable[Link]) -> Tensor:
    """Return the entries of `x` at the end of `path`."""
    for link in path:
        x = link.read(x)
    return x


def replaced(x: Tensor, path: Path, value: Tensor) -> Tensor:
    """Return `x` with `value` at the end of `path`."""
    olds = [x]
    for link in path[:-1]:
        olds.append(link.read(olds[-1]))
    for link in reversed(path):
        value = link.write(olds.pop(), value)
    return value


def layout_of(layout: Layout, path: Path) -> Layout:
    for link in path:
        layout = link.layout(layout)
    return layout
