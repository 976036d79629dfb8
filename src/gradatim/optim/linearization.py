"""The Jacobian J of the residuals at one point, within a bounded memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.linalg import blas

from gradatim.ir import Array
from gradatim.optim.residuals import Residuals
from gradatim.optim.runs import Ranks

#: The most entries of J that are held, and the largest side of a square matrix.
MOST_STORED, MOST_SIDE = 48_000_000, 6000
#: A J that isn't held is made in blocks, unless that costs more than this many products with it.
_MOST_PASSES = 200
_PROBES = 8


class Linearization:
    """This process's rows of J. They are held if they fit, and else made again when needed."""

    def __init__(self, residuals: Residuals, args: Sequence[Any], at: Array, ranks: Ranks) -> None:
        self._residuals, self._point, self.ranks = residuals, (args, at), ranks
        self._survey = survey = residuals.survey(args, at)
        self.rows, self.columns = sum(part.size for part in survey.parts), len(at)
        self._held: list[Array] | None = None
        if not self.rows:
            self._held = []
        elif self.rows * self.columns <= MOST_STORED:
            forward = 0 < survey.work * self.columns < survey.row_work
            self._held = [residuals.by_columns(args, at, survey)] if forward else [*self.blocks()]
        affordable = self._held is not None or survey.row_work <= _MOST_PASSES * survey.work
        #: Whether every process can give its `blocks`.
        self.has_blocks = not ranks.any(not affordable)[0]

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def blocks(self) -> Iterator[Array]:
        """Yield the rows in order. They must not be written to."""
        if self._held is not None:
            return iter(self._held)
        return self._residuals.rows(*self._point, self._survey)

    def times(self, vector: Array) -> Array:
        if self._held is None:
            return self._residuals.times(*self._point, vector)
        return np.concatenate([[], *[blas.dgemv(1, b.T, vector, trans=1) for b in self._held]])

    def transposed(self, vector: Array) -> Array:
        """Return Jᵀ times `vector`, over all the processes."""
        if self._held is None:
            return self.ranks.mean(self._residuals.transposed(*self._point, vector))
        product, start = np.zeros(self.columns), 0
        for block in self._held:
            product += blas.dgemv(1, block.T, vector[start : (start := start + len(block))])
        return self.ranks.mean(product)

    def column_norms(self) -> Array:
        """Return the norms of J's columns: estimated by random probes, if J is too expensive."""
        squares = np.zeros(self.columns)
        if self.has_blocks and (min(self.rows, self.columns) <= MOST_SIDE or self.is_held):
            for block in self.blocks():
                squares += np.einsum("ij,ij->j", block, block)
        else:
            for signs in np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, self.rows)):
                squares += self._residuals.transposed(*self._point, signs) ** 2 / _PROBES
        return np.sqrt(self.ranks.mean(squares))

    def sketch(self, rows: int, scales: Array) -> Array:
        """Add each row of J D⁻¹, with a random sign, to a random one of `rows`: a CountSketch."""
        sketch, generator = np.zeros((rows, self.columns)), np.random.default_rng(0)
        for block in self.blocks():
            targets = generator.permutation(len(block) + rows)[: len(block)] % rows
            signs = generator.choice([-1.0, 1.0], len(block))
            for row, target, sign in zip(block, targets.tolist(), signs.tolist(), strict=True):
                blas.daxpy(row, sketch[target], a=sign)
        sketch /= scales
        if peers := self.ranks.peers:
            for line in sketch:
                line[:] = self.ranks.mean(line / math.sqrt(peers.weight or 1))
        return sketch

    def within(self, basis: Array) -> Linearization:
        """Return J times `basis`."""
        reduced = copy.copy(self)
        products = [blas.dgemm(1, basis, block.T, trans_a=1).T for block in self.blocks()]
        reduced._held, reduced.columns = products, basis.shape[1]
        return reduced
