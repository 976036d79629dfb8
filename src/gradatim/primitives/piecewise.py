"""Elementwise functions with steps or kinks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim.ir import Array, Node, Type
from gradatim.primitives.base import Tangents
from gradatim.primitives.elementwise import (
    REALS,
    Elementwise,
    PiecewiseConstant,
    div,
    mul,
    neg,
    reciprocal,
    scale,
    sub,
    total,
)
from gradatim.primitives.logic import equal, equals, less, where
from gradatim.primitives.structural import full
from gradatim.primitives.transcendental import sqrt

__all__ = [
    "Extremum",
    "abs_",
    "at_least",
    "at_most",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "floor",
    "floor_divide",
    "fmod",
    "maximum",
    "minimum",
    "nextafter",
    "power_of_two",
    "remainder",
    "root",
    "round_",
    "sign",
    "trunc",
]


class Extremum(Elementwise):
    """The larger or the smaller argument. Like `where`, its rule selects and never multiplies.

    A tie is shared equally if it is `commutative`, and otherwise goes to the first argument.
    """

    def __init__(self, name: str, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(name, function, kinds="biuf", **options)
        self.differentiable = True

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (a, b), (da, db) = node.args, tangents
        zero = full(node.type, 0)
        first_loses, second_loses = less(a, b), less(b, a)
        if self.function is np.minimum:
            first_loses, second_loses = second_loses, first_loses
        if not self.commutative:
            return where(first_loses, db or zero, da or zero)
        share = where(equal(a, b), full(node.type, 0.5), full(node.type, 1))
        pairs = ((first_loses, da), (second_loses, db))
        return total(t and where(loses, zero, mul(share, t)) for loses, t in pairs)


class FloorDivide(PiecewiseConstant):
    def evaluator(self, a: Type, b: Type) -> Callable[..., Array]:
        return _floor_divide_floats if a.inexact else self.function


def _floor_divide_floats(a: Array, b: Array) -> Array:
    # The Array API's rule for infinities, where NumPy follows Python's.
    return np.where(np.isinf(a) | np.isinf(b), a / b, np.floor_divide(a, b))


def _one(a: Node, b: Node, y: Node) -> Node:
    return full(a.type, 1)


def _zero(a: Node, b: Node, y: Node) -> Node:
    return full(a.type, 0)


def _over_fmod_divisor(a: Node, b: Node, y: Node) -> Node:
    # The truncated quotient: a - y is a whole multiple of b.
    return neg(round_(div(sub(a, y), b)))


def _spell_fmod(xp: Any, a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        # The least integer has no magnitude.
        rest = xp.remainder(a, b)
        return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)
    magnitude = xp.remainder(xp.where(a < 0, -a, a), xp.abs(b))
    return xp.where(a == 0, a - magnitude, xp.where(a < 0, -magnitude, magnitude))


def _slope_of_root(x: Node, y: Node) -> Node:
    # At zero, the plain square root is the zero wanted here, and has no finite derivative.
    plain = sqrt(x)
    return where(equals(x, 0), plain, scale(reciprocal(plain), 0.5))


maximum = Extremum("maximum", np.maximum, commutative=True)
minimum = Extremum("minimum", np.minimum, commutative=True)
at_least = Extremum("at_least", np.maximum, spelling=lambda xp, x, low: xp.clip(x, low, None))
at_most = Extremum("at_most", np.minimum, spelling=lambda xp, x, high: xp.clip(x, None, high))
#: The square root of a sum of squares. At zero, where that has a kink, its first derivative is
#: zero and the higher ones are NaN: zeros would give its square a wrong curvature.
root = Elementwise("root", np.sqrt, _slope_of_root, kinds="f", spelling=lambda xp, x: xp.sqrt(x))

sign = PiecewiseConstant("sign", np.sign, kinds=REALS)
abs_ = Elementwise("abs", np.abs, lambda x, y: sign(x), kinds=REALS)
floor = PiecewiseConstant("floor", np.floor, kinds="f")
ceil = PiecewiseConstant("ceil", np.ceil, kinds="f")
trunc = PiecewiseConstant("trunc", np.trunc, kinds="f")
round_ = PiecewiseConstant("round", np.rint, kinds="fc")
#: For whole exponents, at some of which NumPy's exp2 is not exact.
power_of_two = PiecewiseConstant(
    "power_of_two",
    lambda n: np.ldexp(n.dtype.type(1), n.astype(np.int32)),
    kinds="f",
    spelling=lambda xp, n: xp.pow(xp.full_like(n, 2), n),
)
floor_divide = FloorDivide("floor_divide", np.floor_divide, kinds=REALS)
remainder = Elementwise(
    "remainder", np.remainder, _one, lambda a, b, y: neg(floor_divide(a, b)), kinds=REALS
)
fmod = Elementwise("fmod", np.fmod, _one, _over_fmod_divisor, kinds=REALS, spelling=_spell_fmod)
nextafter = Elementwise("nextafter", np.nextafter, _one, _zero, kinds="f")

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, kinds="biu", commutative=True)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, kinds="biu", commutative=True)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, kinds="biu", commutative=True)
bitwise_invert = Elementwise("bitwise_invert", np.invert, kinds="biu")
bitwise_left_shift = Elementwise("bitwise_left_shift", np.left_shift, kinds="iu")
bitwise_right_shift = Elementwise("bitwise_right_shift", np.right_shift, kinds="iu")
