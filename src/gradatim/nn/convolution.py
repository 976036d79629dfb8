"""Convolutional layers."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from gradatim.core.context import eagerly
from gradatim.core.tensor import Tensor
from gradatim.nn.functional.convolution import conv1d, conv2d, slidings
from gradatim.nn.functional.windows import Sizes, check_images, per_axis
from gradatim.nn.layers import check_sizes, layer_input
from gradatim.nn.module import Module, Parameter
from gradatim.ops.arguments import check_choice
from gradatim.ops.operands import Operand
from gradatim.ops.repeating import pad
from gradatim.random import uniform

#: NumPy's name for each of PyTorch's ways to pad.
_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_FUNCTIONS: dict[int, Callable[..., Tensor]] = {1: conv1d, 2: conv2d}


class _Convolution(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        check_sizes(name, in_channels, out_channels, groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: {groups} groups don't divide {in_channels} and {out_channels} channels."
            )
        check_choice(name, "padding_mode", padding_mode, _MODES)
        kernel = per_axis(name, "kernel_size", kernel_size, self._axes)
        slidings(name, kernel, stride, padding, dilation)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.padding_mode = groups, padding_mode
        shape = (out_channels, in_channels // groups, *kernel)
        limit = 1 / math.sqrt(math.prod(shape[1:]))
        with eagerly():
            self.weight = Parameter(uniform(-limit, limit, shape, dtype))
            self.bias = Parameter(uniform(-limit, limit, out_channels, dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        x, padding = layer_input(self, x, self.weight.dtype), self.padding
        if self.padding_mode != "zeros":
            name = type(self).__name__
            moves = slidings(name, self.weight.shape[2:], self.stride, padding, self.dilation)
            check_images(name, x, moves)
            widths = [(0, 0)] * (x.ndim - self._axes) + [(m.before, m.after) for m in moves]
            x, padding = pad(x, widths, mode=_MODES[self.padding_mode]), 0
        convolve = _FUNCTIONS[self._axes]
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """`functional.conv1d`, with a `weight` and a `bias` that start uniform in ±1 / √fan_in."""

    _axes = 1


class Conv2d(_Convolution):
    """`functional.conv2d`, with a `weight` and a `bias` that start uniform in ±1 / √fan_in."""

    _axes = 2
