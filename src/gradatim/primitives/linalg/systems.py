"""Linear systems, square or not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type, array_type
from gradatim.primitives.base import Labels, LinearInRest, Tangents, mixing
from gradatim.primitives.complex_parts import real, real_dtype, to_complex
from gradatim.primitives.elementwise import mul, neg, sub, total
from gradatim.primitives.linalg.algebra import (
    adjoint,
    identity,
    times,
    trace_of_product,
    transposed,
)
from gradatim.primitives.linalg.base import Factorisation, OnMatrices
from gradatim.primitives.structural import permute

# From this size on, substitution saves more than it costs to notice a triangle.
_LEAST_SUBSTITUTED = 32


def _as_columns(a: Any, b: Any) -> tuple[int, ...]:
    return (*a.shape[:-1], math.prod(b.shape[len(a.shape) - 1 :]))


class Solve(OnMatrices, LinearInRest):
    """The `x` with `a @ x = b`. After its stack and its rows, `b` may have any number of axes."""

    def result_type(self, a: Type, b: Type) -> Type:
        self.check_matrices(a, "square")
        if a.dtype != b.dtype or b.shape[: len(a.shape) - 1] != a.shape[:-1]:
            raise ValueError(f"{self.name}: {b} is no right-hand side for {a}.")
        return b

    def on_numpy(self, a: Array, b: Array) -> Any:
        if a.ndim == 2 and len(a) >= _LEAST_SUBSTITUTED:
            for lower, matrix in ((False, a), (True, a.T)):
                if matrix[-1, 0] == 0 and not np.tril(matrix, -1).any():
                    from scipy.linalg import solve_triangular

                    columns = b.reshape(_as_columns(a, b))
                    x = solve_triangular(a, columns, lower=lower, check_finite=False)
                    return x.reshape(b.shape)
        return self.spelled(np, a, b)

    def spelled(self, xp: Any, a: Any, b: Any) -> Any:
        return xp.reshape(xp.linalg.solve(a, xp.reshape(b, _as_columns(a, b))), b.shape)

    def labels(self, node: Node) -> list[Labels]:
        rows = node.args[0].ndim - 2
        return [super().labels(node)[0], mixing(node.ndim, rows)]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        a, b = args
        if a.ndim > node.args[0].ndim:
            return super().batch(node, args, size)
        # With one matrix for all, the examples are more columns, and it is factorised once.
        x = self(a, permute(b, axes=(*range(1, b.ndim), 0)))
        return permute(x, axes=(node.ndim, *range(node.ndim)))

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        da, db = tangents
        residual = total([db, da and neg(times(da, node))])
        return residual and self(node.args[0], residual)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(transposed(node.args[0]), cotangent)


def inverse(a: Node) -> Node:
    return solve(a, identity(a))


class PseudoInverse(OnMatrices):
    """Singular values up to `rtol` of the largest count as zeros, in the rule too.

    The rule needs no singular vectors, so it holds where singular values are repeated.
    """

    def result_type(self, a: Type, rtol: Type) -> Type:
        self.check_matrices(a, "any")
        if (rtol.shape, rtol.dtype) != (a.shape[:-2], real_dtype(a.dtype)):
            raise ValueError(f"{self.name}: {rtol} is not one real number for each of {a}.")
        return array_type((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype)

    def spelled(self, xp: Any, a: Any, rtol: Any) -> Any:
        return xp.linalg.pinv(a, rtol=rtol)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        a, da = node.args[0], tangents[0]
        if da is None:
            return None
        # The products are ordered so that a tall matrix makes nothing square of its height.
        da_h = adjoint(da)
        outside_range = sub(da_h, times(times(da_h, a), node))
        in_null_space = sub(da_h, times(times(node, a), da_h))
        factor = sub(times(in_null_space, adjoint(node)), times(node, da))
        return total([times(factor, node), times(times(node, adjoint(node)), outside_range)])


def _slogdet_rule(a: Node, sign: Node, size: Node, da: Node) -> Tangents:
    change = trace_of_product(inverse(a), da)
    if a.dtype.kind != "c":
        return None, change
    return mul(sign, sub(change, to_complex(real(change)))), real(change)


solve = Solve("solve")
pinv = PseudoInverse("pinv")
#: The sign of the determinant, and then the logarithm of its magnitude.
slogdet = Factorisation(
    "slogdet",
    lambda xp, a: xp.linalg.slogdet(a),
    lambda m, n, dtype: [((), dtype), ((), real_dtype(dtype))],
    _slogdet_rule,
    form="square",
)
