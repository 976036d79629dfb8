"""NumPy's results at the edge values where JAX or PyTorch gives others.

Each function takes the place of a primitive's spelling, for some kinds of dtype.
"""

import math
from collections.abc import Callable
from typing import Any

from gradatim.ir import Node


def _harmless(xp: Any, divisor: Any, signed: bool) -> Any:
    """Put 1 for the divisors on which a processor may trap. They all leave no remainder."""
    traps = (divisor == 0) | (divisor == -1) if signed else divisor == 0
    return xp.where(traps, xp.ones_like(divisor), divisor)


def _integer_rules(signed: bool) -> dict[str, Callable[..., Any]]:
    def floor_divide(xp: Any, a: Any, b: Any) -> Any:
        quotient = xp.where(b == 0, b, xp.floor_divide(a, _harmless(xp, b, signed)))
        return xp.where(b == -1, -a, quotient) if signed else quotient

    return {
        "floor_divide_p": floor_divide,
        "remainder_p": lambda xp, a, b: xp.remainder(a, _harmless(xp, b, signed)),
        "fmod_p": lambda xp, a, b: xp.fmod(a, _harmless(xp, b, signed)),
    }


def _floor_divide(xp: Any, a: Any, b: Any) -> Any:
    floor = xp.copysign(xp.floor_divide(a, b), a / b)
    return xp.where(xp.isinf(a) | xp.isinf(b), a / b, floor)


def complex_pow(xp: Any, a: Any, b: Any) -> Any:
    # exp(b log a) is NaN at a = 0.
    power = xp.where((a == 0) & (xp.real(b) > 0), xp.zeros_like(a), xp.pow(a, b))
    return xp.where(b == 0, xp.ones_like(a), power)


def on_finite_matrices(xp: Any, rule: Callable[..., Any], a: Any, *others: Any) -> Any:
    """Give NaN for a matrix that isn't finite, on which a solver may raise or never end."""
    spoiled = xp.sum(~xp.isfinite(a), axis=(-2, -1)) > 0
    result = rule(xp.where(spoiled[..., None, None], 0, a), *others)

    def marked(x: Any) -> Any:
        return xp.where(spoiled[(..., *[None] * (x.ndim - spoiled.ndim))], math.nan, x)

    return tuple(map(marked, result)) if isinstance(result, tuple) else marked(result)


def whole_or_nan(xp: Any, matrices: Any, expected: Any = True) -> Any:
    """Give all NaN for a matrix that was `expected` to be finite and isn't: its solver failed."""
    failed = xp.sum(~xp.isfinite(matrices), axis=(-2, -1), keepdims=True) > 0
    return xp.where(failed & expected, math.nan, matrices)


_BY_KIND: dict[str, dict[str, Callable[..., Any]]] = {
    "i": _integer_rules(signed=True),
    "u": _integer_rules(signed=False),
    "f": {
        "floor_divide_p": _floor_divide,
        "remainder_p": lambda xp, a, b: xp.copysign(xp.remainder(a, b), b),
        "fmod_p": lambda xp, a, b: xp.fmod(a, b),
        "gammaln_p": lambda xp, x: xp.where(xp.isinf(x), x, xp.special.gammaln(x)),
    },
}


def correction_for(node: Node) -> Callable[..., Any] | None:
    """Return what computes `node` on an engine in place of its spelling, if anything must."""
    return _BY_KIND.get(node.dtype.kind, {}).get(node.op.name)
