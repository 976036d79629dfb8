"""Sums of exponentials: `logsumexp` and `softmax`."""

import math
from typing import Any, NamedTuple

from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ops.arithmetic import abs
from gradatim.ops.axes import Axes, count, normal_axes
from gradatim.ops.comparison import isfinite, where
from gradatim.ops.elementary import exp, log, log1p
from gradatim.ops.operands import aligned, as_operands, cast, floats
from gradatim.ops.reduction import max, sum
from gradatim.ops.rounding import rint

__all__ = ["log_softmax", "logsumexp", "softmax"]


class _Shifted(NamedTuple):
    """Entries less the largest, which varies with them: any shift gives the same function.

    An entry that dominates is then a constant zero, so no derivative has to take its share from 1.
    """

    entries: Tensor
    #: What was taken from each.
    shift: Tensor
    #: Complex entries are compared by their real parts.
    largest: Tensor
    #: Where an entry is above all the others.
    alone: Tensor
    #: One where no entry is, and otherwise zero.
    tied: Tensor

    def excess(self, terms: Tensor, axis: Axes) -> Tensor:
        """Return the sum of `terms`, less the term that dominates or, in a tie, less one."""
        return sum(where(self.alone, 0, terms), axis, keepdims=True) - self.tied


def _shifted(x: Tensor, axis: Axes) -> _Shifted:
    shift = largest = max(x.real, axis, keepdims=True)
    leads = x.real == largest
    single = (sum(cast(leads, largest.dtype), axis, keepdims=True) == 1) & (largest > -math.inf)
    alone = leads & single
    if x.dtype.kind == "c":
        shift = where(single, sum(where(alone, x, 0), axis, keepdims=True), largest)
    return _Shifted(where(alone, 0, x - shift), shift, largest, alone, cast(~single, x.dtype))


@operator
def softmax(x: Tensor, axis: Axes = None) -> Tensor:
    """Return `exp(x)`, scaled to add up to one over `axis`, or over all entries."""
    x = floats(x)
    if count("softmax", x, axis) == 0:
        return x
    terms = exp(_shifted(x, axis).entries)
    return terms / sum(terms, axis, keepdims=True)


@operator
def log_softmax(x: Tensor, axis: Axes = None) -> Tensor:
    """Return `log(softmax(x, axis))`, accurately where that is tiny or near one."""
    x = floats(x)
    if count("log_softmax", x, axis) == 0:
        return x
    shifted = _shifted(x, axis)
    return shifted.entries - log1p(shifted.excess(exp(shifted.entries), axis))


def _plain_sum(a: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
    shifted = _shifted(a, axis)
    largest = shifted.largest
    rest = log1p(shifted.excess(exp(shifted.entries), axis))
    result = where(abs(largest) == math.inf, shifted.shift, shifted.shift + rest)
    return result, cast(largest > -math.inf, a.dtype)


def _weighted_sum(a: Tensor, b: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
    # With the weights' present sizes in the exponents, the largest term leads. A weight of zero
    # leads nothing, but it still has a derivative.
    absent = b == 0
    size = where(absent, 1, abs(b)).detach()
    exponents = a + log(size)
    shifted = _shifted(where(absent, -math.inf, exponents), axis)
    infinite = abs(shifted.largest) == math.inf
    shift = where(infinite, 0, shifted.shift)
    powers = exp(where(shifted.alone & ~infinite, 0, exponents - shift))
    terms = where(absent & ~isfinite(powers), 0, b / size * powers)
    terms = where(infinite & (shifted.largest > 0) & (exponents.real < math.inf), 0, terms)
    total = sum(terms, axis, keepdims=True)
    lead = sum(where(shifted.alone, terms, 0), axis, keepdims=True) + shifted.tied
    ratio = shifted.excess(terms, axis) / lead
    near = (abs(ratio) < 0.5) & ~infinite
    sign = cast(total.real > 0, a.dtype) - cast(total.real < 0, a.dtype)
    if a.dtype.kind != "c":
        lead, total = abs(lead), abs(total)
    return shift + where(near, log(lead) + log1p(ratio), log(total)), sign


def _principal(logarithm: Tensor, return_sign: bool) -> Any:
    """Return a complex logarithm with its angle between -π and π, or its two parts."""
    if return_sign:
        return logarithm.real, where(logarithm.real == -math.inf, 0, exp(1j * logarithm.imag))
    return logarithm - 2j * math.pi * rint(logarithm.imag.detach() / (2 * math.pi))


@operator
def logsumexp(
    a: Tensor,
    axis: Axes = None,
    b: Tensor | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """Return `log(sum(b * exp(a), axis))`, without overflow.

    With `return_sign`, return the logarithm of the sum's magnitude, and its sign.
    """
    if b is None:
        a = floats(a)
    else:
        a, b = aligned("logsumexp", *as_operands(a, b), inexact=True)
    if count("logsumexp", a, axis) == 0:
        sign = sum(a, axis, keepdims=True).detach()
        result = sign - math.inf
    else:
        result, sign = _plain_sum(a, axis) if b is None else _weighted_sum(a, b, axis)
    if not keepdims:
        axes = normal_axes("logsumexp", axis, a.ndim)
        result, sign = result.squeeze(axes), sign.squeeze(axes)
    if a.dtype.kind == "c":
        return _principal(result, return_sign)
    if return_sign:
        return result, where(result == result, sign, result).detach()
    return result if b is None else where(sign < 0, result * math.nan, result)
