"""Matrix arithmetic on nodes, in which the rules are written."""

import math

import numpy as np

from gradatim.ir import Array, DType, Node, array_type, constant
from gradatim.primitives.complex_parts import conj, imag, real, to_complex
from gradatim.primitives.contraction import contract_as
from gradatim.primitives.elementwise import add, mul, scale
from gradatim.primitives.logic import where
from gradatim.primitives.piecewise import abs_
from gradatim.primitives.reductions import reduce_max
from gradatim.primitives.structural import broadcast, full, permute, reshape, unbroadcast
from gradatim.primitives.trigonometric import hypot


def transposed(a: Node) -> Node:
    return permute(a, axes=(*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))


def adjoint(a: Node) -> Node:
    return conj(transposed(a))


def hermitian(a: Node) -> Node:
    return scale(add(a, adjoint(a)), 0.5)


def times(a: Node, b: Node) -> Node:
    """Return `a @ b`. After its stack and its rows, `b` may have any number of axes."""
    row, out = a.ndim - 2, range(b.ndim)
    return contract_as(a, (*out[: row + 1], -1), b, (*out[:row], -1, *out[row + 1 :]), out)


def diagonal_of_product(a: Node, b: Node) -> Node:
    """Return the diagonal of `a @ b`."""
    *stack, row = out = range(a.ndim - 1)
    return contract_as(a, (*stack, row, -1), b, (*stack, -1, row), out)


def trace_of_product(a: Node, b: Node) -> Node:
    stack = range(a.ndim - 2)
    return contract_as(a, (*stack, -1, -2), b, (*stack, -2, -1), stack)


def in_each_row(vector: Node, like: Node) -> Node:
    """Return a matrix like `like` that has `vector[j]` in all of column j."""
    row = reshape(vector, shape=(*vector.shape[:-1], 1, vector.shape[-1]))
    return broadcast(in_dtype(row, like.dtype), shape=like.shape)


def in_each_matrix(entries: Array, like: Node) -> Node:
    return broadcast(constant(entries), shape=like.shape)


def identity(like: Node) -> Node:
    return in_each_matrix(np.eye(like.shape[-1], dtype=like.dtype), like)


def off_diagonal(a: Node) -> Node:
    """Return `a` with zeros on its diagonal."""
    return where(in_each_matrix(np.eye(a.shape[-1], dtype=bool), a), full(a.type, 0), a)


def upper_half(a: Node) -> Node:
    """Return the upper triangle whose sum with its adjoint is the Hermitian `a`."""
    weights = np.triu(np.ones(a.shape[-2:])) - np.eye(a.shape[-1]) / 2
    return mul(in_each_matrix(weights.astype(a.dtype), a), a)


def magnitude(x: Node) -> Node:
    return hypot(real(x), imag(x)) if x.dtype.kind == "c" else abs_(x)


def largest_magnitude(values: Node) -> Node:
    """Return the largest magnitude along the last axis."""
    return reduce_max(magnitude(values), axes=(values.ndim - 1,))


def in_dtype(x: Node, dtype: DType) -> Node:
    """Return `x` as a complex number if `dtype` is complex."""
    return to_complex(x) if dtype.kind == "c" else x


def distinct(a: Node) -> Node:
    """Return the smallest stack that broadcasts to `a`."""
    small = unbroadcast(a)
    return broadcast(small, shape=(*small.shape[:-2], *a.shape[-2:]))


def resolution(x: Node) -> float:
    """Return the relative gap below which rounding may be all that keeps two values apart."""
    return math.pow(np.finfo(x.dtype).eps, 0.75)


def undefined_where(condition: Node, x: Node) -> Node:
    """Return `x`, but NaN where `condition` holds. It is linear in `x`, so it has a transpose."""
    scalars = array_type(condition.shape, x.dtype)
    return mul(where(condition, full(scalars, math.nan), full(scalars, 1)), x)
