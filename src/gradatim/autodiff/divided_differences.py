"""Divided differences f[x₀, …, xₖ] that keep their digits where the points are close or equal.

For distant points they are quotients, (f[x₁, …, xₖ] - f[x₀, …, xₖ₋₁]) / (xₖ - x₀). For close ones
they are means of f⁽ᵏ⁾ / k! under a B-spline (Hermite and Genocchi), found by quadrature.

How close is close depends on f, so both are computed. The quadrature is taken if it agrees with the
quotient to within the quotient's rounding error. A kink between two points fails that test.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.support import Supports
from gradatim.ir import Array, Node, constant, dependents
from gradatim.primitives.linalg.algebra import in_dtype, magnitude

#: From an order and an array of points to that derivative at each, and to a `rounding_error` of it.
Derivative: TypeAlias = Callable[[int, Node], Sequence[Node]]


def rounding_error(y: Node, x: Node) -> Node:
    """Return about how far rounding moves the function `y` of `x`, in units of the precision.

    It is not the size of `y` where terms cancel, as those of exp(x) - 1 do.
    """
    errors, supports = {x: magnitude(x)}, Supports()
    for node in dependents([y], [x]):
        if node is x or node.dtype.kind not in "fc":
            continue
        terms = [magnitude(node)]
        for index, arg in enumerate(node.args if node.op.differentiable else ()):
            if arg in errors:
                nudges: list[Node | None] = [None] * len(node.args)
                nudges[index] = in_dtype(errors[arg], arg.dtype)
                if moved := supports.jvp(node, nudges):
                    size = magnitude(moved)
                    terms.append(p.where(p.isfinite(size), size, p.full(size.type, 0)))
        errors[node] = p.total(terms) or terms[0]
    return errors.get(y) or magnitude(y)


def _taken(x: Node, positions: Array) -> Node:
    shape = (*[1] * (x.ndim - 1), positions.size)
    return p.gather(x, constant(positions.astype(p.INDEX).reshape(shape)), axis=x.ndim - 1)


def _times_weights(samples: Node, weights: Array) -> Node:
    """Apply a matrix or a vector of `weights` to the last axis."""
    lead, own = range(samples.ndim - 1), range(samples.ndim - 1, samples.ndim + weights.ndim - 2)
    matrix = constant(weights.astype(samples.dtype))
    return p.contract_as(samples, (*lead, -1), matrix, (-1, *own), (*lead, *own))


def _last_axis(x: Node) -> list[Node]:
    parts = [p.narrow(x, x.ndim - 1, i, 1) for i in range(x.shape[-1])]
    return [p.reshape(part, shape=x.shape[:-1]) for part in parts]


def _safe_quotient(x: Node, gap: Node) -> Node:
    divisor = p.where(p.equal(gap, p.full(gap.type, 0)), p.full(gap.type, 1), gap)
    return p.div(x, in_dtype(divisor, x.dtype))


class _Level(NamedTuple):
    """The differences of one order, for each ascending tuple of points."""

    values: Node
    errors: Node
    #: For every tuple, as an index with an axis for each point, the position of its sorted self.
    positions: Array


def _tuples(n: int, order: int) -> tuple[Array, Array]:
    """Return the ascending tuples as the columns of a matrix, and the `positions` of a level."""
    shape = (n,) * (order + 1)
    codes = np.ravel_multi_index(tuple(np.sort(np.indices(shape, np.int32), axis=0)), shape)
    distinct, positions = np.unique(codes, return_inverse=True)
    return np.array(np.unravel_index(distinct, shape)), positions.reshape(shape)


class _Quadrature:
    """Interpolates a derivative between each pair of points, at Lobatto's nodes."""

    def __init__(self, points: Node, count: int) -> None:
        self._points = points
        (low, high), self._pairs = _tuples(points.shape[-1], 1)
        legendre = np.polynomial.Legendre.basis(count - 1)
        nodes = np.array([-1, *np.sort(legendre.deriv().roots().real), 1])
        #: From the samples to the coefficients of the powers.
        self._to_powers = np.linalg.inv(np.vander(nodes, increasing=True)).T
        start, end = (_taken(points, ends) for ends in (low, high))
        shape = (*start.shape, count)
        start, gap = (
            p.broadcast(p.reshape(x, shape=(*x.shape, 1)), shape=shape)
            for x in (start, p.sub(end, start))
        )
        fractions = p.broadcast(constant(((nodes + 1) / 2).astype(points.dtype)), shape=shape)
        self.nodes = p.add(start, p.mul(gap, fractions))

    def __call__(self, samples: Node, tuples: Array) -> tuple[Node, Node]:
        """Return the difference for each of `tuples`, and a generous bound on its truncation."""
        order, count = len(tuples) - 1, samples.shape[-1]
        # Less the first sample, the weights' own rounding vanishes with the gap.
        first = p.narrow(samples, samples.ndim - 1, 0, 1)
        changes = p.sub(samples, p.broadcast(first, shape=samples.shape))
        # On [-1, 1], the mean of tʳ is a complete symmetric polynomial of the knots, times this.
        means = [math.factorial(r) / math.factorial(r + order) for r in range(count)]
        pairs = self._pairs[tuples[0], tuples[-1]]
        powers = _last_axis(_times_weights(changes, self._to_powers * means))
        powers = [_taken(power, pairs) for power in powers]
        tail = [
            p.scale(magnitude(powers[r]), 2.0 ** (1 - r) / means[r]) for r in (count - 2, count - 1)
        ]
        start, *inner, end = (_taken(self._points, members) for members in tuples)
        for point in inner:
            knot = _safe_quotient(p.sub(p.sub(point, start), p.sub(end, point)), p.sub(end, start))
            for r in reversed(range(count - 1)):
                powers[r] = p.add(powers[r], p.mul(in_dtype(knot, samples.dtype), powers[r + 1]))
        constant_term = _taken(p.reshape(first, shape=first.shape[:-1]), pairs)
        mean = p.add(p.total(powers[::2]) or powers[0], p.scale(constant_term, means[0]))
        return mean, p.scale(p.add(*tail), means[0])


