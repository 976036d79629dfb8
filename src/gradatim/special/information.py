"""The logistic function and its inverse, and the terms of entropies."""

import math

import numpy as np

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import binary, unary
from gradatim.ops.arguments import aligned_floats, real_floats
from gradatim.ops.comparison import where
from gradatim.ops.elementary import log

__all__ = ["entr", "expit", "log_expit", "logit", "rel_entr", "xlog1py", "xlogy"]


@unary
def expit(x: Tensor, /) -> Tensor:
    """Return the logistic function, `1 / (1 + exp(-x))`."""
    return emit(p.logistic, real_floats("expit", x))


@unary
def log_expit(x: Tensor, /) -> Tensor:
    """Return `log(expit(x))`, accurately in both tails."""
    return -emit(p.softplus, -real_floats("log_expit", x))


@unary
def logit(x: Tensor, /) -> Tensor:
    """Return `log(x / (1 - x))`, the inverse of `expit`."""
    return emit(p.logit, real_floats("logit", x))


@binary
def xlogy(x: Tensor, y: Tensor, /) -> Tensor:
    """Return `x * log(y)`, which is zero where `x` is."""
    return emit(p.xlogy, *aligned_floats("xlogy", x, y))


@binary
def xlog1py(x: Tensor, y: Tensor, /) -> Tensor:
    """Return `x * log1p(y)`, which is zero where `x` is."""
    return emit(p.xlog1py, *aligned_floats("xlog1py", x, y))


@unary
def entr(x: Tensor, /) -> Tensor:
    """Return `-x * log(x)`: zero at zero, and minus infinity below it."""
    x = real_floats("entr", x)
    return where(x < 0, -math.inf, 0 - xlogy(x, x))


@binary
def rel_entr(x: Tensor, y: Tensor, /) -> Tensor:
    """Return `x * log(x / y)`: zero where `x` is, and infinity outside its domain."""
    x, y = aligned_floats("rel_entr", x, y)
    ratio, limits = x / y, np.finfo(x.dtype)
    near = (ratio > 0.5) & (ratio < 2)
    representable = (ratio > float(limits.tiny)) & (ratio < math.inf)
    apart = where(x == 0, xlogy(x, x) - xlogy(x, y), x * (log(x) - log(y)))
    # The ratio's own derivatives for y overflow long before those of the result do.
    far = where(representable, xlogy(x, x / y.detach()) - xlogy(x, y / y.detach()), apart)
    value = where(near, xlog1py(x, (x - y) / y), far)
    return where(((x < 0) | (y < 0)) & (x == x) & (y == y), math.inf, value)
