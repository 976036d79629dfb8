"""Sparse matrices whose values are a tensor.

A product is a gather and a scatter-add, so it has every derivative and runs on every backend.
"""

from __future__ import annotations

from operator import index as as_int
from typing import Any

import numpy as np
import optree
import scipy.sparse

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import NUMBERS, describe
from gradatim.ir import DType
from gradatim.ir.sizes import may_equal
from gradatim.ops.joining import concat
from gradatim.ops.known_values import values_of
from gradatim.ops.operands import fitted, floats, promoted, repeated
from gradatim.ops.selection import positions, unwrapped
from gradatim.tracing.trees import NAMESPACE


class Matrix:
    """A sparse matrix, as `values` at `rows` and `columns`. `gd.sparse.matrix` makes one."""

    values: Tensor
    rows: Tensor
    columns: Tensor
    shape: tuple[int, int]

    # NumPy then leaves `array @ matrix` to `__rmatmul__`.
    __array_ufunc__ = None

    def __init__(
        self, values: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]
    ) -> None:
        self.values, self.rows, self.columns, self.shape = values, rows, columns, shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def T(self) -> Matrix:
        return Matrix(self.values, self.columns, self.rows, self.shape[::-1])

    def to_dense(self) -> Tensor:
        return _sparse_to_dense(self.values, self.rows, self.columns, self.shape)

    def to_scipy(self) -> Any:
        """Return a `scipy.sparse.csr_array` with the same numbers, and no history."""
        values, rows, columns = (
            x._local()._array("to_scipy") for x in (self.values, self.rows, self.columns)
        )
        return scipy.sparse.csr_array((values, (rows, columns)), shape=self.shape, copy=True)

    def __matmul__(self, x: Any) -> Tensor:
        return _sparse_matmul(self.values, self.rows, self.columns, self.shape, _dense("@", x))

    def __rmatmul__(self, x: Any) -> Tensor:
        x = _dense("@", x)
        product: Tensor = (self.T @ x.T).T if x.ndim == 2 else self.T @ x
        return product

    def __mul__(self, factor: Any) -> Matrix:
        if not isinstance(factor, NUMBERS) or getattr(factor, "shape", None):
            raise TypeError(
                f"A sparse matrix can be scaled by a scalar, got {describe(factor)}. For a "
                "product, use @."
            )
        return Matrix(self.values * factor, self.rows, self.columns, self.shape)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Matrix:
        return self.__mul__(1 / divisor)

    def __neg__(self) -> Matrix:
        return self * -1

    def __add__(self, other: Any) -> Matrix:
        if not isinstance(other, Matrix) and not scipy.sparse.issparse(other):
            raise TypeError(
                f"A sparse matrix can be added to another, got {describe(other)}. For a dense sum, "
                "use to_dense()."
            )
        other = matrix(other)
        if other.shape != self.shape:
            raise ValueError(f"Can't add sparse matrices of shapes {self.shape} and {other.shape}.")
        parts = zip(_parts(self)[0], _parts(other)[0], strict=True)
        values, rows, columns = (concat(pair) for pair in parts)
        return Matrix(values, rows, columns, self.shape)

    def __radd__(self, other: Any) -> Matrix:
        # Python's `sum` starts from the integer 0.
        return self if type(other) is int and other == 0 else self.__add__(other)

    def __sub__(self, other: Any) -> Matrix:
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> Matrix:
        return (-self).__add__(other)

    def __repr__(self) -> str:
        return f"<sparse matrix of shape {self.shape}, with {self.values._type} for values>"


def _parts(a: Matrix) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int]]:
    return (a.values, a.rows, a.columns), a.shape


def _assembled(shape: Any, parts: Any) -> Matrix:
    values, rows, columns = parts
    return Matrix(values, rows, columns, shape)


optree.register_pytree_node(Matrix, _parts, _assembled, namespace=NAMESPACE)  # type: ignore[arg-type]


def matrix(source: Any, shape: tuple[int, int] | None = None) -> Matrix:
    """Return a sparse matrix, from one of SciPy's or from `(values, (rows, columns))`.

    `values` may need a gradient, and those at one place add up. By default, `shape` just holds
    the largest indices.

    >>> a = gd.sparse.matrix(([1.0, 2.0, 3.0], ([0, 1, 1], [1, 0, 0])))
    >>> (a @ np.array([1.0, 10.0])).tolist()
    [10.0, 5.0]
    """
    if isinstance(source, Matrix) or scipy.sparse.issparse(source):
        if len(source.shape) != 2 or (shape is not None and _checked(shape) != source.shape):
            expected = "two axes" if shape is None else f"the shape {shape}"
            raise ValueError(f"sparse.matrix: expected {expected}, got the shape {source.shape}.")
        if isinstance(source, Matrix):
            return source
        listed = source.tocoo(copy=True)
        source, shape = (listed.data, listed.coords), source.shape
    match source:
        case [values, indices] if _is_a_pair(indices):
            rows, columns = indices
        case _:
            raise TypeError(
                "sparse.matrix: expected a SciPy sparse matrix or (values, (rows, columns)), got "
                f"{describe(source)}. For a dense array, pass scipy.sparse.csr_array(array)."
            )
    shape = _checked((_extent(rows), _extent(columns)) if shape is None else shape)
    values, rows, columns = map(as_tensor, (values, rows, columns))
    if values.ndim != 1 or not all(
        x.ndim == 1 and may_equal(x.shape[0], values.shape[0]) for x in (rows, columns)
    ):
        raise ValueError(
            "sparse.matrix: values, rows and columns must be vectors of one length, got the shapes "
            f"{values.shape}, {rows.shape} and {columns.shape}. Flatten them with reshape(-1)."
        )
    try:
        rows, columns = _sparse_indices(rows, shape[0]), _sparse_indices(columns, shape[1])
    except IndexError as error:
        raise IndexError(f"sparse.matrix, of shape {shape}: {error}") from None
    return Matrix(values, rows, columns, shape)


