"""Fourier transforms as products with small matrices, by Cooley and Tukey's factorisation.

    fft(x) of 256  →  F₁₆ @ (twiddles * (F₁₆ @ reshape(x, (16, 16))))ᵀ

They then share their tiles with the work around them, and nothing waits for NumPy.
"""

from __future__ import annotations

import math

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.rewrite.constants import SharedConstants
from gradatim.ir import Array, Graph, Node, constant, rebuild, toposort

TRANSFORMS = (p.fft, p.ifft, p.rfft, p.irfft)

# Up to this length, one product is quicker than two with their twiddle factors.
_LONGEST_DIRECT = 32
_LARGEST_PRIME = 127
# Outside loops, the lengths with no prime factor but 2, 3 and 5. Each needs a program of its own,
# so a length that varies mostly stays on NumPy. So do longer ones, for which that is as quick.
_USUAL_LENGTHS = [n for n in range(1, 1025) if 30**10 % n == 0]
# More than these come of a long unrolled loop, which would be slow to compile.
_MOST_OUTSIDE_LOOPS = 128


def with_native_transforms(graph: Graph) -> Graph:
    """Rewrite the short transforms, unless splitting and joining complex values costs more."""
    chosen = {
        node
        for node in toposort(graph.outputs)
        if node.op in TRANSFORMS and _length(node) in _USUAL_LENGTHS
    }
    if not 0 < len(chosen) <= _MOST_OUTSIDE_LOOPS:
        return graph
    crossing = sum(x.type.size for x in (*graph.inputs, *graph.outputs) if x.dtype.kind == "c")
    if sum(node.type.size for node in chosen) < 2 * crossing:
        return graph
    outputs = rebuild(graph.outputs, lambda n, args: as_products(n, *args) if n in chosen else None)
    return Graph(graph.inputs, tuple(SharedConstants()(outputs)))


def as_products(node: Node, x: Node) -> Node | None:
    """Return the transform `node` of `x`, unless its length has a large prime factor."""
    n, axis = int(_length(node)), node.params["axis"]
    if not node.type.size or not (radices := _radices(n)):
        return None
    sign = -1 if node.op in (p.fft, p.rfft) else 1
    if node.op in (p.fft, p.ifft):
        return _transform(x, axis, radices, sign, n)
    # Of a real signal's frequencies, those with no mirror image are real.
    mirrored = 2 * np.arange(n // 2 + 1) % n != 0
    if node.op is p.rfft:
        return _real_unless(mirrored, _transform(x, axis, radices, sign, len(mirrored)), axis)
    parts = p.real(x), p.imag(_real_unless(mirrored, x, axis))
    x = p.complex_(*[p.mul(part, _along(1.0 + mirrored, part, axis)) for part in parts])
    return p.real(_transform(x, axis, radices, sign, n))


def _length(node: Node) -> int:
    length: int = (node if node.op is p.irfft else node.args[0]).shape[node.params["axis"]]
    return length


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
    """Return powers of an nth root of unity. Those on the axes are exact."""
    quarters, rest = np.divmod(4 * np.outer(np.arange(rows), np.arange(columns)), n)
    roots: Array = np.array([1, 1j, -1, -1j])[quarters % 4] * np.exp(0.5j * np.pi * rest / n)
    return roots if sign > 0 else roots.conj()


def _along(values: Array, like: Node, axis: int) -> Node:
    """Repeat `values`, whose first axis lies along `axis`. Numbers take the dtype of `like`."""
    lined_up = values.reshape(*values.shape, *[1] * (like.ndim - axis - values.ndim))
    dtype = values.dtype if values.dtype.kind == "b" else like.dtype
    return p.broadcast(constant(lined_up.astype(dtype)), shape=like.shape)


def _real_unless(mirrored: Array, z: Node, axis: int) -> Node:
    imag = p.imag(z)
    return p.complex_(p.real(z), p.where(_along(mirrored, z, axis), imag, p.full(imag.type, 0)))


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
    before, length = x.shape[:axis], int(x.shape[axis])
    if not others:
        return _times(x, axis, _roots(length, count, n, sign), axis)
    if axis < x.ndim - 1:
        # The scheduler looks for the rows among the leading axes.
        order = (*range(axis), *range(axis + 1, x.ndim), axis)
        y = _transform(p.permute(x, axes=order), x.ndim - 1, radices, sign, count)
        return p.permute(y, axes=tuple(map(order.index, range(x.ndim))))
    rest = n // first
    lines = -(-length // rest)
    x = p.pad(x, window=p.whole(x.shape), shape=(*before, lines * rest))
    x = p.reshape(x, shape=(*before, lines, rest))
    x = _times(x, axis, _roots(lines, first, first, sign), axis + 1)
    x = p.mul(x, _along(_roots(rest, first, n, sign), x, axis))
    x = _transform(x, axis, others, sign, -(-count // first))
    return p.narrow(p.reshape(x, shape=(*before, x.shape[axis] * first)), axis, 0, count)
