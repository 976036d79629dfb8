"""Partial derivatives, and the operators of vector calculus."""

import functools
from collections.abc import Sequence

from gradatim.calculus.field import Coordinates, Field
from gradatim.core.context import enable_grad
from gradatim.core.tensor import Tensor


@enable_grad()
def partial(u: Tensor, x: Coordinates, *axes: int) -> Tensor:
    """Return `u`, differentiated once along each of `axes`: `partial(u, x, 0, 0, 1)` is u_xxy."""
    field = Field("partial", u, x)
    order = field.axes(axes)
    columns = [functools.reduce(field.slope, order, column) for column in field.columns]
    return field.joined(columns, *u.shape[1:])


@enable_grad()
def laplacian(u: Tensor, x: Coordinates, axes: Sequence[int] | int | None = None) -> Tensor:
    """Return the sum of the second derivatives of `u` along `axes`, by default all."""
    field = Field("laplacian", u, x)
    along = field.axes(
        range(field.dimension) if axes is None else [axes] if isinstance(axes, int) else axes
    )
    if len(set(along)) != len(along):
        raise ValueError(f"laplacian: axes must name each coordinate once, got {axes}.")
    columns = [
        field.total(column, list(map(field.slope, field.slopes(column, along), along)))
        for column in field.columns
    ]
    return field.joined(columns, *u.shape[1:])


@enable_grad()
def gradient(u: Tensor, x: Coordinates) -> Tensor:
    """Return the gradient of one output, in the shape (rows, d)."""
    field = Field("gradient", u, x)
    return field.joined(field.slopes(field.only_column(), range(field.dimension)), field.dimension)


@enable_grad()
def hessian(u: Tensor, x: Coordinates) -> Tensor:
    """Return the second derivatives of one output, in the shape (rows, d, d)."""
    field = Field("hessian", u, x)
    return _jacobian(field, field.slopes(field.only_column(), range(field.dimension)))


@enable_grad()
def jacobian(u: Tensor, x: Coordinates) -> Tensor:
    """Return the derivative of each output along each coordinate, in the shape (rows, m, d)."""
    field = Field("jacobian", u, x)
    return _jacobian(field, field.columns)


def _jacobian(field: Field, columns: Sequence[Tensor]) -> Tensor:
    slopes = [slope for c in columns for slope in field.slopes(c, range(field.dimension))]
    return field.joined(slopes, len(columns), field.dimension)


@enable_grad()
def divergence(u: Tensor, x: Coordinates) -> Tensor:
    """Return the divergence of a field with one output for each coordinate, shaped (rows,)."""
    field = _vector_field("divergence", u, x)
    terms = [field.slope(column, axis) for axis, column in enumerate(field.columns)]
    return field.total(u.sum(axis=-1), terms).reshape(field.rows)


@enable_grad()
def curl(u: Tensor, x: Coordinates) -> Tensor:
    """Return the curl of a field: shaped (rows, 3) in space, and (rows,) in the plane."""
    field = _vector_field("curl", u, x)
    if field.dimension not in (2, 3):
        raise ValueError(f"curl: expected 2 or 3 coordinates, got {field.dimension}.")
    slopes = [field.slopes(column, range(field.dimension)) for column in field.columns]
    if field.dimension == 2:
        return field.joined([slopes[1][0] - slopes[0][1]])
    return field.joined([slopes[j][i] - slopes[i][j] for i, j in ((1, 2), (2, 0), (0, 1))], 3)


def _vector_field(name: str, u: Tensor, x: Coordinates) -> Field:
    field = Field(name, u, x)
    if len(field.columns) != field.dimension:
        raise ValueError(
            f"{name}: u must have one output for each of the {field.dimension} coordinates, got "
            f"the shape {u.shape}."
        )
    return field
