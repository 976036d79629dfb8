"""Gaussian elimination of a small matrix. It pivots by selecting, so each lane has its own pivots.

A column is held in registers, and `span` loops over the columns. So the code grows as n², and the
work as n³. No branch and no address depends on the entries.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.kernels.routines import Entries, Routine, Span, column_of, put_column
from gradatim.compiler.codegen.maths import vector_math


def _is_zero(x: Value) -> Value:
    return x.compare("oeq", 0)


def _largest(column: Sequence[Value]) -> Value:
    """Return the position of the first entry of the largest magnitude, as a float."""
    size, position = abs(column[0]), column[0].like(0)
    for i, entry in enumerate(column[1:], 1):
        larger = abs(entry) > size
        size, position = larger.select(abs(entry), size), larger.select(entry.like(i), position)
    return position


def _exchanged(column: Sequence[Value], position: Value) -> list[Value]:
    """Exchange the first entry with that at `position`."""
    top, rest = column[0], []
    for i, entry in enumerate(column[1:], 1):
        chosen = position.compare("oeq", i)
        top = chosen.select(entry, top)
        rest.append(chosen.select(column[0], entry))
    return [top, *rest]


def pivoted(column: Sequence[Value]) -> tuple[Value, Value, list[Value]]:
    """Return a column's pivot, its position, and the multipliers that clear the entries below."""
    position = _largest(column)
    pivot, *below = _exchanged(column, position)
    # Below a zero pivot there are only zeros.
    divisor = _is_zero(pivot).select(pivot.like(1), pivot)
    # An entry that isn't finite spreads until it reaches a pivot.
    pivot = (abs(pivot) < math.inf).select(pivot, math.nan)
    return pivot, position, [entry / divisor for entry in below]


def eliminated(
    column: Sequence[Value], position: Value, multipliers: Sequence[Value]
) -> list[Value]:
    top, *below = _exchanged(column, position)
    return [top, *[x - m * top for x, m in zip(below, multipliers, strict=True)]]


def _lu(span: Span, n: int, lu: Entries, a: Entries) -> None:
    """Factorise as LINPACK does, where an exchange leaves the earlier multipliers in place.

    The last row has each pivot's distance below the diagonal. The last pivot has none, and in its
    place is 1, or NaN if the matrix is singular or not finite.
    """
    regular = []
    for k in range(n):
        source = lu if k else a
        pivot, position, multipliers = pivoted(column_of(source, k, k, n))
        for j in span(k + 1, n):
            put_column(lu, j, k, eliminated(column_of(source, j, k, n), position, multipliers))
        put_column(lu, k, k, [pivot, *multipliers, position])
        regular.append(abs(pivot) > 0)
    lu[n, n - 1] = functools.reduce(operator.and_, regular).select(pivot.like(1), math.nan)


def _lu_solve(span: Span, n: int, result: Entries, lu: Entries, b: Entries) -> None:
    x = [b[i] for i in range(n)]
    for k in range(n - 1):
        x[k:] = eliminated(x[k:], lu[n, k], column_of(lu, k, k + 1, n))
    for k in reversed(range(n)):
        result[k] = known = x[k] / (lu[k, k] if k < n - 1 else lu[k, k] * lu[n, k])
        x[:k] = [x[i] - lu[i, k] * known for i in range(k)]


def _lu_solve_transposed(span: Span, n: int, result: Entries, lu: Entries, b: Entries) -> None:
    x = [b[i] for i in range(n)]
    for k in range(n):
        x[k] /= lu[k, k] if k else lu[k, k] * lu[n, n - 1]
        x[k + 1 :] = [x[j] - lu[k, j] * x[k] for j in range(k + 1, n)]
    for k in reversed(range(n - 1)):
        for i in range(k + 1, n):
            x[k] -= lu[i, k] * x[i]
        x[k:] = _exchanged(x[k:], lu[n, k])
    for k in range(n):
        result[k] = x[k]


