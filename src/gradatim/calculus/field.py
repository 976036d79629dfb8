"""A result on rows, checked against its coordinates and taken apart into columns."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim.calculus.independence import Verdict, measures_apart, verdict_on
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.eager.walk import Walk, identified
from gradatim.func.arguments import describe
from gradatim.ops.comparison import where
from gradatim.ops.complex_parts import imag, real
from gradatim.ops.creation import zeros
from gradatim.ops.joining import concat
from gradatim.ops.operands import common_size

Coordinates: TypeAlias = Tensor | Sequence[Tensor]


class Field:
    """`u` as `columns` of the shape (rows, 1), over `dimension` coordinates."""

    def __init__(self, name: str, u: Tensor, x: Coordinates) -> None:
        self.name = name
        self._joined = not isinstance(x, list | tuple)
        self._xs = self._coordinates(x if isinstance(x, list | tuple) else [x])
        self.rows = self._xs[0].shape[0]
        self.dimension = sum(x.shape[1] for x in self._xs)
        if not isinstance(u, Tensor) or not u._type.inexact:
            raise TypeError(f"{name}: u must be a floating-point tensor, got {describe(u)}.")
        if u.ndim not in (1, 2) or common_size([u.shape[0], self.rows]) is None:
            raise ValueError(
                f"{name}: u must have the shape ({self.rows},) or ({self.rows}, m), like the rows "
                f"of x, got {u.shape}."
            )
        self._u = u = identified(u._local(), (self.rows, *u.shape[1:]))
        steps = [x._step for x in self._xs if x._step]
        self._empty = u.size == 0 or self.dimension == 0
        if not self._empty and not Walk([u._step] if u._step else [], steps).targets:
            raise ValueError(
                f"{name}: u ({u._type}) is not computed from x. Compute it from these very "
                "tensors, outside no_grad, after setting their stop_gradient to False."
            )
        trivial = self.rows == 1 or self._empty
        self._verdict = Verdict.APART if trivial else verdict_on(u, self._xs)
        if self._verdict is Verdict.MIXED:
            raise self._interacting()
        matrix = u if u.ndim == 2 else u[:, None]
        self.columns = [matrix[:, i : i + 1] for i in range(matrix.shape[1])]

    def _coordinates(self, xs: Sequence[Any]) -> list[Tensor]:
        for x in xs:
            if not isinstance(x, Tensor) or x.dtype.kind != "f":
                raise TypeError(
                    f"{self.name}: x must be real floating-point tensors, got {describe(x)}. "
                    "Compute u from gd.variable(points)."
                )
        shapes = [x.shape for x in xs]
        fit = all(len(shape) == 2 and (self._joined or shape[1] == 1) for shape in shapes)
        if not xs or not fit or common_size([shape[0] for shape in shapes]) is None:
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
            return [found[0][:, axis : axis + 1] for axis in axes]
        slopes = [found[sources.index(axis)] for axis in axes]
        return [self.zero(column) if s is None else identified(s, column.shape) for s in slopes]

    def slope(self, column: Tensor, axis: int) -> Tensor:
        return self.slopes(column, [axis])[0]

    def zero(self, column: Tensor) -> Tensor:
        """Return zeros that count as computed from `column`, so that they have derivatives."""
        return where(zeros(column.shape, bool), column, 0)

    def total(self, column: Tensor, terms: Sequence[Tensor]) -> Tensor:
        return sum(terms[1:], terms[0]) if terms else self.zero(column)

    def joined(self, columns: Sequence[Tensor], *shape: int) -> Tensor:
        """Return `columns` side by side, with this `shape` in each row."""
        matrix = concat(columns, axis=1) if columns else zeros((self.rows, 0), self._u.dtype)
        return matrix.reshape((self.rows, *shape))
