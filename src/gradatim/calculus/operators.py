"""Partial derivatives, and the operators of vector calculus."""

import functools
import math
from collections.abc import Sequence

from gradatim.calculus.field import Axes, Coordinates, Field
from gradatim.core.context import enable_grad
from gradatim.core.tensor import Tensor


@enable_grad()
def partial(u: Tensor, x: Coordinates, *axes: int) -> Tensor:
    """Return `u`, differentiated once along each of `axes`: `partial(u, x, 0, 0, 1)` is u_xxy.

    >>> x = gd.variable([[1.0, 2.0]])
    >>> gd.calculus.partial(x[:, 0] ** 3 * x[:, 1], x, 0, 0).tolist()
    [12.0]
    """
    field = Field("partial", u, x)
    order = field.axes(axes)
    columns = [functools.reduce(field.slope, order, column) for column in field.columns]
    return field.joined(columns, *field.shape)


@enable_grad()
def laplacian(u: Tensor, x: Coordinates, axes: Axes = None) -> Tensor:
    """Return the sum of the second derivatives of `u` along `axes`, by default all.

    >>> x = gd.variable([[1.0, 2.0, 3.0]])
    >>> gd.calculus.laplacian(gd.sum(x**3, axis=1), x, axes=[0, 1]).tolist()
    [18.0]
    """
    field = Field("laplacian", u, x)
    along = field.distinct_axes(axes)
    columns = [
        field.total(list(map(field.slope, field.slopes(column, along), along)))
        for column in field.columns
    ]
    return field.joined(columns, *field.shape)


@enable_grad()
def gradient(u: Tensor, x: Coordinates) -> Tensor:
    """Return the gradient of one output, in the shape (rows, d).

    >>> x = gd.variable([[1.0, 2.0]])
    >>> gd.calculus.gradient(x[:, 0] * x[:, 1], x).tolist()
    [[2.0, 1.0]]
    """
    field = Field("gradient", u, x)
    return field.joined(field.slopes(field.only_column(), range(field.dimension)), field.dimension)


@enable_grad()
def hessian(u: Tensor, x: Coordinates) -> Tensor:
    """Return the second derivatives of one output, in the shape (rows, d, d).

    >>> x = gd.variable([[1.0, 2.0]])
    >>> gd.calculus.hessian(x[:, 0] ** 2 * x[:, 1], x).tolist()
    [[[4.0, 2.0], [2.0, 0.0]]]
    """
    field = Field("hessian", u, x)
    columns = field.slopes(field.only_column(), range(field.dimension))
    return _jacobian(field, columns, field.dimension)


@enable_grad()
def jacobian(u: Tensor, x: Coordinates) -> Tensor:
    """Return the derivative of each output along each coordinate, in the shape (rows, m, d).

    >>> x = gd.variable([[1.0, 2.0]])
    >>> gd.calculus.jacobian(x**2, x).tolist()
    [[[2.0, 0.0], [0.0, 4.0]]]
    """
    field = Field("jacobian", u, x)
    return _jacobian(field, field.columns, *(field.shape or [1]))


def _jacobian(field: Field, columns: Sequence[Tensor], *shape: int) -> Tensor:
    slopes = [slope for c in columns for slope in field.slopes(c, range(field.dimension))]
    return field.joined(slopes, *shape, field.dimension)


@enable_grad()
def divergence(u: Tensor, x: Coordinates, axes: Axes = None) -> Tensor:
    """Return the divergence of `u`, whose last axis has an output for each coordinate in `axes`.

    A vector field (rows, d) gives (rows,). A tensor field (rows, m, d) gives (rows, m).

    >>> xyt = gd.variable([[1.0, 2.0, 3.0]])
    >>> gd.calculus.divergence(xyt[:, :2] * xyt[:, 2:], xyt, axes=[0, 1]).tolist()
    [6.0]
    """
    field = Field("divergence", u, x)
    along = _components(field, axes)
    vectors = [
        field.columns[i * len(along) : (i + 1) * len(along)]
        for i in range(math.prod(field.shape[:-1]))
    ]
    columns = [field.total(list(map(field.slope, vector, along))) for vector in vectors]
    return field.joined(columns, *field.shape[:-1])


@enable_grad()
def curl(u: Tensor, x: Coordinates, axes: Axes = None) -> Tensor:
    """Return the curl over the coordinates in `axes`: (rows, 3) in space, and (rows,) in the plane.

    >>> txy = gd.variable([[3.0, 1.0, 2.0]])
    >>> t, x, y = gd.unstack(txy, axis=1)
    >>> gd.calculus.curl(gd.stack([-t * y, t * x], axis=1), txy, axes=[1, 2]).tolist()
    [6.0]
    """
    field = Field("curl", u, x)
    along = _components(field, axes)
    if field.shape not in ((2,), (3,)):
        raise ValueError(f"curl: expected a vector field on 2 or 3 coordinates, got {u.shape}.")
    slopes = [field.slopes(column, along) for column in field.columns]
    if len(along) == 2:
        return field.joined([slopes[1][0] - slopes[0][1]])
    return field.joined([slopes[j][i] - slopes[i][j] for i, j in ((1, 2), (2, 0), (0, 1))], 3)


def _components(field: Field, axes: Axes) -> list[int]:
    """Return the coordinate of each entry along the last axis of the field."""
    along = field.distinct_axes(axes)
    if (field.shape or [1])[-1] != len(along):
        raise ValueError(
            f"{field.name}: u must have one output for each of the {len(along)} coordinates, got "
            f"the shape {(*field.rows, *field.shape)}. Name the spatial columns of x in axes."
        )
    return along
