"""Layers that normalise."""

from collections.abc import Sequence
from typing import Any

from gradatim.core import dtypes
from gradatim.core.context import eagerly, no_grad
from gradatim.core.tensor import Tensor
from gradatim.nn.functional import batch_norm, layer_norm
from gradatim.nn.layers import check_sizes, layer_input
from gradatim.nn.module import Module, Parameter
from gradatim.ops.axes import normal_shape
from gradatim.ops.creation import ones, zeros
from gradatim.ops.operands import Operand


class LayerNorm(Module):
    """`functional.layer_norm` over the last axes, with a learned `weight` and `bias`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        shape, dtype = normal_shape("LayerNorm", normalized_shape), dtypes.float_or_default(dtype)
        check_sizes("LayerNorm", *shape)
        self.normalized_shape, self.eps, self._input_dtype = shape, eps, dtype
        with eagerly():
            self.weight = Parameter(ones(shape, dtype)) if elementwise_affine else None
            self.bias = Parameter(zeros(shape, dtype)) if elementwise_affine and bias else None

    def forward(self, x: Operand) -> Tensor:
        x = layer_input(self, x, self._input_dtype)
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class BatchNorm(Module):
    """`functional.batch_norm` of (batch, channels, ...), for any number of further axes.

    After `eval()` it uses its running statistics. With `momentum=None` those are plain means.
    """

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        check_sizes("BatchNorm", num_features)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self._input_dtype = dtypes.float_or_default(dtype)
        with eagerly():
            one, zero = (
                ones(num_features, self._input_dtype),
                zeros(num_features, self._input_dtype),
            )
        self.weight = Parameter(one) if affine else None
        self.bias = Parameter(zero) if affine else None
        buffers = {"running_mean": zero, "running_var": one, "num_batches_tracked": 0}
        for name, start in buffers.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Operand) -> Tensor:
        x = layer_input(self, x, self._input_dtype)
        if x.shape[1:2] != (self.num_features,):
            raise ValueError(
                f"BatchNorm: expected {self.num_features} channels along axis 1, got the shape "
                f"{x.shape}."
            )
        batches = self.num_batches_tracked
        momentum: float | Tensor = self.momentum or 0.0
        if self.training and batches is not None and self.momentum is None:
            momentum = 1 / (batches + 1).astype(x.dtype)
        running, training = (self.running_mean, self.running_var), self.training or batches is None
        y = batch_norm(x, *running, self.weight, self.bias, training, momentum, self.eps)
        if self.training and batches is not None:
            with no_grad():
                batches.copy_(batches + 1)
        return y
