"""NumPy's conventions, where an operator follows the Array API or PyTorch instead.

Each function takes the operator, and then NumPy's arguments. It raises if NumPy must do the work.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ops.arguments import check_choice
from gradatim.ops.comparison import isinf, where
from gradatim.ops.creation import eye
from gradatim.ops.diagonals import tril
from gradatim.ops.operands import as_operands

Function: TypeAlias = Callable[..., Any]


def _hermitian(matrix: Any, upper: bool) -> Tensor:
    """Return the Hermitian matrix that one triangle of `matrix` stands for."""
    a = as_tensor(matrix)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        return a
    a = a.mT.conj() if upper else a
    below = tril(a, -1)
    return where(eye(a.shape[-1], dtype=bool), a.real, below + below.mT.conj())


def _eigh(ours: Function, a: Any, UPLO: str = "L") -> Any:
    check_choice("eigh", "UPLO", UPLO.upper(), ("L", "U"))
    return ours(_hermitian(a, UPLO.upper() == "U"))


def _raising(theirs: Function, result: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return `result`, unless its NaN is NumPy's `LinAlgError`. A trace has no values to test."""
    if result._home is None and not np.isfinite(result._value).all():
        theirs(*[as_tensor(x).numpy() for x in args], **kwargs)
    return result


def _cholesky(ours: Function, a: Any, /, *, upper: bool = False) -> Tensor:
    return _raising(np.linalg.cholesky, ours(_hermitian(a, upper), upper=upper), a, upper=upper)


def _inv(ours: Function, a: Any) -> Tensor:
    return _raising(np.linalg.inv, ours(a), a)


def _solve(ours: Function, a: Any, b: Any) -> Tensor:
    return _raising(np.linalg.solve, ours(a, b), a, b)


def _matrix_power(ours: Function, a: Any, n: int) -> Tensor:
    return _raising(functools.partial(np.linalg.matrix_power, n=n), ours(a, n), a)


def _eig(ours: Function, a: Any) -> Any:
    """Real eigenvalues of a real matrix are real numbers, where their values can be seen."""
    found = ours(a)
    values = found if isinstance(found, Tensor) else found.eigenvalues
    # Ask NumPy, as its later versions may give complex numbers for every matrix.
    if (
        values._home
        or values._value.imag.any()
        or np.linalg.eigvals(np.eye(1, dtype=a.dtype)).dtype.kind == "c"
    ):
        return found
    return values.real.copy() if found is values else found._make(x.real.copy() for x in found)


def _in_double(*operands: Any) -> tuple[np.dtype[Any], list[Tensor]]:
    """NumPy's cut-offs are those of double precision, in which it factorises every matrix."""
    tensors = [as_tensor(x) for x in operands]
    dtype = dtypes.promote(*[x.dtype if x._type.inexact else dtypes.float64 for x in tensors])
    return dtype, [as_tensor(x, dtypes.promote(dtype, dtypes.float64)) for x in tensors]


def _pinv(ours: Function, a: Any, rcond: Any = None, *, rtol: Any = ...) -> Any:
    if rtol is ...:
        rtol = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise ValueError("pinv: give rcond or rtol, not both.")
    if rtol is None:
        return ours(a)
    dtype, (a,) = _in_double(a)
    return as_tensor(ours(a, rtol=rtol), dtype)


def _lstsq(ours: Function, a: Any, b: Any, rcond: float | None = None) -> Any:
    dtype, (a, b) = _in_double(a, b)
    found = ours(a, b, rcond)
    rows, columns = a.shape[-2:]
    deficient = found.rank._home is None and not (found.rank == columns).all()
    residuals = found.residuals[:0] if rows <= columns or deficient else found.residuals
    real = dtypes.real_of(dtype)
    parts = found.solution, residuals, found.rank, found.singular_values
    return found._make(map(as_tensor, parts, (dtype, real, dtypes.int32, real)))


def _floor_divide(ours: Function, x1: Any, x2: Any, /) -> Tensor:
    result: Tensor = ours(x1, x2)
    return _at_infinities(result, *as_operands(x1, x2))


def _divmod(ours: Function, x1: Any, x2: Any, /) -> tuple[Tensor, Tensor]:
    quotient, remainder = ours(x1, x2)
    return _at_infinities(quotient, *as_operands(x1, x2)), remainder


def _at_infinities(quotient: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if not quotient._type.inexact:
        return quotient
    return where(isinf(a) & (b != 0), np.nan, where(isinf(b) & (a * b < 0), -1, quotient))


def _interp(ours: Function, x: Any, xp: Any, fp: Any, **options: Any) -> Any:
    tensors = map(as_tensor, (x, xp, fp))
    return ours(
        *[as_tensor(t, dtypes.promote(t.dtype, dtypes.float64)) for t in tensors], **options
    )


def _linspace(
    ours: Function, start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None
) -> Any:
    if dtype is not None and np.issubdtype(dtype, np.integer):
        return ours(start, stop, num, endpoint=endpoint).floor().astype(dtype)
    return ours(start, stop, num, endpoint=endpoint, dtype=dtype)


def _sinc(ours: Function, x: Any) -> Tensor:
    return where(isinf(x), np.nan, ours(x))


def _reciprocal(ours: Function, x: Tensor, /) -> Any:
    # NumPy divides integers as C does.
    return ours(x) if x._type.inexact else _numpy_decides()


def _numpy_decides() -> Any:
    raise TypeError("No operator does what NumPy does here. Use gd's function of this name.")


def _array(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, int | float | complex) else x


def _of_arrays(ours: Function, a: Any, b: Any) -> Any:
    """A Python number counts as an array here, and so may widen the other operand."""
    return ours(_array(a), _array(b))


def _diff(
    ours: Function, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    return ours(a, n=n, axis=axis, prepend=_array(prepend), append=_array(append))


def _nan_to_num(ours: Function, x: Any, copy: bool | None = True, **values: Any) -> Any:
    result = ours(x, **values)
    if copy or not isinstance(x, Tensor):
        return result if copy else _numpy_decides()
    return x.copy_(result)


CONVENTIONS: dict[Function, Function] = {
    np.linalg.eigh: _eigh,
    np.linalg.eigvalsh: _eigh,
    np.linalg.cholesky: _cholesky,
    np.linalg.inv: _inv,
    np.linalg.solve: _solve,
    np.linalg.matrix_power: _matrix_power,
    np.linalg.eig: _eig,
    np.linalg.eigvals: _eig,
    np.interp: _interp,
    np.linspace: _linspace,
    np.linalg.pinv: _pinv,
    np.linalg.lstsq: _lstsq,
    np.floor_divide: _floor_divide,
    np.divmod: _divmod,
    np.sinc: _sinc,
    np.reciprocal: _reciprocal,
    np.outer: _of_arrays,
    np.inner: _of_arrays,
    np.dot: _of_arrays,
    np.kron: _of_arrays,
    np.diff: _diff,
    np.nan_to_num: _nan_to_num,
}
