"""Eigenvalues and singular values of 2 × 2 and 3 × 3 matrices, by Jacobi's rotations.

Every matrix takes the same number of sweeps, so its bits don't depend on the other lanes. The
vectors are products of rotations, and so are orthonormal however close the values are.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.kernels.elimination import split
from gradatim.compiler.codegen.kernels.routines import Entries, Routine, Span, put_column
from gradatim.compiler.codegen.maths import vector_math

_Column = list[Value]

#: Convergence is quadratic. This many sweeps take any matrix of a size to rounding.
_SWEEPS = {"double": {1: 0, 2: 1, 3: 5}, "float": {1: 0, 2: 1, 3: 4}}
#: Beside a largest entry near one, the square of a smaller number would underflow.
_NEGLIGIBLE = {"double": 1e-150, "float": 1e-18}


def _total(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms).rounded()


def _scaled(n: int, a: Entries) -> tuple[list[_Column], Value, Value]:
    """Return the columns over a power of two that brings the largest entry near one.

    Then come that power, and one. Both are NaN if an entry isn't finite.
    """
    columns = [[a[i, j] for i in range(n)] for j in range(n)]
    entries = list(itertools.chain(*columns))
    largest = functools.reduce(lambda x, y: (x > y).select(x, y), map(abs, entries))
    _, exponent = split(largest)
    exponent = exponent.intrinsic(
        "smax", exponent.like(1 - vector_math.FORMATS[largest.element].bias)
    )
    unit, over = (vector_math.power_of_two(k, largest.element, 0) for k in (exponent, -exponent))
    one = _total([x * 0 for x in entries]) + 1
    return (
        [[(x * over).rounded() for x in column] for column in columns],
        (unit * one).rounded(),
        one,
    )


def _identity(n: int, like: Value) -> list[_Column]:
    return [[like.like(i == j) for i in range(n)] for j in range(n)]


def _pairs(n: int, sweeps: int = 1) -> list[tuple[int, ...]]:
    return [*itertools.combinations(range(n), 2)] * sweeps


def _direction(x: Value, y: Value, negligible: Value) -> tuple[Value, Value]:
    """Return the cosine and the sine of the angle of (x, y), or of zero if that is `negligible`."""
    x, y = negligible.select(x.like(1), x), negligible.select(y.like(0), y)
    over = 1 / (x * x + y * y).intrinsic("sqrt")
    return (x * over).rounded(), (y * over).rounded()


def _rotation(first: Value, second: Value, between: Value) -> tuple[Value, Value, Value]:
    """Return the least rotation that makes a symmetric 2 × 2 matrix diagonal.

    That is its cosine and its sine, and what the second entry of the diagonal gains from the first.
    """
    negligible = abs(between) < _NEGLIGIBLE[between.element]
    between = negligible.select(between.like(0), between)
    half = ((second - first) * 0.5).rounded()
    run = negligible.select(
        half.like(1), abs(half) + (half * half + between * between).intrinsic("sqrt")
    )
    rise = (half < 0).select(-between, between)
    return *_direction(run, rise, negligible), (rise / run * between).rounded()


def _turned(x: Value, y: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    return cos * x - sin * y, cos * y + sin * x


def _turn(columns: list[_Column], i: int, j: int, cos: Value, sin: Value) -> None:
    pairs = [_turned(x, y, cos, sin) for x, y in zip(columns[i], columns[j], strict=True)]
    columns[i], columns[j] = map(list, zip(*pairs, strict=True))


def _sorted(columns: list[_Column]) -> list[_Column]:
    """Order the columns by their last entries."""
    for i, j in _pairs(len(columns)):
        smaller = columns[j][-1] < columns[i][-1]
        pairs = list(zip(columns[i], columns[j], strict=True))
        columns[i] = [smaller.select(y, x) for x, y in pairs]
        columns[j] = [smaller.select(x, y) for x, y in pairs]
    return columns


def _eigh(span: Span, n: int, out: Entries, a: Entries) -> None:
    """Give the eigenvectors of the symmetric part as columns, each above its eigenvalue."""
    columns, unit, one = _scaled(n, a)
    values, vectors = [columns[i][i] for i in range(n)], _identity(n, one)
    off = {
        frozenset((i, j)): columns[i][j] + (columns[j][i] - columns[i][j]) * 0.5
        for i, j in _pairs(n)
    }
    for i, j in _pairs(n, _SWEEPS[one.element][n]):
        cos, sin, shift = _rotation(values[i], values[j], off[frozenset((i, j))])
        values[i], values[j] = values[i] - shift, values[j] + shift
        off[frozenset((i, j))] = one.like(0)
        for k in set(range(n)) - {i, j}:
            first, second = frozenset((k, i)), frozenset((k, j))
            off[first], off[second] = _turned(off[first], off[second], cos, sin)
        _turn(vectors, i, j, cos, sin)
    found = _sorted([[*vector, value] for vector, value in zip(vectors, values, strict=True)])
    for j, (*vector, value) in enumerate(found):
        put_column(out, j, 0, [*[x * one for x in vector], value * unit])


def _svd(span: Span, n: int, out: Entries, a: Entries) -> None:
    """Give U, then V below it, then a row of the singular values.

    Rotations make the columns of A V orthogonal. U comes from a QR factorisation of that, since
    dividing by the singular values would fail where they are small.
    """

    def dot(i: int, j: int) -> Value:
        return _total([x * y for x, y in zip(both[i][:n], both[j], strict=False)])

    columns, unit, one = _scaled(n, a)
    both = [[*column, *axis] for column, axis in zip(columns, _identity(n, one), strict=True)]
    for i, j in _pairs(n, _SWEEPS[one.element][n]):
        _turn(both, i, j, *_rotation(dot(i, i), dot(j, j), dot(i, j))[:2])
    both = _sorted([[*column, -dot(j, j)] for j, column in enumerate(both)])
    # Each of these is a row of A V, and then a column of U.
    rows = [[*[column[i] for column in both], *axis] for i, axis in enumerate(_identity(n, one))]
    for i, j in _pairs(n):
        negligible = abs(rows[j][i]) < _NEGLIGIBLE[one.element]
        _turn(rows, i, j, *_direction(rows[i][i], -rows[j][i], negligible))
    bound = one.like(math.inf)
    for j, row in enumerate(rows):
        sign = (row[j] < 0).select(-one, one)
        # Rounding must not put equal values out of order.
        bound = (abs(row[j]) < bound).select(abs(row[j]), bound)
        u, v = [x * sign for x in row[n:]], [x * one for x in both[j][n : 2 * n]]
        put_column(out, j, 0, [*u, *v, bound * unit])


EIGH = Routine("jacobi_eigh", _eigh, lambda n: (n + 1, n), lambda n, _: 11 * n**4)
SVD = Routine("jacobi_svd", _svd, lambda n: (2 * n + 1, n), lambda n, _: 16 * n**4)
