"""The kernels of the two sweeps that quasi-Newton methods need. All numbers are float64."""

import functools
from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, Value
from gradatim.compiler.codegen.kernels.shuffles import narrowed

#: Saved curvature has the layout that these give.
LANES, STRIP, BLOCK = 8, 4, 32
#: How many vectors an update has, and how many the matrix then multiplies.
RANK, PRODUCTS = 3, 2
_BYTES = 8
# With so much arithmetic for each line, the processor alone doesn't read far enough ahead.
_AHEAD = 4096


def _vector(f: Builder, pointer: Value) -> Value:
    return f.load(pointer, "double", LANES)


def _total(vector: Value) -> Value:
    return narrowed(vector, Value.__add__)


@dataclass(frozen=True)
class UpdateAndMultiply:
    """M = scale M + Σ left rightᵀ, and M times each operand, for one share of the rows of M.

    Arguments: the triangle; the left, right and operand vectors, followed by each share's results;
    the scale; the vectors' length; and for each share its first row, its number of rows and its
    start in the triangle. Sizes are in bytes.
    """

    def emit(self, f: Builder) -> None:
        triangle, left, scale, length, shares = (f.pointer(in_scratch=False) for _ in range(5))
        scale, stride = f.load(scale, "double").splat(LANES), f.load(length)
        share = shares.at(f.first * (3 * _BYTES))
        first, extent, skip = (f.load(share.at(index * _BYTES)) for index in range(3))
        right, operands = left.at(stride * RANK), left.at(stride * (2 * RANK))
        results = operands.at(stride * PRODUCTS * (f.first + 1))
        zero = f.constant(0.0, "double", LANES)

        def entry(vectors: Value, index: int, offset: Value) -> Value:
            return vectors.at(stride * index + offset)

        def repeated(vectors: Value, count: int, row: Value) -> list[Value]:
            return [f.load(entry(vectors, k, row), "double").splat(LANES) for k in range(count)]

        with f.loop(extent, STRIP * _BYTES, [triangle.at(skip)]) as strips:
            rows = [first + strips.index + row * _BYTES for row in range(STRIP)]
            factors = [repeated(left, RANK, row) for row in rows]
            by_row = [repeated(operands, PRODUCTS, row) for row in rows]

            def tile(start: Value, column: Value, sums: list[Value], mirrored: bool) -> list[Value]:
                terms = [_vector(f, entry(right, k, column)) for k in range(RANK)]
                lines = []
                for row in range(STRIP):
                    place = start.at(row * LANES * _BYTES)
                    f.prefetch(place.at(_AHEAD))
                    line = _vector(f, place) * scale
                    for factor, term in zip(factors[row], terms, strict=True):
                        line = factor.intrinsic("fmuladd", term, line)
                    f.store(line, place)
                    lines.append(line)
                following = []
                for k in range(PRODUCTS):
                    operand = _vector(f, entry(operands, k, column))
                    following += [sums[k * STRIP + i] + x * operand for i, x in enumerate(lines)]
                    if mirrored:
                        result = _vector(f, entry(results, k, column))
                        for line, numbers in zip(lines, by_row, strict=True):
                            result = result + line * numbers[k]
                        f.store(result, entry(results, k, column))
                return [start.at(STRIP * LANES * _BYTES), *following]

            diagonal = rows[0] & -(LANES * _BYTES)
            carried = [strips.values[0], *[zero] * (STRIP * PRODUCTS)]
            with f.when(diagonal.compare("sgt", 0), carried) as carried:
                with f.loop(diagonal, LANES * _BYTES, carried) as tiles:
                    tiles.values = tile(tiles.values[0], tiles.index, tiles.values[1:], True)
                carried[:] = tiles.values
            strips.values[0], *sums = tile(carried[0], diagonal, carried[1:], False)
            # No earlier strip reaches these columns, so there is nothing to add to.
            for index, vector in enumerate(sums):
                f.store(_total(vector), entry(results, index // STRIP, rows[index % STRIP]))


@dataclass(frozen=True)
class Project:
    """For each pair of lines (a, b) in turn: c = aᵀ vector − c, and vector −= c b.

    Arguments: the vector; the lines; the two line numbers of each pair; each pair's c; the bytes
    of all the c and of a line.
    """

    def emit(self, f: Builder) -> None:
        vector, lines, pairs, coefficients, sizes = (f.pointer(in_scratch=False) for _ in range(5))
        end, length = f.load(sizes), f.load(sizes.at(_BYTES))
        parts = range(0, BLOCK * _BYTES, LANES * _BYTES)
        with f.loop(end, _BYTES) as steps:
            pair, place = pairs.at(steps.index * 2), coefficients.at(steps.index)
            along, away = (lines.at(f.load(number) * length) for number in (pair, pair.at(_BYTES)))
            zeros = [f.constant(0.0, "double", LANES)] * len(parts)
            with f.loop(length, BLOCK * _BYTES, zeros) as dot:
                offsets = [dot.index + part for part in parts]
                dot.values = [
                    total + _vector(f, along.at(offset)) * _vector(f, vector.at(offset))
                    for total, offset in zip(dot.values, offsets, strict=True)
                ]
            coefficient = _total(functools.reduce(Value.__add__, dot.values))
            coefficient = coefficient - f.load(place, "double")
            f.store(coefficient, place)
            factor = coefficient.splat(LANES)
            with f.loop(length, LANES * _BYTES) as entries:
                here = vector.at(entries.index)
                f.store(_vector(f, here) - factor * _vector(f, away.at(entries.index)), here)
