"""A result on rows, checked against its coordinates and taken apart into columns."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim.calculus.independence import Verdict, measures_apart, verdict_on
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import NoHistory, grad
from gradatim.eager.walk import Walk, identified
from gradatim.func.arguments import describe
from gradatim.ir import Shape
from gradatim.ops.comparison import where
from gradatim.ops.complex_parts import imag, real
from gradatim.ops.creation import zeros
from gradatim.ops.joining import concat
from gradatim.ops.operands import common_size

Coordinates: TypeAlias = Tensor | Sequence[Tensor]
Axes: TypeAlias = Sequence[int] | int | None


def _alike(shapes: Sequence[Shape]) -> bool:
    """Whether the shapes are equal, or may be once their symbols are known."""
    return len(set(map(len, shapes))) == 1 and all(
        common_size(sizes) is not None for sizes in zip(*shapes, strict=True)
    )


class Field:
    """`u` as `columns` of the shape (rows, 1), over `dimension` coordinates."""

    def __init__(self, name: str, u: Tensor, x: Coordinates) -> None:
        self.name = name
        self._joined = not isinstance(x, list | tuple)
        self._xs = self._coordinates(x if isinstance(x, list | tuple) else [x])
        #: The shape of the leading axes.
        self.rows = rows = self._xs[0].shape[:-1]
        self.dimension = sum(x.shape[-1] for x in self._xs)
        if not isinstance(u, Tensor) or not u._type.inexact:
            raise TypeError(f"{name}: u must be a floating-point tensor, got {describe(u)}.")
        if not _alike([u.shape[: len(rows)], rows]):
            raise ValueError(
                f"{name}: u must have the shape {rows} or ({', '.join(map(str, rows))}, m), like "
                f"the rows of x, got {u.shape}."
            )
        #: The shape of `u` in each row.
        self.shape = u.shape[len(rows) :]
        self._u = u = identified(u._local(), (*rows, *self.shape))
        steps = [x._step for x in self._xs if x._step]
        self._empty = u.size == 0 or self.dimension == 0
        if not self._empty and not Walk([u._step] if u._step else [], steps).targets:
            raise NoHistory(
                f"{name}: u ({u._type}) is not computed from x. Compute it from these very "
                "tensors, after setting their stop_gradient to False. Inside no_grad, do that "
                "`with gd.enable_grad():`."
            )
        axes = [] if self._empty else [axis for axis, size in enumerate(rows) if size != 1]
        self._verdict = verdict_on(u, self._xs, axes) if axes else Verdict.APART
        if self._verdict is Verdict.MIXED:
            raise self._interacting()
        matrix = u if len(self.shape) == 1 else u.reshape((*rows, math.prod(self.shape)))
        self.columns = [matrix[..., i : i + 1] for i in range(matrix.shape[-1])]

    def _coordinates(self, xs: Sequence[Any]) -> list[Tensor]:
        for x in xs:
            if not isinstance(x, Tensor) or x.dtype.kind != "f":
                raise TypeError(
                    f"{self.name}: x must be real floating-point tensors, got {describe(x)}. "
                    "Compute u from gd.variable(points)."
                )
        shapes = [x.shape for x in xs]
        fit = all(len(shape) >= 2 and (self._joined or shape[-1] == 1) for shape in shapes)
        if not xs or not fit or not _alike([shape[:-1] for shape in shapes]):
            raise ValueError(
                f"{self.name}: x must have the shape (rows, d), or be a sequence of tensors of the "
                f"shape (rows, 1), got {shapes[0] if self._joined else shapes}. Reshape "
                "before computing u."
            )
        if any(x.stop_gradient for x in xs):
            raise ValueError(
                f"{self.name}: x has stop_gradient=True. Set it to False before computing u."
            )
        return [x._local() for x in xs]

    def _interacting(self) -> ValueError:
        return ValueError(
            f"{self.name}: each row of u must depend on the same row of x alone, but here rows "
            "interact, as they do in a mean over rows or a shift. Use gd.func.jacobian for that."
        )

    def axes(self, axes: Iterable[int]) -> list[int]:
        """Return `axes`, checked and counted from the front."""
        axes, count = list(axes), self.dimension
        for axis in axes:
            if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
                raise TypeError(f"{self.name}: an axis must be an integer, got {axis!r}.")
            if not -count <= axis < count:
                raise ValueError(f"{self.name}: x has {count} coordinates, got the axis {axis}.")
        return [axis % count for axis in axes]

    def distinct_axes(self, axes: Axes) -> list[int]:
        """Return the coordinates that an operator sums over: by default, all."""
        given = [axes] if isinstance(axes, int | np.integer) else axes
        along = self.axes(range(self.dimension) if given is None else given)
        if len(set(along)) != len(along):
            raise ValueError(f"{self.name}: axes must name each coordinate once, got {axes}.")
        return along

    def only_column(self) -> Tensor:
        if len(self.columns) != 1:
            raise ValueError(
                f"{self.name}: u must have one output, got the shape {self._u.shape}. Take one "
                "column, or use jacobian."
            )
        return self.columns[0]

    def slopes(self, column: Tensor, axes: Sequence[int]) -> list[Tensor]:
        """Return the derivative of `column` along each of `axes`, from one backward pass."""
        if not axes or self._empty:
            return [self.zero(column) for _ in axes]
        if column.dtype.kind == "c":
            parts = zip(
                self.slopes(real(column), axes), self.slopes(imag(column), axes), strict=True
            )
            return [a + 1j * b for a, b in parts]
        sources = [0] if self._joined else list(dict.fromkeys(axes))
        xs = [self._xs[source] for source in sources]
        found = grad(column, xs, create_graph=True, allow_unused=True)
        if self._verdict is Verdict.UNKNOWN and not measures_apart(column, xs):
            raise self._interacting()
        if self._joined:
            return [found[0][..., axis : axis + 1] for axis in axes]
        slopes = [found[sources.index(axis)] for axis in axes]
        return [self.zero(column) if s is None else identified(s, column.shape) for s in slopes]

    def slope(self, column: Tensor, axis: int) -> Tensor:
        return self.slopes(column, [axis])[0]

    def zero(self, column: Tensor) -> Tensor:
        """Return zeros that count as computed from `column`, so that they have derivatives."""
        return where(zeros(column.shape, bool), column, 0)

    def total(self, terms: Sequence[Tensor]) -> Tensor:
        if terms:
            return sum(terms[1:], terms[0])
        whole = self._u.reshape((*self.rows, math.prod(self.shape)))
        return self.zero(whole.sum(axis=-1, keepdims=True))

    def joined(self, columns: Sequence[Tensor], *shape: int) -> Tensor:
        """Return `columns` side by side, with this `shape` in each row."""
        matrix = concat(columns, axis=-1) if columns else zeros((*self.rows, 0), self._u.dtype)
        return matrix.reshape((*self.rows, *shape))
