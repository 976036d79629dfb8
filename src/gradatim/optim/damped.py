"""Solvers of (JᵀJ + λD²) δ = −(Jᵀr + λD²x), for the correction δ to a step x that leaves r.

D is a diagonal of scales. Which solver is used depends on sizes alone, so runs repeat exactly.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import blas, eigh, lapack, qr

from gradatim.ir import Array
from gradatim.optim import linearization
from gradatim.optim.linearization import Linearization

# The least damping, relative to the mean of the scaled diagonal, that a Gram matrix can resolve.
_LEAST_IN_SINGLE, _LEAST_IN_DOUBLE = 3e-5, 1e-13
#: With fewer multiplications than this, QR is used from the start.
_CHEAP = 2e7
_PANEL = 64
_FEWEST_DIRECTIONS, _SPARE_DIRECTIONS = 96, 1.7
_SKETCH_ENTRIES, _MOST_SKETCH_ROWS = 2**25, 1000
_MOST_CG_STEPS, _CG_PROGRESS = 500, 0.05


class Solver:
    #: Whether a further correction costs much less than a new linearization.
    is_direct = True

    def __init__(self, jacobian: Linearization, norms: Array) -> None:
        self._jacobian, self._norms = jacobian, norms
        self._damping, self._scales = math.nan, norms

    def factor(self, damping: float, scales: Array) -> float:
        """Set D and λ, or the least above it that can be resolved, and return that λ.

        Unless there are few unknowns, D must be the same on each call.
        """
        self._damping, self._scales = damping, scales
        return damping

    def rank(self) -> float:
        """Return in how many directions J stands out above the damping, or more."""
        return self._jacobian.columns

    def _mean_diagonal(self, scales: Array) -> float:
        return float(np.mean((self._norms / scales) ** 2))

    def correction(self, residual: Array, step: Array) -> Array:
        raise NotImplementedError

    def _right_hand_side(self, residual: Array, step: Array) -> Array:
        pull: Array = self._damping * self._scales**2 * step
        return -self._jacobian.transposed(residual) - pull


def solver_for(jacobian: Linearization, norms: Array, gradient: Array, rank: float) -> Solver:
    """Return the quickest solver that fits. `rank` is what the last iteration's gave."""
    rows, columns = jacobian.rows, jacobian.columns
    directions = max(_FEWEST_DIRECTIONS, round(_SPARE_DIRECTIONS * rank))
    if jacobian.is_held and not jacobian.ranks.peers and 3 * directions <= min(rows, columns):
        return _InSubspace(jacobian, norms, gradient, directions)
    # J Jᵀ would pair the rows of different processes.
    wide = rows < columns and rows * columns**2 > _CHEAP and not jacobian.ranks.peers
    if not jacobian.has_blocks or (rows if wide else columns) > linearization.MOST_SIDE:
        return _ConjugateGradients(jacobian, norms)
    return (_Wide if wide else _Tall)(jacobian, norms)


def _cholesky(gram: Array, diagonal: Array | float) -> Array | None:
    """Return the upper R with RᵀR = `gram` plus `diagonal`, unless rounding hides it."""
    matrix = np.array(gram, float, order="F")
    matrix[np.diag_indices(len(matrix))] += diagonal
    factor, failed = lapack.dpotrf(matrix, clean=0, overwrite_a=1)
    return None if failed else factor


def _stacked_qr(factor: Array, rows: Array, triangular: bool = False) -> Array:
    """Return the R of the QR of `factor` stacked on `rows`. It overwrites `factor`."""
    panel = min(_PANEL, len(factor))
    result: Array = lapack.dtpqrt(len(rows) * triangular, panel, factor, rows, overwrite_a=1)[0]
    return result


def _diagonal(entries: Array) -> Array:
    return np.diag(entries).T


def _solved(factor: Array, vector: Array) -> Array:
    result: Array = blas.dtrsv(factor, blas.dtrsv(factor, vector, trans=1))
    return result


