"""The square root and the polar factor, whose derivatives solve a Sylvester equation.

    S S = A   gives   S dS + dS S = dA

In the eigenvectors of S that divides by sums of eigenvalues, and never by a gap. The derivative of
its solution solves the same equation, so each order costs a few products.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradatim.ir import Node, Type
from gradatim.primitives.base import Composite, LinearInRest, Tangents
from gradatim.primitives.elementwise import add, div, mul, neg, scale, sub, total
from gradatim.primitives.linalg.algebra import (
    adjoint,
    hermitian,
    in_each_row,
    largest_magnitude,
    off_diagonal,
    times,
    transposed,
)
from gradatim.primitives.linalg.base import OnMatrices
from gradatim.primitives.linalg.spectra import eigvalsh, eigvecsh, svdvals, svdvecs
from gradatim.primitives.linalg.systems import inverse
from gradatim.primitives.logic import less, logical_and, where
from gradatim.primitives.structural import broadcast, full, reshape
from gradatim.primitives.transcendental import sqrt
from gradatim.primitives.tuples import results


class _OfOneMatrix(OnMatrices, Composite):
    """`rule` takes the matrix, the result and a tangent."""

    def __init__(
        self, name: str, value: Callable[[Node], Node], rule: Callable[[Node, Node, Node], Node]
    ) -> None:
        super().__init__(name)
        self._value, self._rule = value, rule

    def result_type(self, a: Type) -> Type:
        self.check_matrices(a, "tall")
        return a

    def expanded(self, a: Node) -> Node:
        return self._value(a)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self._rule(node.args[0], node, tangents[0])


class _Sylvester(OnMatrices, Composite, LinearInRest):
    """The X with S X + X S = C, for a Hermitian S that is a function of the first argument.

    `spectrum` gives the eigenvalues and eigenvectors of S, and `change` its tangent. With `skew`,
    only the antisymmetric part of a real C is read, so that one eigenvalue may be tiny.
    """

    def __init__(
        self,
        name: str,
        spectrum: Callable[[Node], tuple[Node, Node]],
        change: Callable[[Node, Node], Node],
        skew: bool = False,
    ) -> None:
        super().__init__(name)
        self._spectrum, self._change, self._skew = spectrum, change, skew

    def result_type(self, a: Type, c: Type) -> Type:
        self.check_matrices(a, "tall")
        if (c.shape, c.dtype) != ((*a.shape[:-2], a.shape[-1], a.shape[-1]), a.dtype):
            raise ValueError(f"{self.name}: {c} is no right-hand side for {a}.")
        return c

    def expanded(self, a: Node, c: Node) -> Node:
        values, v = self._spectrum(a)
        row, within = in_each_row(values, v), times(adjoint(v), times(c, v))
        x = div(within, add(row, transposed(row)))
        if self._skew and c.dtype.kind == "f":
            x = off_diagonal(scale(sub(x, transposed(x)), 0.5))
        return times(times(v, x), adjoint(v))

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (a, _), (da, dc) = node.args, tangents
        ds = da and self._change(a, da)
        residual = total([dc, ds and neg(add(times(ds, node), times(node, ds)))])
        return residual and self(a, residual)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return transposed(self(node.args[0], transposed(cotangent)))


def _spectrum_of_root(a: Node) -> tuple[Node, Node]:
    values = eigvalsh(a)
    # A singular matrix has eigenvalues that only rounding made negative.
    rounding = scale(largest_magnitude(values), -8 * float(np.finfo(a.dtype).eps))
    rounding = broadcast(reshape(rounding, shape=(*rounding.shape, 1)), shape=values.shape)
    zero = full(values.type, 0)
    lost = logical_and(less(rounding, values), less(values, zero))
    return sqrt(where(lost, zero, values)), eigvecsh(a)


def _root(a: Node) -> Node:
    roots, v = _spectrum_of_root(a)
    return hermitian(times(mul(v, in_each_row(roots, v)), adjoint(v)))


def _change_of_root(a: Node, da: Node) -> Node:
    return _with_root(a, hermitian(da))


def _rotation(a: Node) -> Node:
    u, v = results(svdvecs(a))
    return times(u, adjoint(v))


def _change_of_stretch(a: Node, da: Node) -> Node:
    u = POLAR(a)
    return hermitian(add(times(adjoint(u), da), times(adjoint(a), _change_of_rotation(a, u, da))))


def _change_of_rotation(a: Node, u: Node, da: Node) -> Node:
    within = times(adjoint(u), da)
    du = times(u, _with_stretch(a, sub(within, adjoint(within))))
    if a.shape[-2] == a.shape[-1]:
        return du
    over_stretch = inverse(hermitian(times(adjoint(u), a)))
    return add(du, times(sub(da, times(u, within)), over_stretch))


_with_root = _Sylvester("sylvester_with_root", _spectrum_of_root, _change_of_root)
_with_stretch = _Sylvester(
    "sylvester_with_stretch",
    lambda a: (svdvals(a), results(svdvecs(a))[1]),
    _change_of_stretch,
    skew=True,
)
#: The Hermitian square root of the Hermitian part.
SQRTM = _OfOneMatrix("sqrtm", _root, lambda a, root, da: _change_of_root(a, da))
#: The U of A = U P, for a matrix that isn't wide.
POLAR = _OfOneMatrix("polar", _rotation, _change_of_rotation)
ROOTS = (SQRTM, POLAR, _with_root, _with_stretch)
