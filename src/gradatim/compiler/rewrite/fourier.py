"""Fourier transforms as products with small matrices, by Cooley and Tukey's factorisation.

    fft(x) of 256  →  F₁₆ @ (twiddles * (F₁₆ @ reshape(x, (16, 16))))ᵀ

Each function gives `None` for a length that is a symbol, or has a large prime factor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gradatim import primitives as p
from gradatim.ir import Array, Node, Op, constant
from gradatim.ir.sizes import symbolic
from gradatim.primitives.complex_parts import complex_dtype

# Up to this length, one product is quicker than two with their twiddle factors.
_LONGEST_DIRECT = 32
_LARGEST_PRIME = 127


def _radices(n: int) -> list[int] | None:
    """Return the fewest factors of `n` that are short enough, and about equal."""
    if n <= _LONGEST_DIRECT:
        return [n]
    divisors = [d for d in range(2, min(n, _LARGEST_PRIME) + 1) if n % d == 0]
    if not divisors or divisors == [n]:
        return divisors or None
    ideal = math.log(n) / math.ceil(math.log2(n) / math.log2(_LONGEST_DIRECT))
    first = min(divisors, key=lambda d: abs(math.log(d) - ideal))
    rest = _radices(n // first)
    return rest and [first, *rest]


def _roots(rows: int, columns: int, n: int, sign: int) -> Array:
    turns = np.outer(np.arange(rows), np.arange(columns)) % n / n
    roots: Array = np.exp(sign * 2j * np.pi * turns)
    return roots


def _scaled(x: Node, axis: int, factors: Array) -> Node:
    """Multiply by `factors`, whose first axis lies along `axis`."""
    along = factors.reshape(*factors.shape, *[1] * (x.ndim - axis - factors.ndim))
    return p.mul(x, p.broadcast(constant(along.astype(x.dtype)), shape=x.shape))


def _times(x: Node, axis: int, matrix: Array, to: int) -> Node:
    """Apply `matrix` along `axis`, which then becomes the axis `to`."""
    if x.dtype.kind != matrix.dtype.kind:
        return p.complex_(*[_times(x, axis, part, to) for part in (matrix.real, matrix.imag)])
    own, out = range(x.ndim), [label for label in range(x.ndim) if label != axis]
    out.insert(to, x.ndim)
    return p.contract_as(x, own, constant(matrix.astype(x.dtype)), (axis, x.ndim), out)


def _transform(x: Node, axis: int, radices: list[int], sign: int, count: int) -> Node:
    """Return the first `count` frequencies. Entries that `x` lacks at its end are zeros."""
    n, (first, *others) = math.prod(radices), radices
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not others:
        return _times(x, axis, _roots(length, count, n, sign), axis)
    if after:
        # The scheduler looks for the rows among the leading axes.
        order = (*range(axis), *range(axis + 1, x.ndim), axis)
        y = _transform(p.permute(x, axes=order), x.ndim - 1, radices, sign, count)
        return p.permute(y, axes=tuple(map(order.index, range(x.ndim))))
    rest = n // first
    lines = -(-length // rest)
    x = p.pad(x, window=p.whole(x.shape), shape=(*before, lines * rest))
    x = p.reshape(x, shape=(*before, lines, rest))
    x = _times(x, axis, _roots(lines, first, first, sign), axis + 1)
    x = _scaled(x, axis, _roots(rest, first, n, sign))
    x = _transform(x, axis, others, sign, -(-count // first))
    return p.narrow(p.reshape(x, shape=(*before, x.shape[axis] * first)), axis, 0, count)


def _forward(sign: int, x: Node, axis: int) -> Node | None:
    n = x.shape[axis]
    radices = None if symbolic(n) else _radices(n)
    count = n if x.dtype == complex_dtype(x.dtype) else n // 2 + 1
    return _transform(x, axis, radices, sign, count) if radices else None


def _to_real(x: Node, axis: int, size: int) -> Node | None:
    if symbolic(size) or not (radices := _radices(size)):
        return None
    # A frequency with a mirror image counts twice. One without has no imaginary part.
    mirrored = 2 * np.arange(x.shape[axis]) % size != 0
    x = p.complex_(_scaled(p.real(x), axis, 1 + mirrored), _scaled(p.imag(x), axis, 2 * mirrored))
    return p.real(_transform(x, axis, radices, 1, size))


AS_PRODUCTS: dict[Op, Callable[..., Node | None]] = {
    p.fft: partial(_forward, -1),
    p.rfft: partial(_forward, -1),
    p.ifft: partial(_forward, 1),
    p.irfft: _to_real,
}
