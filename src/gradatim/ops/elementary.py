"""Exponentials, logarithms and roots, beyond the plain ones."""

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ops.arithmetic import on_floats
from gradatim.ops.operands import aligned, binary, unary

__all__ = ["expm1", "log1p", "logaddexp"]


@unary
def expm1(x: Tensor, /) -> Tensor:
    """Return `exp(x) - 1`, accurately near zero."""
    return on_floats(p.expm1, x)


@unary
def log1p(x: Tensor, /) -> Tensor:
    """Return `log(1 + x)`, accurately near zero."""
    return on_floats(p.log1p, x)


@binary
def logaddexp(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, without overflow."""
    return emit(p.logaddexp, *aligned("logaddexp", x1, x2, inexact=True))
