"""Dense layers."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradatim.core import dtypes
from gradatim.core.context import eagerly
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.nn.module import Module, Parameter
from gradatim.ops.arithmetic import tanh
from gradatim.ops.creation import zeros
from gradatim.ops.operands import Operand
from gradatim.random import uniform


class Linear(Module):
    """`x @ weight.T + bias`. The weight, of shape (n_out, n_in), starts Glorot-uniform."""

    def __init__(self, n_in: int, n_out: int, bias: bool = True, *, dtype: Any = None) -> None:
        if n_in < 1 or n_out < 1:
            raise ValueError(f"Linear: sizes must be at least 1, got {n_in} and {n_out}.")
        dtype, limit = dtypes.float_or_default(dtype), math.sqrt(6 / (n_in + n_out))
        with eagerly():
            self.weight = Parameter(uniform(-limit, limit, (n_out, n_in), dtype))
            self.bias = Parameter(zeros(n_out, dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        x, weight = as_tensor(x), self.weight
        if x.dtype.kind == "f" and x.dtype != weight.dtype:
            raise TypeError(
                f"Linear: the input is {x.dtype} and the layer {weight.dtype}. Convert the input "
                f"with astype, or make the layer with dtype='{x.dtype}'."
            )
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"Linear: expected {weight.shape[1]} features, got the shape {x.shape}."
            )
        y = as_tensor(x, weight.dtype) @ weight.T
        return y if self.bias is None else y + self.bias


class MLP(Module):
    """`Linear` layers from `sizes[0]` to `sizes[-1]` features, with `activation` between them."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Callable[[Tensor], Tensor] = tanh,
        *,
        dtype: Any = None,
    ) -> None:
        if len(sizes) < 2:
            raise ValueError(
                f"MLP: expected the sizes of the input and the output at least, got {sizes}."
            )
        self.layers = [Linear(a, b, dtype=dtype) for a, b in itertools.pairwise(sizes)]
        self.activation = activation

    def forward(self, x: Operand) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        result: Tensor = self.layers[-1](x)
        return result
