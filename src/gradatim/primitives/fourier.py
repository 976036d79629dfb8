"""Discrete Fourier transforms along one axis. None of them divides by the length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type, array_type, constant
from gradatim.ir.sizes import unguarded
from gradatim.primitives.base import Labels, mixing
from gradatim.primitives.complex_parts import complex_dtype, conj, real_dtype
from gradatim.primitives.elementwise import mul
from gradatim.primitives.structural import Linear, broadcast, resized

__all__ = ["fft", "ifft", "irfft", "rfft"]


class Fourier(Linear):
    """A transform between complex numbers. Its matrix is symmetric."""

    transposes_masks = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._function = name
        # The norm names the direction that divides, so the other one doesn't.
        self._norm = "forward" if name.startswith("i") else "backward"

    def _length(self, x: Type, axis: int, kind: str) -> int:
        if x.dtype.kind != kind:
            raise TypeError(f"{self.name}: {x.dtype} is not supported.")
        if not 0 <= axis < len(x.shape) or x.shape[axis] == 0:
            raise ValueError(f"{self.name}: {x} has no entries along axis {axis}.")
        return x.shape[axis]

    def result_type(self, x: Type, *, axis: int) -> Type:
        self._length(x, axis, "c")
        return x

    def evaluator(self, x: Type, **params: int) -> Callable[..., Array]:
        return partial(self.spelled, np, **params)

    def spelled(self, xp: Any, x: Any, *, axis: int, size: int | None = None) -> Any:
        return getattr(xp.fft, self._function)(x, n=size, axis=axis, norm=self._norm)

    def labels(self, node: Node) -> list[Labels]:
        return [mixing(node.ndim, node.params["axis"])]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(*args, **{**node.params, "axis": node.params["axis"] + 1})

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, **node.params)


class FromReal(Fourier):
    """The half of a real signal's spectrum that the other half mirrors."""

    def result_type(self, x: Type, *, axis: int) -> Type:
        length = self._length(x, axis, "f") // 2 + 1
        return array_type(resized(x.shape, axis, length), complex_dtype(x.dtype))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        axis = node.params["axis"]
        size = node.args[0].shape[axis]
        return irfft(_weighted(conj(cotangent), axis, size, 0.5), axis=axis, size=size)


class ToReal(Fourier):
    """The real signal of `size` entries that has this half of a spectrum."""

    def result_type(self, x: Type, *, axis: int, size: int) -> Type:  # type: ignore[override]
        length = self._length(x, axis, "c")
        if unguarded(size) or size < 1 or length != size // 2 + 1:
            raise ValueError(f"{self.name}: axis {axis} of {x} is no spectrum of {size} entries.")
        return array_type(resized(x.shape, axis, size), real_dtype(x.dtype))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        axis = node.params["axis"]
        return _weighted(conj(rfft(cotangent, axis=axis)), axis, node.params["size"], 2)


def _weighted(half: Node, axis: int, size: int, factor: float) -> Node:
    """Scale the frequencies that have a mirror image, which `irfft` counts twice."""
    weights = np.ones(size // 2 + 1, half.dtype)
    weights[1 : (size + 1) // 2] = factor
    along = weights.reshape(-1, *[1] * (half.ndim - axis - 1))
    return mul(half, broadcast(constant(along), shape=half.shape))


fft = Fourier("fft")
ifft = Fourier("ifft")
rfft = FromReal("rfft")
irfft = ToReal("irfft")
