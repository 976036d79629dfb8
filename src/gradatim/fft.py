"""Discrete Fourier transforms, with NumPy's conventions."""

import math
import operator as python_operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor, from_array
from gradatim.core.devices import check_device
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import symbolic, unguarded
from gradatim.ops.arguments import check_choice
from gradatim.ops.arithmetic import multiply
from gradatim.ops.axes import Axes, normal_axes, normal_axis, normal_shape, part
from gradatim.ops.complex_parts import conj
from gradatim.ops.operands import Operand, cast, floats
from gradatim.ops.repeating import roll

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

#: The direction that divides by the number of entries, or "ortho" for its root in both.
Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Sizes: TypeAlias = Sequence[int] | None


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    """Cut the end off an axis, or fill it up with zeros."""
    if length == x.shape[axis]:
        return x
    if length < x.shape[axis]:
        return part(x, axis, 0, length)
    return emit(p.pad, x, window=p.whole(x.shape), shape=p.resized(x.shape, axis, length))


def _lengths(name: str, x: Tensor, s: Sizes, axes: Sizes, halved: bool) -> list[tuple[int, int]]:
    """Return each axis with the length of its signal. `halved` is for half a spectrum in `x`."""
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    sizes = [-1] * len(axes) if s is None else normal_shape(name, s)
    if len(sizes) != len(axes):
        raise ValueError(f"{name}: s and axes must be equally long, got {s} and {axes}.")
    axes = [normal_axis(name, axis, x.ndim) for axis in axes]
    lengths = [x.shape[a] if size == -1 else size for a, size in zip(axes, sizes, strict=True)]
    if halved and axes and s is None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    _check_lengths(name, *lengths)
    return list(zip(axes, lengths, strict=True))


def _check_lengths(name: str, *lengths: int) -> None:
    for length in lengths:
        if (
            not unguarded(length)
            and (length if symbolic(length) else python_operator.index(length)) < 1
        ):
            raise ValueError(f"{name}: a signal needs at least one entry, got {length}.")


def _scaled(name: str, x: Tensor, count: int, norm: Norm) -> Tensor:
    check_choice(name, "norm", norm, ("backward", "ortho", "forward", None))
    if norm == "ortho":
        return multiply(x, count**-0.5)
    return x * (1 / count) if name.startswith("i") != (norm == "forward") else x


def _transform(
    name: str, along: p.Primitive, x: Operand, s: Sizes, axes: Sizes, norm: Norm
) -> Tensor:
    """Apply `along` to the last of `axes`, and its complex form to the others."""
    x = as_tensor(x)
    lengths = _lengths(name, x, s, axes, halved=along is p.irfft)
    count = math.prod(length for _, length in lengths)
    if along in (p.rfft, p.irfft) and not lengths:
        raise IndexError(f"{name}: expected at least one axis to transform, got {x._type}.")
    if along is p.rfft:
        if x.dtype.kind == "c":
            raise TypeError(f"{name}: expected real numbers, got {x.dtype}. Use the complex fft.")
        axis, length = lengths.pop()
        x = emit(along, _resized(floats(x), axis, length), axis=axis)
    x = cast(x, dtypes.complex_of(x.dtype))
    last = lengths.pop() if along is p.irfft else None
    for axis, length in reversed(lengths):
        step = p.fft if along in (p.fft, p.rfft) else p.ifft
        x = emit(step, _resized(x, axis, length), axis=axis)
    if last:
        axis, length = last
        x = emit(along, _resized(x, axis, length // 2 + 1), axis=axis, size=length)
    return _scaled(name, x, count, norm)


def _one_axis(name: str, along: p.Primitive, x: Operand, n: Any, axis: int, norm: Norm) -> Tensor:
    if n is not None:
        _check_lengths(name, n)
    return _transform(name, along, x, None if n is None else [n], [axis], norm)


@operator
def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the spectrum of `x`, which is first cut or filled with zeros to `n` entries."""
    return _one_axis("fft", p.fft, x, n, axis, norm)


@operator
def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the signal of `n` entries whose spectrum is `x`."""
    return _one_axis("ifft", p.ifft, x, n, axis, norm)


@operator
def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the spectrum of the real `x`, without the negative frequencies."""
    return _one_axis("rfft", p.rfft, x, n, axis, norm)


@operator
def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real signal of `n` entries whose `rfft` is `x`. By default `n` is even."""
    return _one_axis("irfft", p.irfft, x, n, axis, norm)


@operator
def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real spectrum of the Hermitian signal whose first half is `x`."""
    return _one_axis("hfft", p.irfft, conj(x), n, axis, norm)


@operator
def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the first half of the Hermitian signal whose spectrum is the real `x`."""
    return conj(_one_axis("ihfft", p.rfft, x, n, axis, norm))


@operator
def fftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """Return the spectrum of `x` over `axes`, which are first cut or filled to the lengths `s`."""
    return _transform("fftn", p.fft, x, s, axes, norm)


@operator
def ifftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `fftn`."""
    return _transform("ifftn", p.ifft, x, s, axes, norm)


@operator
def rfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """Return the `fftn` of the real `x`, without the last axis's negative frequencies."""
    return _transform("rfftn", p.rfft, x, s, axes, norm)


@operator
def irfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `rfftn`. `s` has the lengths of the result."""
    return _transform("irfftn", p.irfft, x, s, axes, norm)


def fft2(x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Tensor:
    """Return `fftn`, by default over the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return `ifftn`, by default over the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return `rfftn`, by default over the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return `irfftn`, by default over the last two axes."""
    return irfftn(x, s, axes, norm)


def _frequencies(name: str, counts: Any, n: int, d: Operand, dtype: Any, device: Any) -> Tensor:
    check_device(name, device)
    _check_lengths(name, n)
    dtype = dtypes.float_or_default(dtype)
    if dtype.kind != "f":
        raise TypeError(f"{name}: expected a real floating-point dtype, got {dtype}.")
    return (from_array(counts.astype(dtype)) / (n * d)).astype(dtype)


def fftfreq(n: int, /, d: Operand = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Return the frequency of each entry of an `fft` of `n` samples that are `d` apart."""
    counts = np.concatenate([np.arange((n + 1) // 2), np.arange(-(n // 2), 0)])
    return _frequencies("fftfreq", counts, n, d, dtype, device)


def rfftfreq(n: int, /, d: Operand = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Return the frequency of each entry of an `rfft` of `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", np.arange(n // 2 + 1), n, d, dtype, device)


def _shifted(name: str, x: Operand, axes: Axes, direction: int) -> Tensor:
    x = as_tensor(x)
    for axis in normal_axes(name, axes, x.ndim):
        x = roll(x, direction * (x.shape[axis] // 2), axis=axis)
    return x


@operator
def fftshift(x: Operand, /, axes: Axes = None) -> Tensor:
    """Return a spectrum with its zero frequency moved to the middle of `axes`."""
    return _shifted("fftshift", x, axes, 1)


@operator
def ifftshift(x: Operand, /, axes: Axes = None) -> Tensor:
    """Return the inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
