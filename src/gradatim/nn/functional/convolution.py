"""Convolutions, as one matrix product with the entries of every window."""

import math

from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.sizes import may_equal, unguarded
from gradatim.nn.functional.windows import Sizes, Sliding, check_images, per_axis
from gradatim.ops.joining import stack, unstack
from gradatim.ops.operands import fitted

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"]


def slidings(
    name: str, kernel: Shape, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[Sliding]:
    """Return how a convolution's kernel moves along each axis."""
    strides = per_axis(name, "stride", stride, len(kernel))
    dilations = per_axis(name, "dilation", dilation, len(kernel))
    if padding == "same" and max(strides) == 1:
        totals = [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]
        before, after = [n // 2 for n in totals], [n - n // 2 for n in totals]
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(
            f"{name}: padding must be integers, 'valid', or with a stride of 1 'same'. "
            f"Got {padding!r} with the stride {stride}."
        )
    else:
        sizes = 0 if isinstance(padding, str) else padding
        before = after = list(per_axis(name, "padding", sizes, len(kernel), least=0))
    return list(map(Sliding, kernel, strides, dilations, before, after))


def _convolve(
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    movement: tuple[Sizes, Sizes | str, Sizes],
    groups: int,
) -> Tensor:
    name, x, weight = f"conv{axes}d", as_tensor(x), as_tensor(weight)
    if weight.ndim != axes + 2 or 0 in weight.shape[2:] or groups < 1 or len(weight) % groups:
        raise ValueError(
            f"{name}: the weight must be (out_channels, in_channels / groups) and {axes} kernel "
            f"sizes, with out_channels a multiple of groups. Got {weight.shape} and {groups}."
        )
    moves = slidings(name, weight.shape[2:], *movement)
    check_images(name, x, moves)
    batch, outputs, channels = x.shape[: -axes - 1], len(weight), weight.shape[1] * groups
    if not may_equal(x.shape[-axes - 1], channels):
        raise ValueError(
            f"{name}: the weight {weight.shape} in {groups} groups takes {channels} channels, but "
            f"the input has the shape {x.shape}."
        )
    x = fitted(x, (*batch, channels, *x.shape[-axes:]))
    for axis, move in enumerate(moves, -axes):
        x = stack(move.taps(x, axis), axis=-axes - 1)
    places, terms = x.shape[-axes:], math.prod(weight.shape[1:])
    windows = x.reshape(*batch, groups, terms, math.prod(places))
    kernels = weight.reshape(groups, outputs // groups, terms)
    return _biased(name, (kernels @ windows).reshape(*batch, outputs, *places), bias, axes)


def _convolve_transposed(
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    movement: tuple[Sizes, Sizes, Sizes],
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    name, x, weight = f"conv_transpose{axes}d", as_tensor(x), as_tensor(weight)
    if weight.ndim != axes + 2 or 0 in weight.shape[2:] or groups < 1 or len(weight) % groups:
        raise ValueError(
            f"{name}: the weight must be (in_channels, out_channels / groups) and {axes} kernel "
            f"sizes, with in_channels a multiple of groups. Got {weight.shape} and {groups}."
        )
    if x.ndim - axes not in (1, 2) or not may_equal(x.shape[-axes - 1], len(weight)):
        raise ValueError(
            f"{name}: the weight {weight.shape} takes (batch, {len(weight)}) and {axes} more axes, "
            f"or those without the batch. Got the shape {x.shape}."
        )
    stride, padding, dilation = movement
    kernel, batch, places = weight.shape[2:], x.shape[: -axes - 1], x.shape[-axes:]
    moves = slidings(name, kernel, stride, per_axis(name, "padding", padding, axes, 0), dilation)
    extras = per_axis(name, "output_padding", output_padding, axes, least=0)
    if any(extra >= max(m.stride, m.dilation) for m, extra in zip(moves, extras, strict=True)):
        raise ValueError(f"{name}: output_padding must be below the stride or the dilation.")
    lengths = [m.length(n) + extra for m, n, extra in zip(moves, places, extras, strict=True)]
    if any(not unguarded(length) and length < 1 for length in (*places, *lengths)):
        raise ValueError(f"{name}: the padding {padding} leaves nothing of the shape {x.shape}.")
    each = len(weight) // groups
    x = fitted(x, (*batch, len(weight), *places)).reshape(*batch, groups, each, math.prod(places))
    kernels = weight.reshape(groups, each, math.prod(weight.shape[1:]))
    y = (kernels.mT @ x).reshape(*batch, groups * weight.shape[1], *kernel, *places)
    for axis in range(-1, -axes - 1, -1):
        y = moves[axis].overlapped(unstack(y, axis=-axes - 1), axis, lengths[axis])
    return _biased(name, y, bias, axes)


def _biased(name: str, y: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    if bias is None:
        return y
    bias, outputs = as_tensor(bias), y.shape[-axes - 1]
    if bias.shape != (outputs,):
        raise ValueError(f"{name}: the bias must have the shape {(outputs,)}, got {bias.shape}.")
    return y + bias.reshape(outputs, *[1] * axes)


@operator
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, length) with a weight of (out, channels / groups, size)."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation), groups)


@operator
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, H, W) with a weight of (out, channels / groups, h, w)."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation), groups)


@operator
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, D, H, W) with a weight of (out, channels / groups, d, h, w).

    >>> gd.nn.functional.conv3d(gd.ones((1, 2, 2, 3)), gd.ones((1, 1, 2, 2, 2))).tolist()
    [[[[8.0, 8.0]]]]
    """
    return _convolve(3, input, weight, bias, (stride, padding, dilation), groups)


@operator
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the transpose of `conv1d`, with a weight of (channels, out / groups, size).

    >>> gd.nn.functional.conv_transpose1d([[1.0, 2.0]], gd.ones((1, 1, 3)), stride=2).tolist()
    [[1.0, 1.0, 3.0, 2.0, 2.0]]
    """
    movement = stride, padding, dilation
    return _convolve_transposed(1, input, weight, bias, movement, output_padding, groups)


@operator
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the transpose of `conv2d`, with a weight of (channels, out / groups, h, w).

    >>> gd.nn.functional.conv_transpose2d([[[1.0, 2.0]]], gd.ones((1, 1, 1, 2)), stride=2).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """
    movement = stride, padding, dilation
    return _convolve_transposed(2, input, weight, bias, movement, output_padding, groups)
