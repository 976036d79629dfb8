"""Powers, exponentials and trigonometry. Each rule stays accurate in the tails."""

from typing import Any

import numpy as np

from gradatim.ir import Array, Node
from gradatim.primitives.elementwise import (
    NUMBERS,
    Elementwise,
    equals,
    logical_and,
    mul,
    neg,
    reciprocal,
    scale,
    shift,
    where,
)
from gradatim.primitives.structural import full, uniform_value

__all__ = ["cos", "exp", "expm1", "log", "log1p", "pow_", "sech2", "sin", "sqrt", "tanh"]


def _sech2(x: Array) -> Any:
    # The reciprocal comes first, or the square would overflow before the result underflows.
    return np.square(np.reciprocal(np.cosh(x)))


def _spell_sech2(xp: Any, x: Any) -> Any:
    # Either branch is the whole function, so unlike with abs its derivatives hold at zero too.
    decay = xp.exp(xp.where(xp.real(x) < 0, x, -x))
    return xp.square(2 * decay / (1 + xp.square(decay)))


def _over_base(a: Node, b: Node, y: Node) -> Node:
    # A power of zero is constant, where b * a ** (b - 1) would be 0 * inf. If b can vary, the
    # formula must stay as it is wherever it is finite, for the sake of the mixed derivative.
    constant = equals(b, 0)
    if uniform_value(b) is None:
        constant = logical_and(constant, equals(a, 0))
    return mul(b, pow_(a, where(constant, b, shift(b, -1))))


def _over_exponent(a: Node, b: Node, y: Node) -> Node:
    # 0 ** b is constant for positive b.
    return mul(y, log(where(equals(a, 0), full(a.type, 1), a)))


exp: Elementwise = Elementwise("exp", np.exp, lambda x, y: y)
log: Elementwise = Elementwise("log", np.log, lambda x, y: reciprocal(x))
expm1: Elementwise = Elementwise("expm1", np.expm1, lambda x, y: exp(x))
log1p: Elementwise = Elementwise("log1p", np.log1p, lambda x, y: reciprocal(shift(x, 1)))
sqrt: Elementwise = Elementwise("sqrt", np.sqrt, lambda x, y: scale(reciprocal(y), 0.5))
sin: Elementwise = Elementwise("sin", np.sin, lambda x, y: cos(x))
cos: Elementwise = Elementwise("cos", np.cos, lambda x, y: neg(sin(x)))
# 1 - tanh² would lose every digit in the tails.
tanh: Elementwise = Elementwise("tanh", np.tanh, lambda x, y: sech2(x))
sech2: Elementwise = Elementwise(
    "sech2", _sech2, lambda x, y: mul(scale(tanh(x), -2), y), spelling=_spell_sech2
)
pow_: Elementwise = Elementwise("pow", np.power, _over_base, _over_exponent, kinds=NUMBERS)
