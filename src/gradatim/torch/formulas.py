"""Translations that are more than a name. At a kink, each has PyTorch's derivative."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import gradatim as gd
from gradatim.core.tensor import Tensor
from gradatim.nn import functional as F

Translation = Callable[..., Any]
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def unpacked(values: Sequence[Any]) -> tuple[Any, ...]:
    """Return the items of `f(a, b)` or of `f([a, b])`."""
    return tuple(values[0] if values and isinstance(values[0], list | tuple) else values)


def unchanged(input: Tensor, *how: Any, **options: Any) -> Tensor:
    return input


def scaled(x: Any, factor: Any) -> Any:
    return x if factor is None else factor * x


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else gd.where(input < min, min, input)
    return input if max is None else gd.where(input > max, max, input)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return gd.where(input <= min_val, min_val, gd.where(input >= max_val, max_val, input))


def leaky_relu(input: Tensor, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return gd.where(input > 0, input, negative_slope * input)


def prelu(input: Tensor, weight: Tensor) -> Any:
    shape = () if weight.size == 1 else (-1, *[1] * (input.ndim - 2))
    return leaky_relu(input, gd.reshape(weight, shape))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return gd.where(input == 0, alpha * input, F.elu(input, alpha))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    # Past the default threshold, float32 can't tell the function from its asymptote.
    exact = threshold >= 20 and input.dtype.itemsize == 4
    return F.softplus(input, beta, None if exact else threshold)


def along(function: Translation) -> Translation:
    def translate(input: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
        _require(dim is not None, "dim is missing")
        return function(input, dim)

    return translate


def normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Any:
    return input / clamp(vector_norm(input, p, dim, True), eps)


def batch_norm(
    input: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    return F.batch_norm(input, mean, var, weight, bias, eps=eps)


def embedding(
    input: Tensor, weight: Tensor, padding_idx: Any = None, norm_type: float = 2.0, **options: Any
) -> Any:
    _require(not any(options.values()), "max_norm, scale_grad_by_freq or sparse is set")
    return F.embedding(input, weight, padding_idx)


def loss(of_error: Translation) -> Translation:
    def translate(input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Any:
        given = {name: value for name, value in options.items() if value is not None}
        errors = of_error(input - target, **given)
        return (
            errors if reduction == "none" else {"mean": gd.mean, "sum": gd.sum}[reduction](errors)
        )

    return translate


def huber(error: Tensor, delta: float) -> Any:
    return gd.where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


def binary_cross_entropy_with_logits(input: Tensor, target: Tensor, **options: Any) -> Any:
    given = {name: value for name, value in options.items() if value is not None}
    return F.binary_cross_entropy_with_logits(input, target, **given)


def _axes(input: Tensor, dim: Any) -> Any:
    """Return `dim` as our axis. For PyTorch no axes means all, and a scalar has an axis 0."""
    if dim is None or not input.ndim:
        return None
    return dim if isinstance(dim, int) else tuple(dim) or None


def reduction(function: Translation) -> Translation:
    def translate(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(input, axis=_axes(input, dim), keepdims=keepdim)

    return translate


def extremum(of_all: Translation, place: Translation, of_two: Translation) -> Translation:
    def translate(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, Tensor):
            return of_all(input) if dim is None else of_two(input, dim)
        # Along an axis, the first of equal entries takes the whole gradient.
        index = place(input, dim, keepdims=True)
        results = gd.take_along_axis(input, index, dim), index
        return results if keepdim else [gd.squeeze(x, dim) for x in results]

    return translate


def spread(function: Translation) -> Translation:
    def translate(
        input: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased) if correction is None else correction
        return function(input, _axes(input, dim), correction=correction, keepdims=keepdim)

    return translate


def vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    return gd.linalg.vector_norm(x, axis=_axes(x, dim), keepdims=keepdim, ord=ord)


def norm(
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Any:
    _require(p != "nuc", "the nuclear norm")
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim)


def linalg_norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    axes = input.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    _require(axes == 1 or ord in ("fro", None), "a norm of matrices")
    return norm(input, ord, dim, keepdim)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = input.shape or (1,)
    start, end = start_dim % len(shape), end_dim % len(shape) + 1
    return gd.reshape(input, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Any:
    dim %= input.ndim
    return gd.reshape(input, (*input.shape[:dim], *sizes, *input.shape[dim + 1 :]))


def squeeze(input: Tensor, dim: Any = None) -> Any:
    axes = range(input.ndim) if dim is None or not input.ndim else unpacked([dim])
    return gd.squeeze(input, tuple(axis for axis in axes if input.shape[axis] == 1))


def expand(input: Tensor, *sizes: Any, size: Any = None) -> Any:
    shape = size or unpacked(sizes)
    kept = [input.shape[axis - len(shape)] if n == -1 else n for axis, n in enumerate(shape)]
    return gd.broadcast_to(input, tuple(kept))


def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Any:
    _require(not isinstance(repeats, Tensor), "the repeats are a tensor")
    return gd.repeat(input, repeats, dim)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (input.ndim - len(pairs)) + pairs
    if mode == "constant":
        return gd.pad(input, widths, constant_values=value or 0)
    return gd.pad(input, widths, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def split(input: Tensor, sizes: Any, dim: int = 0) -> Any:
    if not isinstance(sizes, list | tuple):
        return gd.split(input, list(range(sizes, input.shape[dim], sizes)), dim)
    return gd.split(input, list(itertools.accumulate(sizes))[:-1], dim)


def along_axis(input: Tensor, dim: int, index: Any) -> Any:
    return input[(*[slice(None)] * (dim % input.ndim), index)]


def narrow(input: Tensor, dim: int, start: int, length: int) -> Any:
    _require(not isinstance(start, Tensor), "the start is a tensor")
    start += input.shape[dim] if start < 0 else 0
    return along_axis(input, dim, slice(start, start + length))


def _as_numpy_reads(key: Any) -> Any:
    """NumPy takes an int beside an array for an array, which can move the array's axes first."""
    if isinstance(key, tuple) and any(isinstance(part, Tensor) for part in key):
        places = [n for n, part in enumerate(key) if isinstance(part, int | Tensor)]
        apart = places[-1] - places[0] >= len(places)
        _require(
            not apart or not any(isinstance(part, int) for part in key),
            "an int stands apart from a tensor of indices",
        )
    return key


def get_item(input: Tensor, key: Any) -> Any:
    return input[_as_numpy_reads(key)]


def set_item(input: Tensor, key: Any, value: Tensor) -> Any:
    result = input.copy()
    result[_as_numpy_reads(key)] = value
    return result


def _cropped(x: Tensor, index: Tensor, dim: int | None = None) -> Any:
    return x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(index.shape))]


def gather(input: Tensor, dim: int, index: Tensor) -> Any:
    return gd.take_along_axis(_cropped(input, index, dim % input.ndim), index, dim)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    """Add along the flattened `input`, at the place that each index stands for."""
    places = gather(gd.reshape(gd.arange(input.size), input.shape), dim, index)
    total = gd.index_add(gd.ravel(input), 0, gd.ravel(places), gd.ravel(_cropped(src, index)))
    return gd.reshape(total, input.shape)
