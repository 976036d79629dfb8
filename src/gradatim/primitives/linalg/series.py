"""The determinant and the exponential, which are smooth at every matrix.

Their first-order rules can't be written with inverses or eigenvectors, which are not. So each has
one primitive for its derivatives of every order, which takes the directions as more arguments.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type, constant
from gradatim.ir.sizes import unguarded
from gradatim.primitives.base import LinearInRest, Tangents
from gradatim.primitives.elementwise import mul, sub, total
from gradatim.primitives.gathering import INDEX, gather
from gradatim.primitives.linalg.algebra import in_each_matrix, trace_of_product, transposed
from gradatim.primitives.linalg.base import MatrixFunction, OnMatrices, spelled_adjoint
from gradatim.primitives.structural import full, reshape

# For a norm up to one, the terms of the exponential beyond this degree are below rounding.
_DEGREE = 18


class Derivatives(OnMatrices, LinearInRest):
    """A function of the matrix `a`, differentiated once along each of `directions`.

    The function is the transposed gradient of a scalar. So the trace of its product with one
    more direction is symmetric in them all, which gives the transpose.
    """

    def result_type(self, a: Type, *directions: Type) -> Type:
        self.check_matrices(a, "square")
        if any(direction is not a for direction in directions):
            raise ValueError(f"{self.name}: the directions {list(directions)} must be like {a}.")
        return a

    def _along(self, a: Node, *directions: Node) -> Node:
        # In one order, so that equal derivatives are one node.
        return self(a, *sorted(directions, key=attrgetter("serial")))

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        a, *directions = node.args
        terms = [tangents[0] and self._along(a, *directions, tangents[0])]
        for i, tangent in enumerate(tangents[1:]):
            terms.append(tangent and self._along(a, *directions[:i], tangent, *directions[i + 1 :]))
        return total(terms)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        others = (*node.args[:index], *node.args[index + 1 :])
        return transposed(self._along(*others, transposed(cotangent)))


def _places(xp: Any, column: Any) -> Any:
    """Number the entries of each column, from one."""
    return xp.cumulative_sum(xp.ones_like(column), axis=len(column.shape) - 2, dtype=column.dtype)


def _adjugate_at_diagonal(xp: Any, over: Any, directions: Sequence[Any]) -> Any:
    """Differentiate `a @ adjugate(a) = det(a) I` where `a` is diagonal, taking `det(a)` for one.

    `over` is the column of the reciprocals. Each subset of the directions has its bits for index.
    """
    place = _places(xp, over)
    eye = xp.astype(place == place.mT, over.dtype)
    # PyTorch multiplies no real matrix by a complex one.
    known = [xp.astype(over * eye, (directions or [over])[0].dtype)]
    for subset in range(1, 1 << len(directions)):
        terms = [e @ known[subset ^ 1 << i] for i, e in enumerate(directions) if subset >> i & 1]
        change = xp.sum(terms[0] * eye, axis=(-2, -1), keepdims=True)
        known.append(over * (change * eye - sum(terms[1:], terms[0])))
    return known[-1]


def _adjugate_at_singular_values(
    xp: Any, values: Any, directions: Sequence[Any], log_factor: Any
) -> Any:
    """Return the derivative at the diagonal matrix of the column `values`, which decrease.

    It is multiplied by `exp(log_factor)`, which alone might overflow.

    A derivative of the determinant of order q leaves out q of the values, so that the q least may
    be zero. It is a polynomial in a shift of those, and is interpolated from shifts that bring them
    to the size of the next. Nothing is then divided by a value far below that size.
    """
    size, order = values.shape[-2], len(directions) + 1
    if order == size:
        return _adjugate_at_diagonal(xp, xp.ones_like(values), directions) * xp.exp(log_factor)
    next_least = values[..., -order - 1 : -order, :]
    vanishes = next_least == 0
    unit = xp.where(vanishes, xp.ones_like(next_least), next_least)
    values = xp.where(vanishes, xp.ones_like(values), values)
    least = xp.astype(_places(xp, values) > size - order, values.dtype)
    shifts = [(-1) ** i * ((i + 1) // 2 + 0.5) for i in range(order + 1)]
    terms = []
    for shift in shifts:
        weight = math.prod(other / (other - shift) for other in shifts if other != shift)
        shifted = values + shift * least * unit
        logs = xp.sum(xp.log(xp.abs(shifted)), axis=-2, keepdims=True) - order * xp.log(unit)
        factor = weight * math.copysign(1, shift) ** order * xp.exp(logs + log_factor)
        terms.append(factor * _adjugate_at_diagonal(xp, unit / shifted, directions))
    return sum(terms[1:], terms[0]) * (next_least / unit)


def _quotient(xp: Any, a: Any, b: Any) -> Any:
    return xp.where(b == 0, xp.zeros_like(b), a / b)


def _row_exponents(xp: Any, a: Any, directions: Sequence[Any]) -> Any:
    """Return the column of powers of two that brings the rows to one size.

    Singular values would otherwise lose the small rows. But a derivative of order q can leave out
    q rows. Those that are smallest beside a direction take their size from it, as in scaling them
    up they would make it huge, and its terms would cancel.
    """
    order = len(directions) + 1
    sizes = own = xp.max(xp.abs(a), axis=-1, keepdims=True)
    for direction in directions:
        along = xp.max(xp.abs(direction), axis=-1, keepdims=True)
        overall = _quotient(xp, *[xp.max(x, axis=-2, keepdims=True) for x in (along, own)])
        ratios = _quotient(xp, along, own)
        # The q-th largest is the least that fewer than q are larger than.
        larger = xp.sum(xp.astype(ratios.mT > ratios, ratios.dtype), axis=-1, keepdims=True)
        ratio = xp.min(xp.where(larger < order, ratios, math.inf), axis=-2, keepdims=True)
        ratio = xp.maximum(ratio, overall)
        sizes = xp.maximum(sizes, _quotient(xp, along, ratio))
    return xp.floor(xp.log2(xp.where(sizes == 0, xp.ones_like(sizes), sizes)))


class Adjugate(Derivatives):
    def simplify(self, type: Type, *args: Node) -> Node | None:
        beyond_degree = not unguarded(type.shape[-1]) and len(args) > type.shape[-1]
        return full(type, 0) if beyond_degree else super().simplify(type)

    def on_numpy(self, a: Array, *directions: Array) -> Any:
        if not directions:
            # The errors of these two cancel, however near to singular the matrix is.
            volume = np.linalg.det(a)[..., None, None]
            if (np.abs(volume) >= np.finfo(volume.dtype).tiny).all():
                result = volume * np.linalg.inv(a)
                if np.isfinite(result).all():
                    return result
        return self.spelled(np, a, *directions)

    def spelled(self, xp: Any, a: Any, *directions: Any) -> Any:
        units, log_factor = [], 0
        for _ in ("rows", "columns"):
            exponents = _row_exponents(xp, a, directions)
            units.append(2.0**exponents)
            log_factor = log_factor + xp.sum(exponents, axis=-2, keepdims=True) * math.log(2)
            a, directions = (a / units[-1]).mT, tuple((e / units[-1]).mT for e in directions)
        u, values, vh = xp.linalg.svd(a, full_matrices=False)
        uh, v = spelled_adjoint(xp, u), spelled_adjoint(xp, vh)
        rotated = [uh @ direction @ v for direction in directions]
        inner = _adjugate_at_singular_values(xp, values[..., None], rotated, log_factor)
        balanced = xp.linalg.det(u @ vh)[..., None, None] * (v @ xp.astype(inner, a.dtype) @ uh)
        return balanced / units[1] / units[0].mT


def _norm(xp: Any, a: Any) -> Any:
    return xp.max(xp.sum(xp.abs(a), axis=-2, keepdims=True), axis=-1, keepdims=True)


def _exponential(xp: Any, a: Any, degree: int, loop: Any) -> Any:
    """Halve each matrix until its series is short, and square the sum as many times."""
    square = a @ a
    # The powers' norms may be far smaller than those of the matrix, and needless halving rounds.
    bound = xp.maximum(xp.sqrt(_norm(xp, square)), _norm(xp, square @ a) ** (1 / 3))
    bound = xp.maximum(xp.fmin(bound, _norm(xp, a)), 0.5)
    mantissa, halvings = xp.frexp(bound)
    a = a * (mantissa / bound)
    powers = [xp.eye(a.shape[-1], dtype=a.dtype), a, a @ a]
    cube = powers[2] @ a
    result: Any = None
    for start in reversed(range(0, degree + 1, 3)):
        terms = sum(power * (1 / math.factorial(i)) for i, power in enumerate(powers, start))
        result = terms if result is None else terms + cube @ result
    return loop(0, xp.max(halvings), lambda done, x: xp.where(done < halvings, x @ x, x), result)


def _loop(start: int, stop: Any, step: Any, value: Any) -> Any:
    for index in range(start, int(stop)):
        value = step(index, value)
    return value


def _blocks(xp: Any, diagonal: Any, corner: Any) -> Any:
    rows = [[diagonal, corner], [xp.zeros_like(diagonal), diagonal]]
    return xp.concat([xp.concat(row, axis=-1) for row in rows], axis=-2)


def _in_a_corner(xp: Any, function: Any, a: Any, directions: Sequence[Any]) -> Any:
    """Return a derivative of `function`, from its value for a triangle of blocks."""
    size, norms = a.shape[-1], [_norm(xp, direction) for direction in directions]
    # A long direction would add halvings.
    units = [xp.where(norm == 0, xp.ones_like(norm), norm) for norm in norms]
    left = [direction / unit for direction, unit in zip(directions, units, strict=True)]
    while left:
        a = _blocks(xp, a, left.pop())
        left = [_blocks(xp, direction, xp.zeros_like(direction)) for direction in left]
    return math.prod(units, start=function(a)[..., :size, a.shape[-1] - size :])


def _balancing(xp: Any, a: Any, rounds: int) -> Any:
    """Return the powers of two `d[j] / d[i]` that bring each row of `a` to its column's size.

    Entries in unlike units would otherwise set the number of halvings, and swamp the small ones.
    """
    sizes = xp.abs(a)
    exponents, limit = xp.zeros_like(sizes[..., :1]), 511 if sizes.dtype.itemsize == 8 else 63
    ratios = xp.ones_like(sizes)
    for _ in range(rounds):
        rows, columns = (
            xp.max(x, axis=-1, keepdims=True) for x in (sizes * ratios, (sizes * ratios).mT)
        )
        # Both ends of an entry move at once, so each goes half of the way.
        steps = xp.trunc((xp.log2(rows) - xp.log2(columns)) / 4)
        steps = xp.where(xp.isfinite(steps), steps, xp.zeros_like(steps))
        if xp is np and not steps.any():
            break
        exponents = xp.clip(exponents + steps, -limit, limit)
        ratios = 2.0 ** (exponents.mT - exponents)
    return ratios


def _balanced(xp: Any, function: Any, a: Any, directions: Sequence[Any]) -> Any:
    # Only NumPy can stop early.
    ratios = _balancing(xp, a, 200 if xp is np else 16)
    return _in_a_corner(xp, function, a * ratios, [e * ratios for e in directions]) * ratios.mT


class Exponential(Derivatives):
    def on_numpy(self, a: Array, *directions: Array) -> Any:
        return self.by_series(np, a, *directions)

    def by_series(self, xp: Any, a: Any, *directions: Any, loop: Any = _loop) -> Any:
        """Compute the result on NumPy or an engine. `loop` is like `jax.lax.fori_loop`."""
        degree = _DEGREE + len(directions)
        return _balanced(xp, lambda x: _exponential(xp, x, degree, loop), a, directions)

    def spelled(self, xp: Any, a: Any, *directions: Any) -> Any:
        return _balanced(xp, xp.linalg.expm, a, directions)


def _cofactors(a: Node) -> Node:
    """Return the transposed adjugate of a matrix up to 3 × 3, as a polynomial in its entries."""
    n = int(a.shape[-1])
    flat, rows = reshape(a, shape=(*a.shape[:-2], n * n)), np.arange(n)[:, None]

    def shifted(down: int, right: int) -> Node:
        places = (rows + down) % n * n + (rows.T + right) % n
        index = constant(places.astype(INDEX).reshape(*[1] * (a.ndim - 2), -1))
        return reshape(gather(flat, index, axis=a.ndim - 2), shape=a.shape)

    if n == 3:
        return sub(mul(shifted(1, 1), shifted(2, 2)), mul(shifted(1, 2), shifted(2, 1)))
    signs = in_each_matrix(((-1) ** (rows + rows.T)).astype(a.dtype), a)
    return mul(signs, shifted(1, 1)) if n == 2 else signs


def _det_rule(a: Node, y: Node, da: Node) -> Node:
    small = not unguarded(a.shape[-1]) and 0 < a.shape[-1] <= 3
    return trace_of_product(transposed(_cofactors(a)) if small else adjugate(a), da)


adjugate = Adjugate("adjugate")
expm = Exponential("expm")
det = MatrixFunction(
    "det",
    lambda xp, a: xp.linalg.det(a),
    lambda m, n: (),
    _det_rule,
)
