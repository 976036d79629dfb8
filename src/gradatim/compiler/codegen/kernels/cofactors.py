"""The derivatives of a determinant, at a matrix of any rank.

Complete pivoting finds X and Y of determinant one for which X A Y is a diagonal matrix D. Then

    adjugate(A + E)  =  Y adjugate(D + X E Y) X

and the derivatives at D are sums of minors of the directions, in which nothing is divided.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.kernels.elimination import eliminated, pivoted, product, split
from gradatim.compiler.codegen.kernels.routines import (
    Entries,
    Index,
    Routine,
    Span,
    column_of,
    is_at,
    put_column,
)

_Set = tuple[int, ...]


def _size(column: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: (a > b).select(a, b), map(abs, column))


def _diagonalise(span: Span, n: int, out: Entries, a: Entries) -> None:
    """Give three matrices, one below the other: one with the diagonal of D, then X, then Y."""
    sign = one = a[0, 0].like(1)
    for j in span(0, n):
        unit = [is_at(i, j, one).select(one, 0) for i in range(n)]
        put_column(out, j, 0, [*column_of(a, j, 0, n), *unit, *unit])
    for k in range(n):
        for j in span(k + 1, n):
            larger = _size(column_of(out, j, k, n)) > _size(column_of(out, k, k, n))
            for i in (*range(k, n), *range(2 * n, 3 * n)):
                # With one of the two columns negated, the determinant stays.
                first, second = out[i, k], out[i, j]
                out[i, k], out[i, j] = larger.select(second, first), larger.select(-first, second)
        out[k, k], position, multipliers = pivoted(column_of(out, k, k, n))
        divisor = out[k, k].compare("oeq", 0).select(one, out[k, k])
        sign = (position > 0).select(-sign, sign)
        for j in span(k + 1, n):
            column = eliminated(column_of(out, j, k, n), position, multipliers)
            put_column(out, j, k, column)
            factor = column[0] / divisor
            for i in range(2 * n, 3 * n):
                out[i, j] -= factor * out[i, k]
        for j in span(0, n if multipliers else 0):
            column = column_of(out, j, n + k, 2 * n)
            put_column(out, j, n + k, eliminated(column, position, multipliers))
    for i, j in [(n - 1, n - 1), *[(2 * n - 1, j) for j in range(n)]]:
        out[i, j] = (out[i, j] * sign).rounded()


def _subsets(span: Span, n: int, size: int, start: Index = 0) -> Iterator[list[Index]]:
    if not size:
        yield []
        return
    for first in span(start, n - size + 1):
        for rest in _subsets(span, n, size - 1, first + 1):
            yield [first, *rest]


def _without(items: _Set, position: int) -> _Set:
    return items[:position] + items[position + 1 :]


def _mixed_cofactors(blocks: Sequence[Sequence[Sequence[Value]]]) -> list[list[Value]]:
    """Return the cofactors of a sum of q - 1 blocks of q × q, in their terms with one of each."""

    @functools.cache
    def minor(rows: _Set, columns: _Set, unused: _Set) -> Value:
        if len(rows) == 1:
            return blocks[unused[0]][rows[0]][columns[0]]
        terms = [
            (-blocks[block][rows[0]][column] if j % 2 else blocks[block][rows[0]][column])
            * minor(rows[1:], _without(columns, j), _without(unused, e))
            for e, block in enumerate(unused)
            for j, column in enumerate(columns)
        ]
        return functools.reduce(operator.add, terms).rounded()

    def cofactor(i: int, j: int) -> Value:
        value = minor(_without(every, i), _without(every, j), every[:-1])
        return -value if (i + j) % 2 else value

    every = tuple(range(len(blocks) + 1))
    return [[cofactor(i, j) for j in every] for i in every]


def _at_diagonal(span: Span, n: int, result: Entries, d: Entries, *directions: Entries) -> None:
    """Differentiate the adjugate. With q - 1 directions, each term leaves out q entries of D."""
    zero, factors = d[0, 0].like(0), [split(d[k, k]) for k in range(n)]
    for j in span(0, n):
        put_column(result, j, 0, [zero] * n)
    for chosen in _subsets(span, n, len(directions) + 1):
        kept = []
        for k, (mantissa, exponent) in enumerate(factors):
            left_out = functools.reduce(operator.or_, [is_at(k, i, zero) for i in chosen])
            kept.append((left_out.select(zero.like(1), mantissa), (~left_out).select(exponent, 0)))
        weight = product(kept)
        blocks = [[[e[i, j] for j in chosen] for i in chosen] for e in directions]
        cofactors = _mixed_cofactors(blocks) if blocks else [[zero.like(1)]]
        for i, row in zip(chosen, cofactors, strict=True):
            for j, cofactor in zip(chosen, row, strict=True):
                result[j, i] += weight * cofactor


def _work_at_diagonal(n: int, directions: int) -> int:
    order = directions + 1
    return math.comb(n, order) * (5 * n + order * math.comb(2 * order, order) * 2)


DIAGONALISE = Routine("diagonalise", _diagonalise, lambda n: (3 * n, n), lambda n, _: 12 * n**3)
#: It takes D, of which it reads only the diagonal, and then X E Y for each direction E.
ADJUGATE_AT_DIAGONAL = Routine(
    "adjugate_at_diagonal", _at_diagonal, lambda n: (n, n), _work_at_diagonal
)
