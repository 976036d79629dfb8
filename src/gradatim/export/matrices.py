"""Elimination, unrolled, since ONNX has no solver. The size of the matrices must be known."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np

from gradatim.backends.corrections import whole_or_nan
from gradatim.backends.engine import Lacking

# The graph grows with the size, and for the adjugate with its factorial.
_LARGEST_ELIMINATED = 256
_LARGEST_EXPANDED = 4


def _size(a: Any, largest: int) -> int:
    size = operator.index(a.shape[-1])
    if size > largest:
        raise Lacking(f"more than {largest} columns")
    return size


def _eliminate(xp: Any, rows: Any, size: int) -> tuple[Any, Any]:
    """Reduce the first `size` columns to the identity, with partial pivoting.

    Return the other columns, and a row of factors whose product is the determinant.
    """
    place = xp.asarray(np.arange(size)[:, None])
    factors = [xp.ones((*rows.shape[:-2], 1, 1), dtype=rows.dtype)]
    for k in range(size):
        best = k + xp.argmax(xp.abs(rows[..., k:, :1]), axis=-2, keepdims=True)
        rows = xp.take_along_axis(
            rows, xp.where(place == k, best, xp.where(place == best, k, place)), axis=-2
        )
        pivot = rows[..., k : k + 1, :1]
        factors.append(xp.where(best == k, pivot, -pivot))
        scaled = rows[..., k : k + 1, 1:] / xp.where(pivot == 0, 1, pivot)
        rows = xp.where(place == k, scaled, rows[..., 1:] - rows[..., :1] * scaled)
    return rows, xp.concat(factors, axis=-1)


def solve(xp: Any, a: Any, b: Any) -> Any:
    columns = xp.reshape(b, (*a.shape[:-1], math.prod(b.shape[a.ndim - 1 :])))
    x, factors = _eliminate(xp, xp.concat([a, columns], axis=-1), _size(a, _LARGEST_ELIMINATED))
    singular = xp.any(factors == 0, axis=-1, keepdims=True)
    return xp.reshape(xp.where(singular, math.nan, x), b.shape)


def det(xp: Any, a: Any) -> Any:
    return xp.prod(_eliminate(xp, a, _size(a, _LARGEST_ELIMINATED))[1], axis=(-2, -1))


def slogdet(xp: Any, a: Any) -> Any:
    factors = _eliminate(xp, a, _size(a, _LARGEST_ELIMINATED))[1]
    axes = (-2, -1)
    return xp.prod(xp.sign(factors), axis=axes), xp.sum(xp.log(xp.abs(factors)), axis=axes)


def cholesky(xp: Any, a: Any) -> Any:
    size = _size(a, _LARGEST_ELIMINATED)
    a, place, columns = (a + a.mT) / 2, xp.asarray(np.arange(size)[:, None]), []
    for k in range(size):
        column = a[..., k : k + 1] / xp.sqrt(a[..., k : k + 1, k : k + 1])
        columns.append(xp.where(place >= k, column, 0))
        a = a - columns[-1] * columns[-1].mT
    return whole_or_nan(xp, xp.concat(columns, axis=-1))


def adjugate(xp: Any, a: Any, *directions: Any) -> Any:
    """Expand the cofactors by Leibniz's formula, and differentiate each of its products."""
    size = _size(a, _LARGEST_EXPANDED)
    if size == 1:
        return xp.ones_like(a)
    # For the entry (j, i), each term of the determinant that has a[i, j], without that factor.
    orders = list(itertools.permutations(range(size)))
    terms = [(i, o) for j in range(size) for i in range(size) for o in orders if o[i] == j]
    places = np.array([[r * size + c for r, c in enumerate(o) if r != i] for i, o in terms])
    signs = [(-1) ** sum(x > y for x, y in itertools.combinations(o, 2)) for _, o in terms]
    flat = [xp.reshape(x, (*a.shape[:-2], size * size)) for x in (a, *directions)]
    total: Any = 0
    for slots in itertools.permutations(range(size - 1), len(directions)):
        sources = dict(zip(slots, flat[1:], strict=True))
        total = total + math.prod(
            xp.take(sources.get(slot, flat[0]), places[:, slot], axis=-1)
            for slot in range(size - 1)
        )
    signed = total * xp.asarray(signs, dtype=a.dtype)
    return xp.sum(xp.reshape(signed, (*a.shape, math.factorial(size - 1))), axis=-1)