def _signed_pivots(n: int, lu: Entries) -> list[Value]:
    """Return numbers whose product is the determinant."""
    pivots = [lu[k, k] for k in range(n)]
    return [*[_is_zero(lu[n, k]).select(x, -x) for k, x in enumerate(pivots[:-1])], pivots[-1]]


def _lu_sign(span: Span, n: int, result: Entries, lu: Entries) -> None:
    signs = [
        (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x)) for x in _signed_pivots(n, lu)
    ]
    # Adding zero drops the sign of a zero.
    result[()] = functools.reduce(operator.mul, signs) + 0


def _lu_log(span: Span, n: int, result: Entries, lu: Entries) -> None:
    result[()] = lu[0, 0].like(0)
    for k in span(0, n):
        result[()] += vector_math.log(abs(lu[k, k])).rounded()


def split(x: Value) -> tuple[Value, Value]:
    """Return m and the integer e with x = m 2ᵉ, where m is near one if x is a normal number."""
    mantissa, bias = vector_math.FORMATS[x.element][:2]
    exponent = (abs(x).as_integer() >> mantissa) - bias
    exponent = exponent.intrinsic("smin", exponent.like(bias - 1))
    return (x * vector_math.power_of_two(-exponent, x.element, 0)).rounded(), exponent


def product(factors: Sequence[tuple[Value, Value]]) -> Value:
    """Multiply numbers that were `split`. It overflows or underflows only if the result does."""
    mantissas, exponents = zip(*factors, strict=True)
    result: Value = functools.reduce(operator.mul, mantissas)
    left, limit = (
        functools.reduce(operator.add, exponents),
        vector_math.FORMATS[result.element].bias,
    )
    for _ in range(2):
        step = left.intrinsic("smin", left.like(limit)).intrinsic("smax", left.like(1 - limit))
        result, left = result * vector_math.power_of_two(step, result.element, 0), left - step
    return result.rounded()


def _lu_det(span: Span, n: int, result: Entries, lu: Entries) -> None:
    result[()] = product(list(map(split, _signed_pivots(n, lu)))) + 0


def _cholesky(span: Span, n: int, lower: Entries, a: Entries) -> None:
    """Factorise the symmetric part, or give all NaN if that isn't positive definite."""
    for j in span(0, n):
        put_column(lower, j, 0, [a[i, j] + (a[j, i] - a[i, j]) * 0.5 for i in range(n)])
    positive = []
    for k in range(n):
        pivot, *below = column_of(lower, k, k, n)
        root = pivot.intrinsic("sqrt")
        below = [entry / root for entry in below]
        put_column(lower, k, 0, [*[root.like(0)] * k, root, *below])
        for j in span(k + 1, n):
            pairs, factor = zip(column_of(lower, j, k + 1, n), below, strict=True), lower[j, k]
            put_column(lower, j, k + 1, [entry - m * factor for entry, m in pairs])
        positive.append(pivot > 0)
    # An infinite entry has made NaN of its own column, or of a later one.
    fine = functools.reduce(operator.and_, positive)
    for j in span(0, n):
        put_column(
            lower, j, 0, [fine.select(entry, math.nan) for entry in column_of(lower, j, 0, n)]
        )


LU = Routine("lu", _lu, lambda n: (n + 1, n), lambda n, _: n**3)
#: These take the factors and one right-hand side.
LU_SOLVE = Routine("lu_solve", _lu_solve, lambda n: (n,), lambda n, _: 3 * n * n)
LU_SOLVE_TRANSPOSED = Routine(
    "lu_solve_transposed", _lu_solve_transposed, lambda n: (n,), lambda n, _: 3 * n * n
)
#: The determinant, its sign, and the logarithm of its magnitude.
LU_DET = Routine("lu_det", _lu_det, lambda n: (), lambda n, _: 10 * n)
LU_SIGN = Routine("lu_sign", _lu_sign, lambda n: (), lambda n, _: 6 * n)
LU_LOG = Routine("lu_log", _lu_log, lambda n: (), lambda n, _: 20 * n)
CHOLESKY = Routine(
    "cholesky_factor", _cholesky, lambda n: (n, n), lambda n, _: n**3 // 3 + 4 * n * n
)