class _Tall(Solver):
    """Factors JᵀJ + λD²: from a Gram matrix in float32, then in float64, and at last by QR of J."""

    def __init__(self, jacobian: Linearization, norms: Array) -> None:
        super().__init__(jacobian, norms)
        self._gram: Array | None = None
        self._single = False
        self._triangle: Array | None = None
        self._factor = np.zeros((0, 0))
        rows = jacobian.ranks.mean(np.array([float(jacobian.rows)]))[0]
        self._cheap = rows * jacobian.columns**2 <= _CHEAP

    def factor(self, damping: float, scales: Array) -> float:
        relative, diagonal = damping / self._mean_diagonal(scales), damping * scales**2
        factor = None
        if self._triangle is None and not self._cheap:
            if relative >= _LEAST_IN_SINGLE and scales.min() > 1e-12 and self._norms.max() < 1e12:
                factor = _cholesky(self._gram_matrix(single=True), diagonal)
            if factor is None and relative >= _LEAST_IN_DOUBLE:
                factor = _cholesky(self._gram_matrix(single=False), diagonal)
        if factor is None:
            factor = _stacked_qr(_diagonal(np.sqrt(diagonal)), self._qr(), triangular=True)
        self._factor = factor
        return super().factor(damping, scales)

    def _gram_matrix(self, single: bool) -> Array:
        if self._gram is None or (self._single and not single):
            syrk, dtype = (blas.ssyrk, np.float32) if single else (blas.dsyrk, np.float64)
            gram = np.zeros((len(self._scales),) * 2, dtype, order="F")
            for block in self._jacobian.blocks():
                gram = syrk(1, block.astype(dtype, copy=False).T, 1, gram, overwrite_c=1)
            flat = self._jacobian.ranks.mean(gram.ravel("F"))
            self._gram, self._single = flat.reshape(gram.shape, order="F"), single
        return self._gram

    def _qr(self) -> Array:
        """Return the R of J."""
        if self._triangle is not None:
            return self._triangle
        self._gram, size, peers = None, len(self._scales), self._jacobian.ranks.peers
        factor = np.zeros((size, size), order="F")
        for index, block in enumerate(self._jacobian.blocks()):
            if index == 0 and len(block) >= size:
                factor[:] = np.triu(lapack.dgeqrt(min(_PANEL, size), block)[0][:size])
            else:
                factor = _stacked_qr(factor, block)
        if peers:
            own = math.sqrt(peers.weight) * factor if peers.weight else np.zeros(factor.shape)
            factor[:] = 0
            for other in peers.from_each(np.ascontiguousarray(own)):
                factor = _stacked_qr(factor, other, triangular=True)
        self._triangle = factor
        return factor

    def correction(self, residual: Array, step: Array) -> Array:
        return _solved(self._factor, self._right_hand_side(residual, step))


