"""The error, gamma and Bessel functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import unary
from gradatim.ops.arguments import real_floats
from gradatim.ops.comparison import where
from gradatim.ops.elementary import log, log1p
from gradatim.ops.evenness import even, hypergeometric
from gradatim.ops.operands import Operand, cast

__all__ = [
    "digamma",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "gamma",
    "gammaln",
    "i0",
    "i1",
    "iv",
    "j0",
    "j1",
    "jv",
    "log_ndtr",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
]


@unary
def erf(z: Tensor, /) -> Tensor:
    """Return the error function of `z`."""
    return emit(p.erf, real_floats("erf", z), order=0)


@unary
def erfc(x: Tensor, /) -> Tensor:
    """Return `1 - erf(x)`, accurately for large `x`."""
    return emit(p.erfc, real_floats("erfc", x))


@unary
def erfcx(x: Tensor, /) -> Tensor:
    """Return `exp(x * x) * erfc(x)`, which doesn't underflow for large `x`."""
    x = real_floats("erfcx", x)
    # Its derivatives cancel a few digits, more than single precision can spare.
    return cast(emit(p.erfcx, cast(x, dtypes.float64), order=0), x.dtype)


@unary
def erfinv(y: Tensor, /) -> Tensor:
    """Return the inverse of the error function."""
    return emit(p.erfinv, real_floats("erfinv", y))


@unary
def ndtr(x: Tensor, /) -> Tensor:
    """Return the probability that a standard normal variable is below `x`."""
    return emit(p.ndtr, real_floats("ndtr", x), order=0)


@unary
def log_ndtr(x: Tensor, /) -> Tensor:
    """Return `log(ndtr(x))`, accurately in both tails."""
    x = real_floats("log_ndtr", x)
    left = log(erfcx(x * -math.sqrt(0.5)) * 0.5) - x * 0.5 * x
    return where(x < -1, left, log1p(-ndtr(-x)))


@unary
def ndtri(y: Tensor, /) -> Tensor:
    """Return the inverse of `ndtr`."""
    return emit(p.ndtri, real_floats("ndtri", y))


@unary
def gamma(z: Tensor, /) -> Tensor:
    """Return the gamma function of `z`."""
    return emit(p.gamma, real_floats("gamma", z))


@unary
def gammaln(x: Tensor, /) -> Tensor:
    """Return the logarithm of the magnitude of the gamma function."""
    return emit(p.gammaln, real_floats("gammaln", x))


@unary
def digamma(z: Tensor, /) -> Tensor:
    """Return the derivative of `gammaln`."""
    return emit(p.polygamma, real_floats("digamma", z), order=0)


psi = digamma


@even(hypergeometric(1, 1 / 4))
@unary
def i0(x: Tensor, /) -> Tensor:
    """Return the modified Bessel function of the first kind, of order 0."""
    return emit(p.bessel_i, real_floats("i0", x), order=0)


@unary
def i1(x: Tensor, /) -> Tensor:
    """Return the modified Bessel function of the first kind, of order 1."""
    return emit(p.bessel_i, real_floats("i1", x), order=1)


@even(hypergeometric(1, -1 / 4))
@unary
def j0(x: Tensor, /) -> Tensor:
    """Return the Bessel function of the first kind, of order 0."""
    return emit(p.bessel_j, real_floats("j0", x), order=0)


@unary
def j1(x: Tensor, /) -> Tensor:
    """Return the Bessel function of the first kind, of order 1."""
    return emit(p.bessel_j, real_floats("j1", x), order=1)


@operator
def _polygamma(order: int, x: Tensor) -> Tensor:
    if order < 0:
        raise ValueError(f"polygamma: the order must not be negative, got {order}.")
    return emit(p.polygamma, real_floats("polygamma", x), order=order)


@operator
def _iv(order: int, x: Tensor) -> Tensor:
    return emit(p.bessel_i, real_floats("iv", x), order=abs(order))


@operator
def _jv(order: int, x: Tensor) -> Tensor:
    value = emit(p.bessel_j, real_floats("jv", x), order=abs(order))
    return -value if order < 0 and order % 2 else value


def _of_orders(function: Callable[[int, Tensor], Tensor], orders: Any, x: Operand) -> Tensor:
    """Apply `function` for one integer, or for an array of them that broadcasts with `x`."""
    # Floats hold an integer of any size, and each order that is not refused exactly.
    orders, x = np.asarray(orders).astype(np.float64), as_tensor(x)
    if not np.all(np.isfinite(orders) & (orders == np.round(orders))):
        name = function.__name__.lstrip("_")
        raise ValueError(f"{name}: the order must be a whole number, got {orders}.")
    first, *others = map(int, np.unique(orders) if orders.size else [0])
    result = function(first, x)
    if not others and orders.ndim:
        # The result has to broadcast with the orders, even if they are all the same.
        others = [first]
    for order in others:
        result = where(orders == order, function(order, x), result)
    return result


def polygamma(n: Any, x: Operand) -> Tensor:
    """Return the `n`-th derivative of `digamma`. `n` holds whole numbers, and is a constant."""
    return _of_orders(_polygamma, n, x)


def iv(v: Any, z: Operand, /) -> Tensor:
    """Return the modified Bessel function of the first kind, of the constant whole order `v`."""
    return _of_orders(_iv, v, z)


def jv(v: Any, z: Operand, /) -> Tensor:
    """Return the Bessel function of the first kind, of the constant whole order `v`."""
    return _of_orders(_jv, v, z)
