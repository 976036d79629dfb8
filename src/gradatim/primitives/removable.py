"""Functions whose usual rules give 0 / 0 or 0 * inf where the function is smooth.

Each belongs to a family, numbered by `order`, that holds all its derivatives.
"""

import math
from typing import Any

import numpy as np

from gradatim.ir import Node, Type
from gradatim.primitives.elementwise import (
    NUMBERS,
    Elementwise,
    ElementwiseFormula,
    add,
    mul,
    scale,
    shift,
)
from gradatim.primitives.logic import equals, logical_and, where
from gradatim.primitives.structural import full, uniform_value
from gradatim.primitives.transcendental import log

__all__ = ["hyp0f1_at_zero", "pow_", "power_term", "sinc"]

# π to a higher power overflows.
_HIGHEST_ORDER = 600


def check_order(name: str, order: int, highest: int) -> None:
    if not 0 <= order <= highest:
        raise ValueError(f"{name}: the order must be from 0 to {highest}, got {order}.")


class Family(ElementwiseFormula):
    def result_type(self, *types: Type, order: int) -> Type:
        check_order(self.name, order, _HIGHEST_ORDER)
        return super().result_type(*types)


def _sinc(xp: Any, x: Any, *, order: int) -> Any:
    """Return a derivative of sinc.

    With u = πx, those of f = sin(u) / u obey u fₙ + n fₙ₋₁ = sin⁽ⁿ⁾(u). That is stable upward
    for large u, and downward, from any start, for small u.
    """
    # Taking out whole half-turns first keeps the zeros exact, and large angles accurate.
    turns = xp.round(xp.real(x))
    parity = 1 - 4 * abs(0.5 * turns - xp.round(0.5 * turns))
    angle, u = math.pi * (x - turns), math.pi * x
    sine, cosine = parity * xp.sin(angle), parity * xp.cos(angle)
    waves = (sine, cosine, -sine, -cosine)
    upward = sine / u
    for n in range(1, order + 1):
        upward = (waves[n % 4] - n * upward) / u
    reach, start, error = max(order, 0.5), order, 1.0
    while error > 1e-17:
        start += 1
        error *= reach / start
    downward = zero = xp.zeros_like(x)
    for n in range(start, order, -1):
        downward = (waves[n % 4] - u * downward) * (1 / n)
    result = xp.where(abs(u) < reach, downward, upward) * math.pi**order
    return xp.where(xp.isinf(x), zero, result)


def _power_term(xp: Any, c: Any, a: Any, b: Any, *, order: int) -> Any:
    """Return c aᵇ log(a)ⁿ, for n = `order`, with its limit where one factor is zero."""
    term = power = xp.pow(a, b)
    zero = xp.zeros_like(a)
    if order:
        logarithm = xp.log(xp.where(abs(power) <= 0, xp.ones_like(a), a))
        for _ in range(order):
            term = term * logarithm
    return c * xp.where((abs(c) <= 0) & ~xp.isfinite(term), zero, term)


class PowerTerm(Family):
    def simplify(self, type: Type, c: Node, a: Node, b: Node, *, order: int) -> Node | None:
        if uniform_value(c) == 0:
            return c
        base = uniform_value(a)
        if not uniform_value(c) or (order and not (base and np.isfinite(base))):
            return super().simplify(type, c, a, b, order=order)
        for _ in range(order):
            c = mul(c, log(a))
        return mul(c, pow_(a, b))


def _over_base(c: Node, a: Node, b: Node, y: Node, *, order: int = 0) -> Node:
    lowered = shift(b, -1)
    from_power = power_term(mul(c, b), a, lowered, order=order)
    if not order:
        return from_power
    return add(from_power, power_term(scale(c, order), a, lowered, order=order - 1))


def _over_exponent(a: Node, b: Node, y: Node) -> Node:
    # 0 ** b jumps at zero, where PyTorch takes the slope on the right.
    jump = logical_and(equals(a, 0), equals(b, 0))
    return power_term(where(jump, full(a.type, 0), full(a.type, 1)), a, b, order=1)


sinc: Elementwise = Family("sinc", _sinc, lambda x, y, order: sinc(x, order=order + 1))
#: The hypergeometric function 0F1(; order / 2; z), whose value and derivatives hold at z = 0 alone.
#: With z a multiple of r², it is cos r, sin(r) / r, J0(r) and their hyperbolic relatives.
hyp0f1_at_zero: Elementwise = Family(
    "hyp0f1_at_zero",
    lambda xp, z, order: xp.ones_like(z),
    lambda z, y, order: scale(hyp0f1_at_zero(z, order=order + 2), 2 / max(order, 1)),
)
power_term: Elementwise = PowerTerm(
    "power_term",
    _power_term,
    lambda c, a, b, y, order: power_term(full(a.type, 1), a, b, order=order),
    _over_base,
    lambda c, a, b, y, order: power_term(c, a, b, order=order + 1),
)
pow_: Elementwise = Elementwise(
    "pow",
    np.power,
    lambda a, b, y: _over_base(full(a.type, 1), a, b, y),
    _over_exponent,
    kinds=NUMBERS,
)