def divided_differences(derivative: Derivative, points: Node, order: int) -> Node:
    """Return f[x[i₀], …, x[iₖ]] for every index. The last axis of `points` ascends."""
    n, eps = points.shape[-1], float(np.finfo(points.dtype).eps)
    values, errors = derivative(0, points)
    if not order:
        return values
    level = _Level(values, p.scale(errors, eps), np.arange(n))
    # More nodes than these would lose more to rounding than they gain.
    quadrature = _Quadrature(points, min(2 * order + 3, 13 if eps < 1e-10 else 7))
    for k in range(1, order + 1):
        tuples, positions = _tuples(n, k)
        low, high = level.positions[tuple(tuples[:-1])], level.positions[tuple(tuples[1:])]
        gap = p.sub(_taken(points, tuples[-1]), _taken(points, tuples[0]))
        quotient = _safe_quotient(p.sub(_taken(level.values, high), _taken(level.values, low)), gap)
        rounding = _safe_quotient(p.add(_taken(level.errors, high), _taken(level.errors, low)), gap)
        mean, truncation = quadrature(derivative(k, quadrature.nodes)[0], tuples)
        # To refuse a converged quadrature by mistake would cost all the digits, so it has slack.
        converged = p.less_equal(truncation, rounding)
        slack = p.where(converged, p.scale(rounding, eps**-0.25), rounding)
        disagrees = p.logical_not(p.less_equal(magnitude(p.sub(mean, quotient)), slack))
        apart = p.logical_and(disagrees, p.less(p.full(gap.type, 0), gap))
        noise = p.scale(derivative(k, points)[1], eps / math.factorial(k))
        noise = p.maximum(_taken(noise, tuples[0]), _taken(noise, tuples[-1]))
        errors = p.add(
            p.where(p.logical_and(converged, p.logical_not(apart)), truncation, rounding), noise
        )
        level = _Level(p.where(apart, quotient, mean), errors, positions)
    table = _taken(level.values, level.positions)
    return p.reshape(table, shape=(*points.shape[:-1], *level.positions.shape))
