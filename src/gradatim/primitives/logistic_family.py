"""The logistic function and its integrals.

Every derivative is a polynomial in `logistic_slope` and `tanh_half`. Both keep their digits in
the tails and at zero, and in native code the whole family shares one exponential.
"""

from typing import Any

import numpy as np

from gradatim.ir import Array, Node
from gradatim.primitives.elementwise import Elementwise, mul, neg, scale, sub
from gradatim.primitives.logic import equal, isinf, logical_and, where
from gradatim.primitives.structural import full

__all__ = ["logaddexp", "logistic", "logistic_slope", "softplus", "tanh_half"]


def _logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _logistic_slope(x: Array) -> Any:
    return np.square(0.5 / np.cosh(0.5 * x))


def _softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _decay(xp: Any, x: Any) -> Any:
    # Either branch gives the whole function, so unlike with abs the derivatives hold at zero.
    return xp.exp(xp.where(x < 0, x, -x))


def _spell_logistic(xp: Any, x: Any) -> Any:
    decay = _decay(xp, x)
    return xp.where(x < 0, decay / (1 + decay), 1 / (1 + decay))


def _spell_logistic_slope(xp: Any, x: Any) -> Any:
    decay = _decay(xp, x)
    return decay / xp.square(1 + decay)


def _spell_softplus(xp: Any, x: Any) -> Any:
    tail = xp.log1p(_decay(xp, x))
    return xp.where(x < 0, tail, x + tail)


def _share(a: Node, b: Node) -> Node:
    """Return exp(a) / (exp(a) + exp(b)). Equal infinities share equally."""
    undefined = logical_and(equal(a, b), isinf(a))
    return logistic(where(undefined, full(a.type, 0), sub(a, b)))


logistic: Elementwise = Elementwise(
    "logistic", _logistic, lambda x, y: logistic_slope(x), kinds="f", spelling=_spell_logistic
)
logistic_slope: Elementwise = Elementwise(
    "logistic_slope",
    _logistic_slope,
    lambda x, y: mul(neg(tanh_half(x)), y),
    kinds="f",
    spelling=_spell_logistic_slope,
)
tanh_half: Elementwise = Elementwise(
    "tanh_half",
    lambda x: np.tanh(0.5 * x),
    lambda x, y: scale(logistic_slope(x), 2),
    kinds="f",
    spelling=lambda xp, x: xp.tanh(0.5 * x),
)
softplus = Elementwise(
    "softplus", _softplus, lambda x, y: logistic(x), kinds="f", spelling=_spell_softplus
)
logaddexp = Elementwise(
    "logaddexp", np.logaddexp, lambda a, b, y: _share(a, b), lambda a, b, y: _share(b, a), kinds="f"
)