class _Wide(Solver):
    """For fewer rows than unknowns. With A = J D⁻¹, it factors A Aᵀ + λ, or at last Aᵀ by QR."""

    def __init__(self, jacobian: Linearization, norms: Array) -> None:
        super().__init__(jacobian, norms)
        self._gram: Array | None = None
        self._reflectors: tuple[Array, Array] | None = None
        self._factor = self._small = np.zeros((0, 0))

    def factor(self, damping: float, scales: Array) -> float:
        self._scales, factor = scales, None
        least = _LEAST_IN_DOUBLE * self._mean_diagonal(scales) * len(scales) / self._jacobian.rows
        if self._reflectors is None and (damping >= least or not self._jacobian.is_held):
            damping = max(damping, least)
            factor = _cholesky(self._gram_matrix(), damping)
            while factor is None and not self._jacobian.is_held:
                factor = _cholesky(self._gram_matrix(), damping := 4 * damping)
        if factor is None:
            self._reduce()
            factor = _stacked_qr(
                _diagonal(np.full(len(self._small), math.sqrt(damping))), self._small
            )
        self._factor = factor
        return super().factor(damping, scales)

    def _scaled(self) -> Array:
        whole = np.concatenate(list(self._jacobian.blocks()))
        whole /= self._scales
        return whole

    def _gram_matrix(self) -> Array:
        if self._gram is None:
            self._gram = (
                blas.dsyrk(1, self._scaled().T, trans=1)
                if self._jacobian.is_held
                else self._by_bands()
            )
        return self._gram

    def _by_bands(self) -> Array:
        """Hold as many rows as fit, and multiply them by all rows up to their last."""
        rows, columns = self._jacobian.rows, self._jacobian.columns
        gram = np.zeros((rows, rows), order="F")
        band = np.empty((max(1, linearization.MOST_STORED // columns), columns))
        for first in range(0, rows, len(band)):
            last, start = min(first + len(band), rows), 0
            for block in self._jacobian.blocks():
                stop = start + len(block)
                if (low := max(start, first)) < (high := min(stop, last)):
                    band[low - first : high - first] = block[low - start : high - start]
                    band[low - first : high - first] /= self._scales**2
                if (filled := high - first) > 0:
                    gram[first:high, start:stop] = blas.dgemm(
                        1, band[:filled].T, block.T, trans_a=1
                    )
                start = stop
        return gram

    def _reduce(self) -> None:
        """With Aᵀ = QR, the step is Qz, and z solves a square problem whose matrix is Rᵀ."""
        if self._reflectors is None:
            rows, self._gram = self._jacobian.rows, None
            packed, blocks, _ = lapack.dgeqrt(min(_PANEL, rows), self._scaled().T, overwrite_a=1)
            self._reflectors, self._small = (packed, blocks), np.triu(packed[:rows]).T

    def correction(self, residual: Array, step: Array) -> Array:
        target = self._jacobian.times(step) - residual if step.any() else -residual
        if self._reflectors is None:
            whole: Array = (
                self._jacobian.transposed(_solved(self._factor, target)) / self._scales**2
            )
            return whole - step
        padded = np.zeros((len(step), 1))
        padded[: len(target), 0] = _solved(
            self._factor, blas.dgemv(1, self._small, target, trans=1)
        )
        scaled: Array = lapack.dgemqrt(*self._reflectors, padded)[0][:, 0]
        return scaled / self._scales - step


class _InSubspace(Solver):
    """Solves exactly within the span of the gradient and of a sketch of J.

    A network's J has few singular values above the damping, and the sketch spans their directions.
    """

    def __init__(self, jacobian: Linearization, norms: Array, gradient: Array, size: int) -> None:
        super().__init__(jacobian, norms)
        self._gradient, self._ones = gradient, np.ones(size)
        self._inner: _Tall | None = None

    def factor(self, damping: float, scales: Array) -> float:
        if self._inner is None:
            sketch = self._jacobian.sketch(len(self._ones) - 1, scales)
            sketch = np.vstack([self._gradient / scales, sketch])
            self._basis = qr(sketch.T, overwrite_a=True, mode="economic", check_finite=False)[0]
            self._basis /= scales[:, None]
            reduced = self._jacobian.within(self._basis)
            self._inner = _Tall(reduced, reduced.column_norms())
        return super().factor(self._inner.factor(damping, self._ones), scales)

    def rank(self) -> float:
        assert self._inner
        inverse = np.triu(lapack.dtrtri(self._inner._factor)[0])
        return max(0.0, len(inverse) - self._damping * float(np.einsum("ij,ij", inverse, inverse)))

    def correction(self, residual: Array, step: Array) -> Array:
        assert self._inner
        within = blas.dgemv(1, self._basis, self._scales**2 * step, trans=1)
        result: Array = blas.dgemv(1, self._basis, self._inner.correction(residual, within))
        return result


class _ConjugateGradients(Solver):
    """For when neither square matrix fits. A sketch S of J D⁻¹ gives the preconditioner SᵀS + μ."""

    is_direct = False

    def __init__(self, jacobian: Linearization, norms: Array) -> None:
        super().__init__(jacobian, norms)
        self._sketch: Array | None = None

    def factor(self, damping: float, scales: Array) -> float:
        super().factor(damping, scales)
        if self._sketch is None and self._jacobian.has_blocks:
            rows = min(_MOST_SKETCH_ROWS, 1 + _SKETCH_ENTRIES // len(scales))
            self._sketch = self._jacobian.sketch(rows, scales)
            gram = blas.dsyrk(1, self._sketch.T, trans=1)
            self._values, self._vectors = eigh(gram, lower=False, driver="evd")
        return damping

    def _preconditioned(self, vector: Array) -> Array:
        scaled = vector / self._scales
        if self._sketch is not None:
            # What the sketch misses is about as large as the least that it shows.
            shift = self._damping + max(self._values[0], 1e-11 * self._values[-1])
            inside = blas.dgemv(1, self._sketch.T, scaled, trans=1)
            weights = blas.dgemv(1, self._vectors, inside, trans=1) / (self._values + shift)
            scaled -= blas.dgemv(1, self._sketch.T, blas.dgemv(1, self._vectors, weights))
        return scaled / self._scales

    def correction(self, residual: Array, step: Array) -> Array:
        remainder = self._right_hand_side(residual, step)
        solution, direction = np.zeros_like(step), np.zeros_like(step)
        gain, last_size = 0.0, math.inf
        for count in range(1, _MOST_CG_STEPS + 1):
            preconditioned = self._preconditioned(remainder)
            if not (size := blas.ddot(remainder, preconditioned)) > 0:
                break
            direction, last_size = preconditioned + size / last_size * direction, size
            product = -self._right_hand_side(self._jacobian.times(direction), direction)
            if not (curvature := blas.ddot(direction, product)) > 0:
                break
            length = size / curvature
            solution, remainder = solution + length * direction, remainder - length * product
            gain += length * size
            # Nash and Sofer's rule: stop when a step gains far less than the average one.
            if count * length * size < _CG_PROGRESS * gain:
                break
        return solution
