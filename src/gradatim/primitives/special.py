"""Special functions, and the activations that are made of them.

Most take an `order`, and are that derivative of the function they are named for. The rule of each
is the next one, which a closed form gives with no cancellation and at the least cost.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type
from gradatim.ir.locks import cached_property
from gradatim.primitives import closed_forms
from gradatim.primitives.elementwise import (
    Elementwise,
    add,
    mul,
    neg,
    reciprocal,
    scale,
    shift,
    sub,
)
from gradatim.primitives.logic import less, where
from gradatim.primitives.removable import check_order
from gradatim.primitives.structural import full
from gradatim.primitives.transcendental import exp, log, log1p

__all__ = [
    "bessel_i",
    "bessel_j",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "gamma",
    "gammaln",
    "gelu",
    "logit",
    "ndtr",
    "ndtri",
    "over_power",
    "polygamma",
    "silu",
    "xlog1py",
    "xlogy",
]


class _NumPy:
    """NumPy as a namespace with `special`, which imports SciPy when it is first needed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @cached_property
    def special(self) -> Any:
        import scipy.special

        return scipy.special

    @staticmethod
    def clip(x: Array, low: float, high: float | None) -> Any:
        # Several times quicker than NumPy's own on small arrays.
        return np.maximum(x if high is None else np.minimum(x, high), low)


_NUMPY = _NumPy()
# The closed forms grow with the order, which may come from a file.
_HIGHEST_ORDER = 10_000


class _Special(Elementwise):
    """A real function. `formula` spells it in any namespace, and evaluates it in NumPy's."""

    def __init__(
        self, name: str, formula: Callable[..., Any], *partials: Callable[..., Node]
    ) -> None:
        function = functools.partial(formula, _NUMPY)
        super().__init__(name, function, *partials, kinds="f", spelling=formula)


class _Family(_Special):
    """Functions of one argument, numbered by `order`. By default each is the last one's slope."""

    def __init__(
        self, name: str, formula: Callable[..., Any], slope: Callable[..., Node] | None = None
    ) -> None:
        super().__init__(name, formula, slope or (lambda x, y, order: self(x, order=order + 1)))

    def result_type(self, x: Type, *, order: int) -> Type:
        check_order(self.name, order, _HIGHEST_ORDER)
        return super().result_type(x)


class _OverPower(_Special):
    """x / y ** order."""

    def result_type(self, x: Type, y: Type, *, order: int) -> Type:
        check_order(self.name, order, _HIGHEST_ORDER)
        return super().result_type(x, y)


def _named(name: str) -> Callable[..., Any]:
    return lambda xp, *args: getattr(xp.special, name)(*args)


def _bessel(kind: str) -> Callable[..., Any]:
    def formula(xp: Any, x: Any, order: int) -> Any:
        if order < 2:
            return getattr(xp.special, f"{kind}{order}")(x)
        return xp.astype(getattr(xp.special, f"{kind}v")(order, x), x.dtype)

    return formula


# Unlike the rules that are made of orders 0 and 1 alone, these don't divide by x.
def _slope_of_i(x: Node, y: Node, order: int) -> Node:
    above = bessel_i(x, order=order + 1)
    return scale(add(bessel_i(x, order=order - 1), above), 0.5) if order else above


def _slope_of_j(x: Node, y: Node, order: int) -> Node:
    above = bessel_j(x, order=order + 1)
    return scale(sub(bessel_j(x, order=order - 1), above), 0.5) if order else neg(above)


def _polygamma(xp: Any, x: Any, order: int) -> Any:
    if order == 0:
        return xp.special.digamma(x)
    if xp is not _NUMPY:
        return xp.special.polygamma(order, x)
    # Left of zero, SciPy's sums a term for each integer on the way, and those cancel.
    return closed_forms.polygamma(xp, x.astype(np.float64), order).astype(x.dtype)


def _slope_of_logit(x: Node, y: Node) -> Node:
    # Two forms of x (1 - x): the slope of the product cancels near ½, and the other near the ends.
    offset = shift(x, -0.5)
    square = mul(offset, offset)
    middle = less(square, full(x.type, 1 / 16))
    return reciprocal(where(middle, shift(neg(square), 0.25), mul(x, shift(neg(x), 1))))


logit = _Special("logit", _named("logit"), _slope_of_logit)
erf = _Family("erf", closed_forms.erf)
erfc = _Special("erfc", _named("erfc"), lambda x, y: neg(erf(x, order=1)))
erfinv = _Special(
    "erfinv", _named("erfinv"), lambda x, y: scale(exp(mul(y, y)), math.sqrt(math.pi) / 2)
)
ndtr = _Family("ndtr", closed_forms.ndtr)
ndtri = _Special(
    "ndtri", _named("ndtri"), lambda x, y: scale(exp(scale(mul(y, y), 0.5)), math.sqrt(2 * math.pi))
)
erfcx = _Family("erfcx", closed_forms.erfcx)
gelu = _Family("gelu", closed_forms.gelu)
silu = _Family("silu", closed_forms.silu)

polygamma = _Family("polygamma", _polygamma)
gammaln = _Special("gammaln", _named("gammaln"), lambda x, y: polygamma(x, order=0))
gamma = _Special("gamma", _named("gamma"), lambda x, y: mul(y, polygamma(x, order=0)))
bessel_i = _Family("bessel_i", _bessel("i"), _slope_of_i)
bessel_j = _Family("bessel_j", _bessel("j"), _slope_of_j)

#: These three are zero where x is, for any y but NaN, and so are their derivatives for y.
over_power: Elementwise = _OverPower(
    "over_power",
    closed_forms.over_power,
    lambda x, y, z, order: over_power(full(x.type, 1), y, order=order),
    lambda x, y, z, order: scale(over_power(x, y, order=order + 1), -order),
)
xlogy = _Special(
    "xlogy", _named("xlogy"), lambda x, y, z: log(y), lambda x, y, z: over_power(x, y, order=1)
)
xlog1py = _Special(
    "xlog1py",
    _named("xlog1py"),
    lambda x, y, z: log1p(y),
    lambda x, y, z: over_power(x, shift(y, 1), order=1),
)