def _is_a_pair(x: Any) -> bool:
    if isinstance(x, Tensor | np.ndarray):
        return x.ndim == 2 and x.shape[0] == 2
    return isinstance(x, tuple | list) and len(x) == 2 and not any(map(np.isscalar, x))


def _extent(index: Any) -> int:
    try:
        return int(values_of(index, "sparse.matrix").max(initial=-1)) + 1
    except TypeError:
        raise TypeError("sparse.matrix: with indices that are traced, give the shape.") from None


def _checked(shape: Any) -> tuple[int, int]:
    try:
        rows, columns = map(as_int, shape)
    except (TypeError, ValueError):
        rows = columns = -1
    if min(rows, columns) < 0:
        raise ValueError(f"sparse.matrix: shape must be two integers of at least 0, got {shape!r}.")
    return rows, columns


def _dense(name: str, x: Any) -> Tensor:
    if isinstance(x, Matrix) or scipy.sparse.issparse(x):
        raise TypeError(f"{name}: beside a sparse matrix, the other operand must be dense.")
    return as_tensor(x)


@operator
def _sparse_indices(index: Tensor, size: int) -> Tensor:
    checked = positions(unwrapped(index) if index.dtype.kind == "i" else index, size)
    # A product is bound by memory.
    return checked.astype("int32") if size < 2**31 else checked


def _operand(name: str, shape: tuple[int, int], x: Tensor) -> Tensor:
    if x.ndim not in (1, 2) or not may_equal(x.shape[0], shape[1]):
        raise ValueError(
            f"{name}: a sparse matrix of shape {shape} takes a vector or a matrix with {shape[1]} "
            f"rows, got the shape {x.shape}."
        )
    return fitted(x, (shape[1], *x.shape[1:]))


def _places(values: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> list[Tensor]:
    pairs = zip((rows, columns), shape, strict=True)
    return [fitted(positions(index, size), values.shape) for index, size in pairs]


@operator
def _sparse_matmul(
    values: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int], x: Tensor
) -> Tensor:
    values, x = promoted(values, _operand("@", shape, x))
    parts = [values, *_places(values, rows, columns, shape)]
    values, rows, columns = (part[:, None] if x.ndim == 2 else part for part in parts)
    read = emit(p.gather, x, columns, axis=0)
    return emit(p.scatter_add, repeated(values, read.shape) * read, rows, axis=0, size=shape[0])


@operator
def _sparse_to_dense(
    values: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]
) -> Tensor:
    rows, columns = _places(values, rows, columns, shape)
    flat = positions(rows * shape[1] + columns, shape[0] * shape[1])
    return emit(p.scatter_add, values, flat, axis=0, size=shape[0] * shape[1]).reshape(shape)


def solve(A: Any, b: Any) -> Tensor:
    """Return the `x` with `A @ x = b`, for a square sparse `A` and a vector or a matrix `b`.

    SuperLU factorises `A` once, for `x` and for all its derivatives. A singular matrix raises
    `RuntimeError`.

    >>> a = gd.sparse.matrix(([2.0, 1.0, 4.0], ([0, 1, 1], [0, 0, 1])))
    >>> gd.sparse.solve(a, [2.0, 9.0]).tolist()
    [1.0, 2.0]
    """
    if not isinstance(A, Matrix) and not scipy.sparse.issparse(A):
        raise TypeError(
            f"sparse.solve: expected a sparse matrix, got {describe(A)}. Make one with "
            "gd.sparse.matrix, or use gd.linalg.solve."
        )
    A = matrix(A)
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"sparse.solve: the matrix must be square, got the shape {A.shape}.")
    return _sparse_solve(A.values, A.rows, A.columns, A.shape, _dense("sparse.solve", b))


@operator
def _sparse_solve(
    values: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int], b: Tensor
) -> Tensor:
    values, b = map(floats, promoted(values, _operand("sparse.solve", shape, b)))
    return emit(p.sparse_solve, values, b, *_places(values, rows, columns, shape))
