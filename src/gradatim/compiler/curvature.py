"""The two sweeps over memory that quasi-Newton methods need, as native code.

BLAS would take several passes, and leave its threads spinning on the cores that the loss needs.
The order of every sum is fixed, so the bits don't depend on the threads.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from gradatim.compiler.builder import Builder, Value
from gradatim.compiler.calls import Kernel
from gradatim.compiler.layout import CACHE_LINE, round_up
from gradatim.compiler.runtime import machine
from gradatim.compiler.runtime.threads import get_num_threads
from gradatim.compiler.target import host
from gradatim.ir import Array

#: Saved curvature has the layout that these give.
_LANES, _STRIP, _BLOCK = 8, 4, 32
_BYTES = 8
# With so much arithmetic for each line, the processor alone doesn't read far enough ahead.
_AHEAD = 4096
# A share of the triangle this large is worth a thread.
_SHARE, _MOST_SHARES = 2**20, 16
RANK, PRODUCTS = 3, 2


def padded(size: int) -> int:
    """Return the length of the vectors that stand for `size` numbers. The rest are zeros."""
    return round_up(size, _BLOCK)


def triangle_size(length: int) -> int:
    """Return how many numbers hold a symmetric matrix for vectors of a padded length.

    Each strip of four rows is kept up to the end of its 8 × 8 block on the diagonal, in tiles of
    4 × 8, in the order in which `update_and_multiply` visits them.
    """
    return length * (length + _LANES) // 2


def aligned_zeros(size: int) -> Array:
    raw = np.zeros(size + CACHE_LINE // _BYTES)
    return raw[-raw.ctypes.data % CACHE_LINE // _BYTES :][:size]


def identity(length: int) -> Array:
    """Return the triangle of the identity matrix."""
    triangle, rows = aligned_zeros(triangle_size(length)), np.arange(length)
    block, inside = np.divmod(rows, _LANES)
    strip, row = np.divmod(inside, _STRIP)
    tile = block * (block + 1) + strip * (block + 1) + block
    triangle[(tile * _STRIP + row) * _LANES + inside] = 1
    return triangle


def _vector(f: Builder, pointer: Value) -> Value:
    return f.load(pointer, "double", _LANES)


def _prefetch(f: Builder, pointer: Value) -> None:
    f.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
    f.lines.append(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")


def _total(vector: Value) -> Value:
    while vector.lanes > 1:
        low, high = vector.halves()
        vector = low + high
    return vector


@dataclass(frozen=True)
class _UpdateAndMultiply:
    def emit(self, f: Builder) -> None:
        triangle, left, right, operands, results = (f.word("ptr") for _ in range(5))
        stride, first, extent = (f.word() for _ in range(3))
        scale = f.word("double").splat(_LANES)
        zero = f.constant(0.0, "double", _LANES)

        def entry(vectors: Value, index: int, offset: Value) -> Value:
            return vectors.at(stride * index + offset)

        with f.loop(extent, _STRIP * _BYTES, [triangle]) as strips:
            rows = [first + strips.index + row * _BYTES for row in range(_STRIP)]
            factors, by_row = (
                [
                    [f.load(entry(vectors, k, row), "double").splat(_LANES) for k in range(count)]
                    for row in rows
                ]
                for vectors, count in ((left, RANK), (operands, PRODUCTS))
            )

            def tile(start: Value, column: Value, sums: list[Value], mirrored: bool) -> list[Value]:
                terms = [_vector(f, entry(right, k, column)) for k in range(RANK)]
                lines = []
                for row in range(_STRIP):
                    place = start.at(row * _LANES * _BYTES)
                    _prefetch(f, place.at(_AHEAD))
                    line = _vector(f, place) * scale
                    for factor, term in zip(factors[row], terms, strict=True):
                        line = factor.intrinsic("fmuladd", term, line)
                    f.store(line, place)
                    lines.append(line)
                following = []
                for k in range(PRODUCTS):
                    operand = _vector(f, entry(operands, k, column))
                    following += [sums[k * _STRIP + i] + x * operand for i, x in enumerate(lines)]
                    if mirrored:
                        result = _vector(f, entry(results, k, column))
                        for line, numbers in zip(lines, by_row, strict=True):
                            result = result + line * numbers[k]
                        f.store(result, entry(results, k, column))
                return [start.at(_STRIP * _LANES * _BYTES), *following]

            diagonal = rows[0] & -(_LANES * _BYTES)
            carried = [strips.values[0], *[zero] * (_STRIP * PRODUCTS)]
            with f.when(diagonal.compare("sgt", 0), carried) as carried:
                with f.loop(diagonal, _LANES * _BYTES, carried) as tiles:
                    tiles.values = tile(tiles.values[0], tiles.index, tiles.values[1:], True)
                carried[:] = tiles.values
            strips.values[0], *sums = tile(carried[0], diagonal, carried[1:], False)
            # No earlier strip reaches these columns, so there is nothing to add to.
            for index, vector in enumerate(sums):
                f.store(_total(vector), entry(results, index // _STRIP, rows[index % _STRIP]))


@dataclass(frozen=True)
class _Project:
    def emit(self, f: Builder) -> None:
        vector, pairs, coefficients = (f.word("ptr") for _ in range(3))
        end, length = f.word(), f.word()
        parts = range(0, _BLOCK * _BYTES, _LANES * _BYTES)
        with f.loop(end, _BYTES) as steps:
            pair, place = pairs.at(steps.index * 2), coefficients.at(steps.index)
            along, away = f.load(pair, "ptr"), f.load(pair.at(_BYTES), "ptr")
            zeros = [f.constant(0.0, "double", _LANES)] * len(parts)
            with f.loop(length, _BLOCK * _BYTES, zeros) as dot:
                offsets = [dot.index + part for part in parts]
                dot.values = [
                    total + _vector(f, along.at(offset)) * _vector(f, vector.at(offset))
                    for total, offset in zip(dot.values, offsets, strict=True)
                ]
            coefficient = _total(functools.reduce(Value.__add__, dot.values))
            coefficient = coefficient - f.load(place, "double")
            f.store(coefficient, place)
            factor = coefficient.splat(_LANES)
            with f.loop(length, _LANES * _BYTES) as entries:
                here = vector.at(entries.index)
                f.store(_vector(f, here) - factor * _vector(f, away.at(entries.index)), here)


@functools.cache
def _function(kernel: Kernel) -> tuple[Callable[..., None], machine.Loaded]:
    loaded = machine.load([kernel], host())[kernel]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)
    return signature(loaded.address), loaded


def _run(kernel: Kernel, *words: int) -> None:
    _function(kernel)[0]((ctypes.c_int64 * len(words))(*words), None, None, 0, 0)


def address(array: Array, *shape: int) -> int:
    """Return where the numbers of `array` are. Native code trusts it, so it is checked first."""
    if array.shape != shape or array.dtype != np.float64 or not array.flags.c_contiguous:
        raise TypeError(
            f"Expected contiguous float64{list(shape)}, got {array.dtype}{array.shape}."
        )
    start: int = array.ctypes.data
    return start


def update_and_multiply(
    triangle: Array, scale: float, weights: Array, vectors: Array, operands: Array
) -> Array:
    """Replace the matrix M by scale M + Σ weight v vᵀ, and return its product with each operand."""
    length = padded(operands.shape[1])
    count = min(max(triangle.size // _SHARE, 1), _MOST_SHARES)
    ends = [round_up(int(length * math.sqrt(i / count)), _LANES) for i in range(count + 1)]
    # Copies that start on a cache line are quicker to read again for each strip.
    given = 2 * RANK + PRODUCTS
    lines = aligned_zeros((given + count * PRODUCTS) * length).reshape(-1, length)
    np.concatenate([weights[:, None] * vectors, vectors, operands], out=lines[:given])

    def sweep(share: int) -> None:
        first, end, start = ends[share], ends[share + 1], address(lines, len(lines), length)
        rows = (0, RANK, 2 * RANK, given + share * PRODUCTS)
        _run(
            _UpdateAndMultiply(),
            address(triangle, triangle_size(length)) + triangle_size(first) * _BYTES,
            *[start + row * length * _BYTES for row in rows],
            *[size * _BYTES for size in (length, first, end - first)],
            int(np.float64(scale).view(np.int64)),
        )

    if count == 1:
        sweep(0)
    else:
        # These threads start and end here, so none is left to spin.
        with ThreadPoolExecutor(min(count, get_num_threads())) as pool:
            sweeps = [pool.submit(sweep, share) for share in range(count)]
        for done in sweeps:
            done.result()
    products: Array = lines[given:].reshape(count, PRODUCTS, length).sum(axis=0)
    return products


def project(vector: Array, pairs: Sequence[tuple[int, int]], coefficients: Array) -> None:
    """For each pair (a, b) in turn, set its coefficient c to aᵀ vector − c, and take c b away.

    The pairs are addresses of vectors like `vector`. There is at least one.
    """
    table, length = np.array(pairs, np.int64), padded(len(vector))
    places = address(vector, length), table.ctypes.data, address(coefficients, len(pairs))
    _run(_Project(), *places, len(pairs) * _BYTES, length * _BYTES)
