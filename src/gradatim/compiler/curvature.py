"""The two sweeps over memory that quasi-Newton methods need: native, or else on NumPy.

BLAS would take several passes, and leave its threads spinning on the cores that the loss needs.
The order of every native sum is fixed, so the bits don't depend on the threads.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from gradatim.compiler.codegen.calls import Call, Kernel, KernelStep
from gradatim.compiler.codegen.kernels.curvature import (
    BLOCK,
    LANES,
    PRODUCTS,
    RANK as RANK,
    STRIP,
    Project,
    UpdateAndMultiply,
)
from gradatim.compiler.codegen.layout import ARENA, CACHE_LINE, Buffer, Place, round_up
from gradatim.compiler.run.permission import may_run_generated_code
from gradatim.compiler.run.tables import BoundTables, Tables
from gradatim.compiler.target import host
from gradatim.ir import Array

_FLOAT, _WORD = np.dtype(np.float64), np.dtype(np.int64)
_BYTES = 8
# A share of the triangle this large is worth a thread.
_SHARE, _MOST_SHARES = 2**20, 16


def padded(size: int) -> int:
    """Return the length of the vectors that stand for `size` numbers. The rest are zeros."""
    return round_up(size, BLOCK)


def triangle_size(length: int) -> int:
    """Return how many numbers hold a symmetric matrix for vectors of a padded length.

    Each strip of four rows is kept up to the end of its 8 × 8 block on the diagonal, in tiles of
    4 × 8, in the order in which `update_and_multiply` visits them.
    """
    return length * (length + LANES) // 2


def aligned_zeros(*shape: int) -> Array:
    """Return zeros that start on a cache line, and take no memory until they are written."""
    size = math.prod(shape)
    raw = np.zeros(size + CACHE_LINE // _BYTES)
    return raw[-raw.ctypes.data % CACHE_LINE // _BYTES :][:size].reshape(shape)


def _rows(triangle: Array, first: int) -> Array:
    """Return a view of the 8 rows from `first`, as [strip][row][tile][column]."""
    block = triangle[triangle_size(first) : triangle_size(first + LANES)]
    return block.reshape(LANES // STRIP, -1, STRIP, LANES).swapaxes(1, 2)


def identity(length: int) -> Array:
    """Return the triangle of the identity matrix."""
    triangle, diagonal = aligned_zeros(triangle_size(length)), np.eye(LANES)
    for first in range(0, length, LANES):
        _rows(triangle, first)[:, :, -1] = diagonal.reshape(-1, STRIP, LANES)
    return triangle


def _check(array: Array, dtype: np.dtype[np.generic], *shape: int) -> None:
    # Native code trusts its arguments.
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise TypeError(f"Expected contiguous {dtype}{shape}, got {array.dtype}{array.shape}.")


@functools.cache
def _tables(kernel: Kernel, arrays: int, shares: int) -> BoundTables:
    places = [Place(Buffer(0, ARENA + 1 + index), _FLOAT, 0, ()) for index in range(arrays)]
    return Tables([KernelStep(shares, 1, shares, [Call(kernel, places)])], host()).bind({})


def _run(kernel: Kernel, *arrays: Array, shares: int = 1) -> None:
    _tables(kernel, len(arrays), shares).run(arrays)


def _shares(length: int) -> Array:
    """Divide the rows into runs of equal work, as `UpdateAndMultiply` takes them."""
    count = min(max(triangle_size(length) // _SHARE, 1), _MOST_SHARES)
    ends = [round_up(int(length * math.sqrt(i / count)), LANES) for i in range(count + 1)]
    shares = [(first, end - first, triangle_size(first)) for first, end in itertools.pairwise(ends)]
    return np.array(shares, _WORD) * _BYTES


def update_and_multiply(
    triangle: Array, scale: float, weights: Array, vectors: Array, operands: Array
) -> Array:
    """Replace the matrix M by scale M + Σ weight v vᵀ, and return its product with each operand."""
    length, left = padded(operands.shape[1]), weights[:, None] * vectors
    _check(triangle, _FLOAT, triangle_size(length))
    if not may_run_generated_code():
        return _update_and_multiply_on_numpy(triangle, scale, left, vectors, operands)
    # Copies that start on a cache line are quicker to read again for each strip.
    given, shares = 2 * RANK + PRODUCTS, _shares(length)
    lines = aligned_zeros(given + len(shares) * PRODUCTS, length)
    np.concatenate([left, vectors, operands], out=lines[:given])
    scalars = np.array(scale, _FLOAT), np.array(length * _BYTES, _WORD)
    _run(UpdateAndMultiply(), triangle, lines, *scalars, shares, shares=len(shares))
    products: Array = lines[given:].reshape(-1, PRODUCTS, length).sum(axis=0)
    return products


def _update_and_multiply_on_numpy(
    triangle: Array, scale: float, left: Array, right: Array, operands: Array
) -> Array:
    products = np.zeros_like(operands)
    for first in range(0, operands.shape[1], LANES):
        stored, end = _rows(triangle, first), first + LANES
        rows = scale * stored.reshape(LANES, end) + left[:, first:end].T @ right[:, :end]
        stored[...] = rows.reshape(stored.shape)
        products[:, first:end] += operands[:, :end] @ rows.T
        products[:, :first] += operands[:, first:end] @ rows[:, :first]
    return products


def project(vector: Array, lines: Array, pairs: Array, coefficients: Array) -> None:
    """For each pair (a, b) in turn, set its coefficient c to aᵀ vector − c, and take c b away.

    The pairs are numbers of `lines`, which are vectors like `vector`. There is at least one.
    """
    length = padded(len(vector))
    _check(vector, _FLOAT, length)
    _check(lines, _FLOAT, len(lines), length)
    _check(pairs, _WORD, len(pairs), 2)
    _check(coefficients, _FLOAT, len(pairs))
    if not 0 <= pairs.min() <= pairs.max() < len(lines):
        raise IndexError(f"Expected numbers of {len(lines)} lines, got {pairs.tolist()}.")
    if may_run_generated_code():
        sizes = np.array([coefficients.nbytes, vector.nbytes], _WORD)
        _run(Project(), vector, lines, pairs, coefficients, sizes)
        return
    for index, (a, b) in enumerate(pairs):
        coefficients[index] = lines[a] @ vector - coefficients[index]
        vector -= coefficients[index] * lines[b]
