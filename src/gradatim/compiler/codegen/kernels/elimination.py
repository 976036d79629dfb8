"""Gaussian elimination of a small matrix in registers. It pivots by selecting, with no branch."""

import functools
import math
import operator

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.maths import vector_math

_Rows = list[list[Value]]


def _eliminated(rows: _Rows) -> tuple[_Rows, list[Value]]:
    """Return the rows as an upper triangle and any further columns, and each exchange's flag."""
    rows, exchanges = list(rows), []
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            larger = abs(rows[i][k]) > abs(rows[k][k])
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k] = [larger.select(b, a) for a, b in pairs]
            rows[i] = [larger.select(a, b) for a, b in pairs]
            exchanges.append(larger)
        pivot = rows[k][k]
        for i in range(k + 1, len(rows)):
            # Below a zero pivot there are only zeros.
            factor = pivot.compare("une", 0).select(rows[i][k] / pivot, 0)
            rows[i] = [b - factor * a for a, b in zip(rows[k], rows[i], strict=True)]
    return rows, exchanges


def _finite(a: _Rows) -> Value:
    return functools.reduce(operator.and_, [abs(x) < math.inf for row in a for x in row])


def solve(a: _Rows, b: _Rows) -> _Rows:
    """Return the x with a x = b, or NaN if `a` is singular or not finite."""
    size = len(a)
    rows, _ = _eliminated([[*left, *right] for left, right in zip(a, b, strict=True)])
    regular = _finite(a)
    x: _Rows = [[] for _ in a]
    for k in reversed(range(size)):
        line = rows[k][size:]
        for j in reversed(range(k + 1, size)):
            line = [own - rows[k][j] * known for own, known in zip(line, x[j], strict=True)]
        x[k] = [own / rows[k][k] for own in line]
        regular &= rows[k][k].compare("une", 0)
    return [[regular.select(entry, math.nan) for entry in line] for line in x]


def slogdet(a: _Rows) -> tuple[Value, Value]:
    """Return the sign of the determinant and the logarithm of its magnitude."""
    rows, exchanges = _eliminated(a)
    pivots, finite = [row[k] for k, row in enumerate(rows)], _finite(a)
    negative = functools.reduce(operator.xor, [*exchanges, *[pivot < 0 for pivot in pivots]])
    regular = functools.reduce(operator.and_, [pivot.compare("une", 0) for pivot in pivots])
    sign = regular.select(negative.select(pivots[0].like(-1), 1), 0)
    size = functools.reduce(operator.add, [vector_math.log(abs(x)).rounded() for x in pivots])
    return finite.select(sign, math.nan), finite.select(size, math.nan)
