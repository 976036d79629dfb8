"""PyTorch's initialisers. Each fills a tensor in place and returns it, at once even in a trace."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradatim.core.context import eagerly, no_grad, recorder
from gradatim.core.tensor import Tensor
from gradatim.ops.arguments import check_choice
from gradatim.random import normal, uniform

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Tensor)

_GAINS = {
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d", "sigmoid"], 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def _filled(tensor: T, values: Callable[[], Any]) -> T:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"An initialiser fills a tensor in place, got {type(tensor).__name__}.")
    current = recorder.get()
    with no_grad():
        with eagerly():
            drawn = values()
            if current is None or current.writes_at_once():
                return tensor.copy_(drawn)
        # A compiled function makes its writes in order, after the call.
        return tensor.copy_(drawn)


def _require_axes(name: str, tensor: Tensor, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        wanted = least if least == most else f"at least {least}"
        raise ValueError(f"{name}: expected {wanted} axes, got the shape {tensor.shape}.")


def _fans(name: str, tensor: Tensor) -> dict[str, int]:
    _require_axes(name, tensor, 2)
    outputs, inputs, *kernel = (max(size, 1) for size in tensor.shape)
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor that suits weights before `nonlinearity`. `param` is leaky_relu's slope."""
    gains = {**_GAINS, "leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))}
    check_choice("calculate_gain", "nonlinearity", nonlinearity, gains)
    return gains[nonlinearity]


def constant_(tensor: T, val: float) -> T:
    """Fill with `val`."""
    return _filled(tensor, lambda: val)


def zeros_(tensor: T) -> T:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: T) -> T:
    """Fill with ones."""
    return constant_(tensor, 1)


def eye_(tensor: T) -> T:
    """Make a matrix the identity, as far as its shape allows."""
    _require_axes("eye_", tensor, 2, 2)
    return _filled(tensor, lambda: np.eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: T, groups: int = 1) -> T:
    """Make a convolution's weight pass each group's channels through."""
    _require_axes("dirac_", tensor, 3)
    outputs, inputs, *kernel = tensor.shape
    if groups < 1 or outputs % groups:
        raise ValueError(f"dirac_: {groups} groups don't divide {outputs} channels.")
    values = np.zeros(tensor.shape)
    centre: tuple[Any, ...] = (..., *[size // 2 for size in kernel])
    values[centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _filled(tensor, lambda: values)


def uniform_(tensor: T, a: float = 0.0, b: float = 1.0) -> T:
    """Draw evenly from between `a` and `b`."""
    return _filled(tensor, lambda: uniform(a, b, tensor.shape, tensor.dtype))


def normal_(tensor: T, mean: float = 0.0, std: float = 1.0) -> T:
    """Draw from a normal distribution."""
    return _filled(tensor, lambda: normal(mean, std, tensor.shape, tensor.dtype))


def trunc_normal_(
    tensor: T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> T:
    """Draw from the part of a normal distribution that lies between `a` and `b`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, got {a}, {b} and {std}.")

    def draw() -> Any:
        from scipy.special import log_ndtr, ndtri_exp

        # Probabilities keep their digits in the left tail, and as logarithms.
        unit = -std if a > mean else std
        first, last = log_ndtr((a - mean) / unit), log_ndtr((b - mean) / unit)
        share = uniform(2.0**-60, 1, tensor.shape, "float64").numpy()
        level = np.logaddexp(first + np.log1p(-share), last + np.log(share))
        return np.clip(mean + unit * ndtri_exp(level), a, b)

    return _filled(tensor, draw)


def _glorot_deviation(name: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(name, tensor).values()))


def xavier_uniform_(tensor: T, gain: float = 1.0) -> T:
    """Draw evenly, with the variance `2 gain² / (fan_in + fan_out)`."""
    limit = math.sqrt(3) * _glorot_deviation("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -limit, limit)


def xavier_normal_(tensor: T, gain: float = 1.0) -> T:
    """Draw normally, with the variance `2 gain² / (fan_in + fan_out)`."""
    return normal_(tensor, 0, _glorot_deviation("xavier_normal_", tensor, gain))


def _he_deviation(name: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(name, tensor)
    check_choice(name, "mode", mode, fans)
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def kaiming_uniform_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Draw evenly, with the variance `gain² / fan`. `a` is leaky_relu's slope."""
    limit = math.sqrt(3) * _he_deviation("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -limit, limit)


def kaiming_normal_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Draw normally, with the variance `gain² / fan`. `a` is leaky_relu's slope."""
    return normal_(tensor, 0, _he_deviation("kaiming_normal_", tensor, a, mode, nonlinearity))


def orthogonal_(tensor: T, gain: float = 1.0) -> T:
    """Draw `gain` times orthonormal rows or columns. The axes after the first count as one."""
    _require_axes("orthogonal_", tensor, 2)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])

    def draw() -> Any:
        tall = normal(0, 1, (max(rows, columns), min(rows, columns)), "float64").numpy()
        q, r = np.linalg.qr(tall)
        # Without the signs, the factorisation's convention would favour some directions.
        q = gain * q * np.sign(np.diagonal(r))
        return (q.T if rows < columns else q).reshape(tensor.shape)

    return _filled(tensor, draw)


def sparse_(tensor: T, sparsity: float, std: float = 0.01) -> T:
    """Draw a matrix normally, and zero the fraction `sparsity` of each column."""
    _require_axes("sparse_", tensor, 2, 2)

    def draw() -> Any:
        ranks = np.argsort(uniform(0, 1, tensor.shape, "float64").numpy(), axis=0)
        kept = ranks >= math.ceil(sparsity * len(tensor))
        return normal(0, std, tensor.shape, tensor.dtype) * kept

    return _filled(tensor, draw)
