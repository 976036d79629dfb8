"""Triangular and orthogonal factors."""

from typing import Any

from gradatim.ir import Node
from gradatim.primitives.elementwise import add, mul, scale, sub
from gradatim.primitives.linalg.algebra import (
    adjoint,
    hermitian,
    identity,
    in_each_row,
    magnitude,
    resolution,
    times,
    undefined_where,
    upper_half,
)
from gradatim.primitives.linalg.base import Factorisation, MatrixFunction, spelled_hermitian
from gradatim.primitives.linalg.systems import solve
from gradatim.primitives.logic import less_equal
from gradatim.primitives.structural import full, reduce_sum


def _cholesky_rule(a: Node, lower: Node, da: Node) -> Node:
    inner = solve(lower, adjoint(solve(lower, hermitian(da))))
    return times(lower, adjoint(upper_half(inner)))


def _qr_rule(a: Node, q: Node, r: Node, da: Node) -> tuple[Node, Node]:
    sizes, rows = magnitude(r), (r.ndim - 2,)
    pivots = reduce_sum(mul(sizes, identity(sizes)), axes=rows)
    # A column that those before it span has no direction of its own.
    spanned = less_equal(pivots, scale(reduce_sum(sizes, axes=rows), resolution(r)))
    da = mul(in_each_row(undefined_where(spanned, full(pivots.type, 1)), da), da)
    moved = adjoint(solve(adjoint(r), adjoint(da)))
    within = times(adjoint(q), moved)
    growth = upper_half(add(within, adjoint(within)))
    return sub(moved, times(q, growth)), times(growth, r)


def _reflection_signs(xp: Any, a: Any) -> Any:
    signs = []
    for _ in range(a.shape[-1]):
        corner = a[..., :1, :1]
        signs.append(xp.where(xp.real(corner) > 0, xp.ones_like(corner), -xp.ones_like(corner)))
        a = a[..., 1:, 1:] - a[..., 1:, :1] / (corner + signs[-1]) * a[..., :1, 1:]
    return xp.concat(signs, axis=-1)


#: The lower factor of the Hermitian part.
cholesky = MatrixFunction(
    "cholesky",
    lambda xp, a: xp.linalg.cholesky(spelled_hermitian(xp, a)),
    lambda m, n: (n, n),
    _cholesky_rule,
)
#: The reduced Q, and R.
qr = Factorisation(
    "qr",
    lambda xp, a: xp.linalg.qr(a),
    lambda m, n, dtype: [((m, n), dtype), ((n, n), dtype)],
    _qr_rule,
    form="tall",
)
#: A row of signs. With them added to its diagonal, no pivot of the matrix is smaller than one.
reflection_signs = MatrixFunction("reflection_signs", _reflection_signs, lambda m, n: (1, n), None)
