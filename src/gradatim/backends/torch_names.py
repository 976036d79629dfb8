"""Where PyTorch differs from the Array API, in the functions that spellings use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.backends.engine import Namespace, ascending
from gradatim.backends.special import add_special
from gradatim.extras import import_extra
from gradatim.ir import Shape

torch = import_extra("torch", "backend='torch'")


@functools.cache
def _dtype(dtype: Any) -> Any:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else _named(np.dtype(dtype))


def _named(dtype: Any) -> Any:
    return getattr(torch, dtype.name)


def _astype(x: Any, dtype: Any) -> Any:
    dtype = _dtype(dtype)
    return x if x.dtype is dtype else x.to(dtype)


def _forward(window: p.Window) -> tuple[tuple[Any, ...], list[int]]:
    """Return slices with positive steps, which are all that PyTorch has, and the axes to flip."""
    spans, flipped = ascending(window)
    return tuple(slice(a, a + count * step, step) for a, count, step in spans), flipped


def _slice(x: Any, *, window: p.Window) -> Any:
    key, flipped = _forward(window)
    return x[key].flip(flipped) if flipped else x[key]


def _pad(x: Any, *, window: p.Window, shape: Shape) -> Any:
    key, flipped = _forward(window)
    result = x.new_zeros(shape)
    result[key] = x.flip(flipped) if flipped else x
    return result


def _matmul(a: Any, b: Any) -> Any:
    if a.is_floating_point() or a.is_complex():
        return a @ b
    # No device multiplies matrices of booleans, and CUDA none of integers.
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def _sign(x: Any) -> Any:
    return torch.where(x.isnan(), x, x.sgn())


def _round(x: Any) -> Any:
    return torch.complex(x.real.round(), x.imag.round()) if x.is_complex() else x.round()


def _sech2(x: Any) -> Any:
    # Three kernels, where its spelling takes nine. But 1 / ∞ is NaN among complex numbers.
    return p.sech2.spelled(torch, x) if x.is_complex() else x.cosh().reciprocal().square()


def _searchsorted(table: Any, values: Any, side: str) -> Any:
    if not table.is_floating_point():
        return torch.searchsorted(table.contiguous(), values.contiguous(), side=side)
    # NaN sorts last, and misleads PyTorch's bisection.
    missing = table.isnan()
    numbers = (~missing).sum()
    found = torch.searchsorted(
        table.masked_fill(missing, torch.inf), values.contiguous(), side=side
    )
    of_nan = numbers if side == "left" else len(table)
    return torch.where(values.isnan(), of_nan, found.minimum(numbers))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
        axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        # To PyTorch, no axes means all of them.
        return function(x, tuple(axes), keepdim=keepdims) if axes else x

    return reduce


def _product(x: Any, axes: Sequence[int], keepdim: bool) -> Any:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keepdim=keepdim)
    return x


def _of_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of two tensors as one that takes a number for either."""

    def lifted(a: Any, b: Any) -> Any:
        if not isinstance(a, torch.Tensor):
            a = torch.full_like(b, a)
        return function(a, b if isinstance(b, torch.Tensor) else torch.full_like(a, b))

    return lifted


def _take(x: Any, index: Any, axis: int = 0) -> Any:
    return x.index_select(axis, index)


def _segment_max(values: Any, index: Any, n: int) -> Any:
    dtype = np.dtype(str(values.dtype).removeprefix("torch."))
    return values.new_full((n,), p.lowest(dtype)).scatter_reduce(0, index, values, "amax")


def _nan_where_failed(result: Any, failures: Any) -> Any:
    return torch.where(failures[..., None, None] == 0, result, torch.nan)


def _solve(a: Any, b: Any) -> Any:
    # Not `solve_ex`, which takes a square `b` for a stack of vectors if the sizes allow it.
    factors, pivots, failures = torch.linalg.lu_factor_ex(a)
    return _nan_where_failed(torch.linalg.lu_solve(factors, pivots, b), failures)


def _cholesky(a: Any) -> Any:
    return _nan_where_failed(*torch.linalg.cholesky_ex(a))


RULES: dict[str, Callable[..., Any]] = {
    "slice_p": _slice,
    "pad_p": _pad,
    "sech2_p": _sech2,
    "complex_p": torch.complex,
}


def namespace(device: Any) -> Namespace:
    """Return PyTorch as a namespace whose new arrays lie on `device`."""

    def making(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, dtype=None: function(*args, dtype=_dtype(dtype), device=device)

    def asarray(value: Any, dtype: Any = None) -> Any:
        if isinstance(value, torch.Tensor):
            return _astype(value, dtype or value.dtype)
        if np.ndim(value):
            return torch.tensor(value, dtype=_dtype(dtype), device=device)
        return making(torch.full)((), value, dtype=dtype or np.result_type(value))

    xp = Namespace(
        torch,
        **{
            name: making(getattr(torch, name))
            for name in ("arange", "eye", "full", "ones", "zeros")
        },
        asarray=asarray,
        astype=_astype,
        bitwise_invert=torch.bitwise_not,
        cumulative_prod=lambda x, axis, dtype: x.cumprod(axis),
        cumulative_sum=lambda x, axis, dtype: x.cumsum(axis),
        equal=torch.eq,
        expand_dims=lambda x, axis=0: x.unsqueeze(axis),
        flip=lambda x, axis: x.flip(axis),
        matmul=_matmul,
        matrix_transpose=lambda x: x.mT,
        max=_reduction(torch.amax),
        maximum=_of_tensors(torch.maximum),
        min=_reduction(torch.amin),
        minimum=_of_tensors(torch.minimum),
        permute_dims=torch.permute,
        prod=_reduction(_product),
        round=_round,
        searchsorted=_searchsorted,
        segment_max=_segment_max,
        sign=_sign,
        sum=_reduction(torch.sum),
        take=_take,
        take_along_axis=lambda x, index, axis: x.gather(axis, index),
        linalg=Namespace(torch.linalg, cholesky=_cholesky, solve=_solve),
    )
    return add_special(xp, torch.special, "erfcx")
