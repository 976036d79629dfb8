"""Estimates H of the inverse Hessian, in float64, for vectors of a padded length."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradatim.compiler import curvature as native
from gradatim.ir import Array
from gradatim.optim import saved
from gradatim.optim.memory import memory_limit


def dot(a: Array, b: Array) -> float:
    # BLAS would wake its threads, which then spin on the cores that the next step needs.
    return float(np.einsum("i,i", a, b))


class Curvature(Protocol):
    @property
    def is_new(self) -> bool:
        """Whether H is still the identity."""

    def times(self, gradient: Array) -> Array:
        """Return H times `gradient`."""

    def update(self, s: Array, y: Array, s_b_s: float, gradient: Array) -> Array:
        """Take in a step `s` and the change `y` in the gradient, and return `times(gradient)`.

        `s_b_s` is sᵀH⁻¹s.
        """

    def state(self) -> dict[str, Any]:
        """Return what `restore` takes, in arrays that will not change."""

    def restore(self, state: Any) -> None:
        """Take a saved state, or raise if it doesn't fit."""


class History:
    """The latest steps, from which L-BFGS rebuilds H (Nocedal and Wright, algorithm 7.4)."""

    def __init__(self, size: int, capacity: int) -> None:
        self._length, self._capacity = native.padded(size), capacity
        #: In each slot, a step and the change in the gradient, over the root of their product.
        self._slots = np.zeros((0, 2, self._length))
        #: The slots in use, oldest first.
        self._order: list[int] = []

    @property
    def is_new(self) -> bool:
        return not self._order

    def times(self, gradient: Array) -> Array:
        product = gradient.copy()
        if self._order:
            lines, y = self._slots.reshape(-1, self._length), self._slots[self._order[-1], 1]
            pairs = 2 * np.array(self._order, np.int64)[:, None] + (0, 1)
            alphas = np.zeros(len(pairs))
            native.project(product, lines, pairs[::-1].copy(), alphas)
            product /= dot(y, y)
            native.project(product, lines, pairs[:, ::-1].copy(), alphas[::-1].copy())
        return product

    def update(self, s: Array, y: Array, s_b_s: float, gradient: Array) -> Array:
        if 0 < (y_s := dot(y, s)) < math.inf:
            self._remember(np.array([s, y]) / math.sqrt(y_s))
        return self.times(gradient)

    def _remember(self, vectors: Array) -> None:
        full = len(self._order) == self._capacity
        slot = self._order[0] if full else len(self._order)
        if slot == len(self._slots):
            larger = native.aligned_zeros(min(2 * slot + 1, self._capacity), 2, self._length)
            larger[:slot] = self._slots
            self._slots = larger
        self._slots[slot], self._order = vectors, [*self._order[full:], slot]

    def state(self) -> dict[str, Any]:
        return {"pairs": self._slots[self._order]}

    def restore(self, state: Any) -> None:
        pairs = state.get("pairs") if isinstance(state, Mapping) else None
        count = (getattr(pairs, "shape", ()) or (0,))[0]
        model = {"pairs": np.broadcast_to(0.0, (count, 2, self._length))}
        saved.check_layout("LBFGS", state, model)
        for vectors in saved.numbers(state["pairs"]):
            self._remember(vectors)


class _Change(NamedTuple):
    """From a matrix M to scale M + Σ weight v vᵀ."""

    scale: float
    weights: Array
    vectors: Array

    def product(self, operand: Array, old_product: Array) -> Array:
        coefficients = self.weights * np.einsum("ki,i", self.vectors, operand)
        result: Array = self.scale * old_product + np.einsum("k,ki", coefficients, self.vectors)
        return result


class Dense:
    """Half of a symmetric matrix, and its latest change, which waits for the next pass over it.

    So an iteration reads and writes the matrix once.
    """

    def __init__(self, size: int) -> None:
        self._size, length = size, native.padded(size)
        _check_memory(size, 8 * native.triangle_size(length))
        self.is_new = True
        self._triangle = native.identity(length)
        self._none = _Change(1.0, np.zeros(native.RANK), np.zeros((native.RANK, length)))
        self._waiting = self._none

    def times(self, gradient: Array) -> Array:
        operands = np.array([gradient, gradient])
        products = native.update_and_multiply(self._triangle, *self._none, operands)
        return self._waiting.product(gradient, products[1])

    def update(self, s: Array, y: Array, s_b_s: float, gradient: Array) -> Array:
        y_s, change, self._waiting = dot(y, s), self._waiting, self._none
        if self.is_new and 0 < y_s < (y_y := dot(y, y)) < math.inf:
            # Self-scaling only ever enlarges the matrix, so it starts no larger than it should be.
            change, s_b_s = change._replace(scale=y_s / y_y), s_b_s * y_y / y_s
            self.is_new = False
        h_y, h_g = native.update_and_multiply(self._triangle, *change, np.array([y, gradient]))
        y_h_y = dot(y, h_y)
        if y_s > 0 and y_h_y > 0 and s_b_s > 0:
            tau, phi = _self_scaling(np.float64(s_b_s) / y_s, np.float64(y_h_y) / y_s, self._size)
            root = math.sqrt(y_h_y)
            vectors = np.array([h_y / root, (s / y_s - h_y / y_h_y) * root, s / math.sqrt(y_s)])
            weights = np.array([-1 / tau, phi / tau, 1])
            if tau > 0 and np.isfinite(weights).all() and np.isfinite(vectors).all():
                self._waiting, self.is_new = _Change(float(1 / tau), weights, vectors), False
        return self._waiting.product(gradient, h_g)

    def _arrays(self) -> dict[str, Array]:
        change = {key: np.array(value) for key, value in self._waiting._asdict().items()}
        return {"is_new": np.array(self.is_new), "triangle": self._triangle, **change}

    def state(self) -> dict[str, Any]:
        return self._arrays() | {"triangle": self._triangle.copy()}

    def restore(self, state: Any) -> None:
        saved.check_layout("SSBroyden", state, self._arrays())
        self.is_new = bool(state["is_new"])
        self._triangle[:] = saved.numbers(state["triangle"])
        scale, *arrays = (np.array(saved.numbers(state[k]), order="C") for k in _Change._fields)
        self._waiting = _Change(float(scale), *arrays)


def _self_scaling(b: Any, h: Any, size: int) -> tuple[Any, Any]:
    """Return the scale τ of the old matrix, and the weight φ of the Broyden family's free term."""
    a = h * b - 1
    if not a > 1e-12:
        # The step is parallel to Hy, so the free term vanishes.
        return min(np.float64(1), 1 / b), 1.0
    rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    root, tau = sigma ** (1 / (1 - max(size, 2))), min(1, 1 / b)
    tau = tau * min(root, 1 / theta) if theta > 0 else min(tau * root, sigma)
    return tau, (1 - theta) / sigma


def _check_memory(size: int, matrix_bytes: int) -> None:
    # A restart and `state_dict` each hold a second matrix for a while.
    needed, available = 2 * matrix_bytes, memory_limit()
    if needed > available:
        raise MemoryError(
            f"SSBroyden: {size} parameters need {needed / 2**30:.1f} GiB for the matrix and a "
            f"copy, and this process may have {available / 2**30:.1f} GiB. Use LBFGS, whose memory "
            "grows only in proportion to the parameters."
        )
