"""Tangents, inverse and hyperbolic functions, and lengths and angles in the plane.

No rule squares an argument, which would overflow long before the derivative underflows.
"""

from typing import Any

import numpy as np

from gradatim.ir import Node
from gradatim.primitives.elementwise import (
    Elementwise,
    ElementwiseFormula,
    mul,
    neg,
    reciprocal,
    scale,
    shift,
    sub,
)
from gradatim.primitives.structural import full
from gradatim.primitives.transcendental import sech2, sqrt

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cosh",
    "hypot",
    "one_minus_square",
    "over_hypot",
    "over_squares",
    "sinh",
    "tan",
]


def _over_hypot(xp: Any, a: Any, b: Any) -> Any:
    """Return a / hypot(a, b), with its limit at infinity, and zero at the origin."""
    flat = abs(b) <= abs(a)
    large = abs(xp.where(flat, a, b))
    ratio = xp.where(flat, b, a) / xp.where(large <= 0, xp.ones_like(a), large)
    return xp.where(flat, xp.sign(a), ratio) / xp.sqrt(1 + ratio * ratio)


def _over_squares(xp: Any, a: Any, b: Any) -> Any:
    """Return a / (a² + b²), by Smith's method, with its limit at infinity."""
    flat = abs(b) <= abs(a)
    large, small = xp.where(flat, a, b), xp.where(flat, b, a)
    ratio = small / large
    result = xp.where(flat, xp.ones_like(a), ratio) / (large + small * ratio)
    return xp.where(xp.isinf(small) & xp.isinf(large), xp.zeros_like(a), result)


def _square(x: Node) -> Node:
    return mul(x, x)


def _is_complex(x: Node) -> bool:
    return x.dtype.kind == "c"


def _tan_slope(x: Node, y: Node) -> Node:
    # Far from the real axis tan is nearly ±i, and 1 + tan² cancels.
    return sech2(scale(x, 1j)) if _is_complex(x) else shift(_square(y), 1)


def _asin_slope(x: Node, y: Node) -> Node:
    return reciprocal(sqrt(one_minus_square(x)))


def _atan_slope(x: Node, y: Node) -> Node:
    if _is_complex(x):
        return reciprocal(one_minus_square(scale(x, 1j)))
    return over_squares(full(x.type, 1), x)


def _asinh_slope(x: Node, y: Node) -> Node:
    if _is_complex(x):
        return _asin_slope(scale(x, 1j), y)
    return reciprocal(hypot(x, full(x.type, 1)))


def _acosh_slope(x: Node, y: Node) -> Node:
    return mul(reciprocal(sqrt(shift(x, -1))), reciprocal(sqrt(shift(x, 1))))


# As a product this is accurate near ±1, but the product rule would cancel near zero.
one_minus_square = ElementwiseFormula(
    "one_minus_square", lambda xp, x: (1 - x) * (1 + x), lambda x, y: scale(x, -2)
)
over_hypot: Elementwise = ElementwiseFormula(
    "over_hypot",
    _over_hypot,
    lambda a, b, y: mul(_square(over_hypot(b, a)), reciprocal(hypot(a, b))),
    lambda a, b, y: neg(mul(mul(y, over_hypot(b, a)), reciprocal(hypot(a, b)))),
    kinds="f",
)
over_squares: Elementwise = ElementwiseFormula(
    "over_squares",
    _over_squares,
    lambda a, b, y: sub(_square(over_squares(b, a)), _square(y)),
    lambda a, b, y: scale(mul(y, over_squares(b, a)), -2),
    kinds="f",
)
hypot: Elementwise = Elementwise(
    "hypot",
    np.hypot,
    lambda a, b, y: over_hypot(a, b),
    lambda a, b, y: over_hypot(b, a),
    kinds="f",
    commutative=True,
)
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    lambda a, b, y: over_squares(b, a),
    lambda a, b, y: neg(over_squares(a, b)),
    kinds="f",
)
tan = Elementwise("tan", np.tan, _tan_slope)
asin = Elementwise("asin", np.arcsin, _asin_slope)
acos = Elementwise("acos", np.arccos, lambda x, y: neg(_asin_slope(x, y)))
atan = Elementwise("atan", np.arctan, _atan_slope)
sinh: Elementwise = Elementwise("sinh", np.sinh, lambda x, y: cosh(x))
cosh: Elementwise = Elementwise("cosh", np.cosh, lambda x, y: sinh(x))
asinh = Elementwise("asinh", np.arcsinh, _asinh_slope)
acosh = Elementwise("acosh", np.arccosh, _acosh_slope)
atanh = Elementwise("atanh", np.arctanh, lambda x, y: reciprocal(one_minus_square(x)))
