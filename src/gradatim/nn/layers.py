"""Dense layers."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradatim.core import dtypes
from gradatim.core.context import eagerly
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ir import DType
from gradatim.nn.functional import embedding
from gradatim.nn.module import Module, Parameter
from gradatim.ops.creation import zeros
from gradatim.ops.joining import concat
from gradatim.ops.operands import Operand
from gradatim.ops.trigonometry import cos, sin, tanh
from gradatim.random import normal, uniform


def check_sizes(name: str, *sizes: int) -> None:
    if min(sizes, default=0) < 1:
        raise ValueError(f"{name}: sizes must be at least 1, got {' and '.join(map(str, sizes))}.")


def layer_input(layer: Module, x: Any, dtype: DType) -> Tensor:
    """Return `x` in the layer's `dtype`. A float of another dtype is a mistake, and raises."""
    if type(x) is tuple and len(x) == 1 and len(getattr(x[0], "shape", ())) > 0:
        # PyTorch's functional_call takes its arguments so, and here they would gain an axis.
        raise TypeError(
            f"{type(layer).__name__}: the input is a tuple of one array. Pass x, not (x,)."
        )
    tensor = as_tensor(x)
    if tensor.dtype == dtype:
        return tensor
    if tensor.dtype.kind in "fc":
        raise TypeError(
            f"{type(layer).__name__}: the input is {tensor.dtype} and the layer {dtype}. Convert "
            f"the input with astype, or make the layer with dtype='{tensor.dtype}'."
        )
    return as_tensor(tensor, dtype)


def _features(layer: Module, x: Operand, weight: Tensor) -> Tensor:
    x = layer_input(layer, x, weight.dtype)
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{type(layer).__name__}: expected {weight.shape[1]} features, got the shape {x.shape}."
        )
    return x


class Linear(Module):
    """`x @ weight.T + bias`. The weight, of shape (n_out, n_in), starts Glorot-uniform."""

    def __init__(self, n_in: int, n_out: int, bias: bool = True, *, dtype: Any = None) -> None:
        check_sizes("Linear", n_in, n_out)
        dtype, limit = dtypes.float_or_default(dtype), math.sqrt(6 / (n_in + n_out))
        with eagerly():
            self.weight = Parameter(uniform(-limit, limit, (n_out, n_in), dtype))
            self.bias = Parameter(zeros(n_out, dtype)) if bias else None

    def forward(self, x: Operand) -> Tensor:
        y = _features(self, x, self.weight) @ self.weight.T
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
        if isinstance(activation, type) or not callable(activation):
            raise TypeError(
                f"MLP: the activation must be a function such as gd.tanh, or a module such as "
                f"nn.GELU(), got {activation!r}."
            )
        self.layers = [Linear(a, b, dtype=dtype) for a, b in itertools.pairwise(sizes)]
        self.activation = activation

    def forward(self, x: Operand) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        result: Tensor = self.layers[-1](x)
        return result


class FourierFeatures(Module):
    """The sines, then the cosines, of `2π x @ frequencies.T`: `n_out` features in all.

    The `n_out / 2` frequencies are normal, of deviation `scale`, and fixed unless `trainable`.
    """

    frequencies: Tensor

    def __init__(
        self,
        n_in: int,
        n_out: int,
        scale: float = 1.0,
        *,
        trainable: bool = False,
        dtype: Any = None,
    ) -> None:
        check_sizes("FourierFeatures", n_in, n_out)
        if n_out % 2:
            raise ValueError(
                f"FourierFeatures: n_out must be even, half sines and half cosines, got {n_out}."
            )
        with eagerly():
            frequencies = normal(0, scale, (n_out // 2, n_in), dtype)
        if trainable:
            self.frequencies = Parameter(frequencies)
        else:
            self.register_buffer("frequencies", frequencies)

    def forward(self, x: Operand) -> Tensor:
        angles = _features(self, x, self.frequencies) @ (2 * math.pi * self.frequencies).T
        return concat([sin(angles), cos(angles)], axis=-1)


class Embedding(Module):
    """A table of vectors, which start standard normal. Row `padding_idx` stays zero."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: Any = None,
    ) -> None:
        check_sizes("Embedding", num_embeddings, embedding_dim)
        with eagerly():
            weight = normal(0, 1, (num_embeddings, embedding_dim), dtype)
            if padding_idx is not None:
                weight[padding_idx] = 0
        self.weight = Parameter(weight)
        self.padding_idx = padding_idx

    def forward(self, indices: Any) -> Tensor:
        return embedding(indices, self.weight, self.padding_idx)
