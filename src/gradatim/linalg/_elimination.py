"""Small real matrices, written out as arithmetic on their entries.

A matrix for each row of a batch then stays in the native tiles, and in Taylor mode. Rows are
exchanged by selection, so the results are as accurate as LAPACK's.
"""

import functools
import operator
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.core.conversion import scalar
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.axes import part
from gradatim.ops.comparison import where
from gradatim.ops.joining import concat

_SIZES = (1, 2, 3)


def is_small(a: Tensor) -> bool:
    return a.shape[-1] in _SIZES and a.dtype.kind == "f"


def _entries(a: Tensor) -> list[list[Tensor]]:
    indices = range(a.shape[-1])
    return [[part(part(a, a.ndim - 2, i), a.ndim - 1, j) for j in indices] for i in indices]


class _Triangle(NamedTuple):
    #: Each row from its pivot on.
    rows: list[list[Tensor]]
    #: The sign of the exchanges.
    sign: Tensor


def _eliminated(rows: list[list[Tensor]]) -> _Triangle:
    done, sign = [], scalar(1, rows[0][0].dtype)
    while rows:
        top, *rows = rows
        for index, row in enumerate(rows):
            larger = abs(row[0]) > abs(top[0])
            rows[index] = [where(larger, a, b) for a, b in zip(top, row, strict=True)]
            top = [where(larger, b, a) for a, b in zip(top, row, strict=True)]
            sign = where(larger, -sign, sign)
        done.append(top)
        # Beneath a pivot of zero there is nothing to eliminate.
        pivot = where(top[0] == 0, 1, top[0])
        rows = [
            [entry - row[0] / pivot * above for entry, above in zip(row[1:], top[1:], strict=True)]
            for row in rows
        ]
    return _Triangle(done, sign)


def solve(a: Tensor, b: Tensor) -> Tensor:
    """Solve for the columns of `b`. The two stacks broadcast."""
    augmented = [[*row, part(b, b.ndim - 2, i)] for i, row in enumerate(_entries(a))]
    known: list[Tensor] = []
    for pivot, *factors, right in reversed(_eliminated(augmented).rows):
        terms = map(operator.mul, factors, known)
        known.insert(0, functools.reduce(operator.sub, terms, right) / pivot)
    return concat(known, axis=-2)


def _expansion(rows: list[list[Tensor]]) -> Tensor:
    """Return the determinant, expanded along the first row."""
    top, *others = rows
    if not others:
        return top[0]
    terms = [x * _expansion([r[:j] + r[j + 1 :] for r in others]) for j, x in enumerate(top)]
    return sum(terms[2::2], terms[0]) - sum(terms[3::2], terms[1])


def det(a: Tensor) -> Tensor:
    result = polynomial = _expansion(_entries(a))
    if a.shape[-1] > 2:
        # The polynomial has the derivatives, at singular matrices too. Its value may have lost all
        # its digits where two singular values are small, so elimination gives that.
        rows, sign = _eliminated(_entries(a.detach()))
        value = functools.reduce(operator.mul, [row[0] for row in rows], sign)
        change = polynomial - polynomial.detach()
        result = where(change == 0, value + change, polynomial)
    return emit(p.reshape, result, shape=a.shape[:-2])


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, sign = _eliminated(_entries(a))
    pivots = [emit(p.reshape, row[0], shape=a.shape[:-2]) for row in rows]
    signs = [emit(p.sign, pivot) for pivot in pivots]
    sign = emit(p.reshape, sign, shape=a.shape[:-2]) if sign.ndim else sign
    logs = [emit(p.log, abs(pivot)) for pivot in pivots]
    # Adding zero drops the sign of a zero.
    return functools.reduce(operator.mul, signs, sign) + 0, sum(logs[1:], logs[0])
