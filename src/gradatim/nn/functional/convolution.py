"""Convolutions, as one matrix product with the entries of every window."""

import math

from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.sizes import may_equal
from gradatim.nn.functional.windows import Sizes, Sliding, check_images, per_axis
from gradatim.ops.joining import stack
from gradatim.ops.operands import fitted

__all__ = ["conv1d", "conv2d"]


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
    y = (kernels @ windows).reshape(*batch, outputs, *places)
    if bias is None:
        return y
    bias = as_tensor(bias)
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
