"""Modules with no parameters. Most hold the arguments of the function of the same name."""

import math
from dataclasses import dataclass
from typing import Any

from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.nn import functional
from gradatim.nn.functional.arguments import check_probability
from gradatim.nn.functional.windows import Sizes
from gradatim.nn.module import Module
from gradatim.ops.axes import normal_axis
from gradatim.ops.operands import Operand


class Identity(Module):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return x


@dataclass(eq=False)
class ReLU(Module):
    """`functional.relu`."""

    inplace: bool = False

    def forward(self, x: Operand) -> Tensor:
        return functional.relu(x, self.inplace)


@dataclass(eq=False)
class LeakyReLU(Module):
    """`functional.leaky_relu`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, x: Operand) -> Tensor:
        return functional.leaky_relu(x, self.negative_slope, self.inplace)


@dataclass(eq=False)
class ELU(Module):
    """`functional.elu`."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, x: Operand) -> Tensor:
        return functional.elu(x, self.alpha, self.inplace)


@dataclass(eq=False)
class GELU(Module):
    """`functional.gelu`."""

    approximate: str = "none"

    def forward(self, x: Operand) -> Tensor:
        return functional.gelu(as_tensor(x), self.approximate)


@dataclass(eq=False)
class SiLU(Module):
    """`functional.silu`."""

    inplace: bool = False

    def forward(self, x: Operand) -> Tensor:
        return functional.silu(x, self.inplace)


@dataclass(eq=False)
class Mish(Module):
    """`functional.mish`."""

    inplace: bool = False

    def forward(self, x: Operand) -> Tensor:
        return functional.mish(x, self.inplace)


@dataclass(eq=False)
class Softplus(Module):
    """`functional.softplus`."""

    beta: float = 1.0
    threshold: float | None = None

    def forward(self, x: Operand) -> Tensor:
        return functional.softplus(as_tensor(x), self.beta, self.threshold)


class Sigmoid(Module):
    """`functional.sigmoid`."""

    def forward(self, x: Operand) -> Tensor:
        return functional.sigmoid(x)


class Tanh(Module):
    """`functional.tanh`."""

    def forward(self, x: Operand) -> Tensor:
        return functional.tanh(x)


@dataclass(eq=False)
class Softmax(Module):
    """`functional.softmax`."""

    dim: int | None = None

    def forward(self, x: Operand) -> Tensor:
        return functional.softmax(x, self.dim)


@dataclass(eq=False)
class LogSoftmax(Module):
    """`functional.log_softmax`."""

    dim: int | None = None

    def forward(self, x: Operand) -> Tensor:
        return functional.log_softmax(x, self.dim)


@dataclass(eq=False)
class AvgPool2d(Module):
    """`functional.avg_pool2d`."""

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, x: Operand) -> Tensor:
        return functional.avg_pool2d(
            as_tensor(x),
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


@dataclass(eq=False)
class MaxPool2d(Module):
    """`functional.max_pool2d`."""

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, x: Operand) -> Any:
        return functional.max_pool2d(
            as_tensor(x),
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


@dataclass(eq=False)
class Dropout(Module):
    """`functional.dropout`, until `eval()` turns it off."""

    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        check_probability("Dropout", self.p)

    def forward(self, x: Operand) -> Tensor:
        return functional.dropout(x, self.p, self.training, self.inplace)


@dataclass(eq=False)
class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        start, end = (normal_axis("Flatten", a, x.ndim) for a in (self.start_dim, self.end_dim))
        if start > end:
            raise ValueError(f"Flatten: axis {start} comes after axis {end} in {x.shape}.")
        return x.reshape(
            (*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])
        )
