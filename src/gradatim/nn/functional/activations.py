"""Activations. The smooth ones have every derivative, at zero and in the tails too."""

import math
from collections.abc import Callable

from gradatim import primitives as p, special
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.nn.functional.arguments import delivered, setting
from gradatim.ops import arithmetic, trigonometry
from gradatim.ops.applying import unary
from gradatim.ops.arguments import check_choice, real_floats
from gradatim.ops.comparison import where
from gradatim.ops.elementary import expm1
from gradatim.ops.operands import Operand
from gradatim.primitives.closed_forms import GAUSSIAN_REACH, LOGISTIC_REACH

__all__ = [
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "mish",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


@unary
def _relu(x: Tensor, /) -> Tensor:
    return where(x <= 0, 0, x)


def relu(input: Operand, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and zero elsewhere."""
    return delivered(_relu(input), input, inplace)


@operator
def _leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    x = real_floats("leaky_relu", x)
    return where(x > 0, x, x * setting(negative_slope))


def leaky_relu(input: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `negative_slope * input` elsewhere."""
    return delivered(_leaky_relu(as_tensor(input), negative_slope), input, inplace)


@operator
def _elu(x: Tensor, alpha: float) -> Tensor:
    x = real_floats("elu", x)
    return where(x > 0, x, expm1(x) * setting(alpha))


def elu(input: Operand, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return delivered(_elu(as_tensor(input), alpha), input, inplace)


def _gated(x: Tensor, gate: Callable[[Tensor], Tensor], reach: float) -> Tensor:
    """Return `x * gate(x)`, for a gate that is 0 or 1 beyond `reach`, with no 0 · ∞ there."""
    return where(arithmetic.abs(x) > reach, _relu(x), x * gate(x))


def _cubic_gate(x: Tensor) -> Tensor:
    # (1 + tanh(u)) / 2 would cancel on the left.
    rate = math.sqrt(8 / math.pi)
    return special.expit(x * (x * x * (0.044715 * rate) + rate))


@operator
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Return `input * ndtr(input)`, or with `approximate="tanh"` its usual approximation."""
    x = real_floats("gelu", input)
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return _gated(x, _cubic_gate, GAUSSIAN_REACH)
    return emit(p.gelu, x, order=0)


@unary
def _silu(x: Tensor, /) -> Tensor:
    return emit(p.silu, real_floats("silu", x), order=0)


def silu(input: Operand, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`."""
    return delivered(_silu(input), input, inplace)


@unary
def _mish(x: Tensor, /) -> Tensor:
    return _gated(real_floats("mish", x), lambda x: tanh(softplus(x)), LOGISTIC_REACH)


def mish(input: Operand, inplace: bool = False) -> Tensor:
    """Return `input * tanh(softplus(input))`."""
    return delivered(_mish(input), input, inplace)


@operator
def softplus(input: Tensor, beta: float = 1.0, threshold: float | None = None) -> Tensor:
    """Return `log(1 + exp(beta * input)) / beta`, which never overflows.

    Given a `threshold`, it is `input` itself wherever `beta * input` is above that.
    """
    x, beta = real_floats("softplus", input), setting(beta)
    smooth = emit(p.softplus, x * beta) / beta
    return smooth if threshold is None else where(x * beta > threshold, x, smooth)


def sigmoid(input: Operand) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    return special.expit(input)


def logsigmoid(input: Operand) -> Tensor:
    """Return `log(sigmoid(input))`, accurately in both tails."""
    return special.log_expit(input)


def tanh(input: Operand) -> Tensor:
    """Return the hyperbolic tangent of `input`."""
    return trigonometry.tanh(input)


def _along(
    function: Callable[..., Tensor], input: Operand, dim: int | None, dtype: object
) -> Tensor:
    x = as_tensor(input, dtype)
    if dim is None and x.ndim > 2:
        raise TypeError(f"{function.__name__}: say which axis of {x.shape} to use, with dim.")
    # As in PyTorch, a tensor with no axes counts as having one.
    if x.ndim == 0 and dim in (None, 0, -1):
        return function(x, None)
    return function(x, -1 if dim is None else dim)


def softmax(input: Operand, dim: int | None = None, *, dtype: object = None) -> Tensor:
    """Return `exp(input)`, scaled to add up to one along `dim`: the last of up to two axes."""
    return _along(special.softmax, input, dim, dtype)


def log_softmax(input: Operand, dim: int | None = None, *, dtype: object = None) -> Tensor:
    """Return `log(softmax(input, dim))`, accurately where that is tiny or near one."""
    return _along(special.log_softmax, input, dim, dtype)
