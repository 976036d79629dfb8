"""Arithmetic as ONNX operators, written around the faults of onnxruntime's kernels and optimiser.

Each rule takes the writer, the node and the names of its arguments. Integers come as int64.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from gradatim import primitives as p
from gradatim.export.writer import INDEX, Writer
from gradatim.ir import BOOL, Node
from gradatim.primitives.closed_forms import whole_power

# π in parts. All but the last have 25 bits, so their products with half-integers are exact.
_PI_PARTS = (
    3.1415926218032837,
    3.1786509424591713e-08,
    1.2246467864107189e-16,
    1.27366343270219e-24,
)
_MOST_HALF_TURNS = 2.0**26
_LEAST_EXPONENT = -1075 * math.log(2)
_NO_NEGATIVE_POWERS = "pow: integers have no negative powers. Use floats."


def _is_dropped(node: Node, identity: float) -> bool:
    """Whether the optimiser would drop the operation. It looks at a constant in float32."""
    values = [value for arg in node.args if (value := p.uniform_value(arg)) is not None]
    with np.errstate(over="ignore"):
        return node.type.inexact and any(np.float32(value) == identity for value in values)


def add(w: Writer, node: Node, a: str, b: str) -> str:
    return w("Sum" if _is_dropped(node, 0) else "Add", a, b)


def sub(w: Writer, node: Node, a: str, b: str) -> str:
    return w("Sum", a, w("Neg", b)) if _is_dropped(node, 0) else w("Sub", a, b)


def mul(w: Writer, node: Node, a: str, b: str) -> str:
    return w("Mul", w("Neg", a), w("Neg", b)) if _is_dropped(node, 1) else w("Mul", a, b)


def div(w: Writer, node: Node, a: str, b: str) -> str:
    # 1 / x is safe as it is, and common.
    dropped = _is_dropped(node, 1) and p.uniform_value(node.args[1]) is not None
    return w("Div", w("Neg", a), w("Neg", b)) if dropped else w("Div", a, b)


def sign(w: Writer, node: Node, x: str) -> str:
    return w("Where", w("IsNaN", x), x, w("Sign", x)) if node.type.inexact else w("Sign", x)


def sqrt(w: Writer, node: Node, x: str) -> str:
    if node.dtype == np.float64:
        return w("Sqrt", x)
    # onnxruntime 1.20 gives NaN for ∞.
    return w("Where", w("Equal", x, w.constant(math.inf, node.dtype)), x, w("Sqrt", x))


def exp(w: Writer, node: Node, x: str) -> str:
    if node.dtype != np.float64:
        return w("Exp", x)
    # onnxruntime 1.20 never gives less than 5e-309, whose logarithm isn't -∞.
    vanishes = w("Less", x, w.constant(_LEAST_EXPONENT, node.dtype))
    return w("Where", vanishes, w.constant(0, node.dtype), w("Exp", x))


def sin(w: Writer, node: Node, x: str) -> str:
    return _wave(w, node, x, cosine=False) if node.dtype == np.float64 else w("Sin", x)


def cos(w: Writer, node: Node, x: str) -> str:
    return _wave(w, node, x, cosine=True) if node.dtype == np.float64 else w("Cos", x)


def _wave(w: Writer, node: Node, x: str, cosine: bool) -> str:
    """Return a sine or cosine as ± the sine of the distance to its nearest zero (Cody and Waite).

    onnxruntime 1.20 has no float64 Cos, and in 1.32 both lose all their digits next to their zeros.
    """
    number = functools.partial(w.constant, dtype=node.dtype)
    half_turns = w("Mul", x, number(1 / math.pi))
    whole = w("Ceil" if cosine else "Round", half_turns)
    zero = w("Sub", whole, number(0.5)) if cosine else whole
    rest = x
    for part in _PI_PARTS:
        rest = w("Sub", rest, w("Mul", zero, number(part)))
    half = w("Mul", whole, number(0.5))
    parity = w("Add", w("Mul", w("Sub", w("Floor", half), half), number(4)), number(1))
    # Further out, cos x = 1 - 2 sin²(x / 2). Choosing the angle first takes one sine for both.
    far = w("GreaterOrEqual", w("Abs", whole), number(_MOST_HALF_TURNS))
    if not cosine:
        # The subtractions would lose the sign of a zero.
        plain = w("Or", far, w("Equal", whole, number(0)))
        return w(
            "Sin", w("Where", w("Xor", plain, w.constant(True, BOOL)), w("Mul", rest, parity), x)
        )
    sine = w("Sin", w("Where", far, w("Mul", x, number(0.5)), w("Mul", rest, parity)))
    return w("Where", far, w("Sub", number(1), w("Mul", w("Add", sine, sine), sine)), sine)


def pow(w: Writer, node: Node, a: str, b: str) -> str:
    if node.type.inexact:
        return w("Pow", a, b)
    # onnxruntime's Pow rounds integers to float64, so this squares and multiplies.
    times, one = functools.partial(w, "Mul"), w.constant(1)
    if (exponent := p.uniform_value(node.args[1])) is not None and exponent > 0:
        return whole_power(a, exponent, times)
    result = one
    if node.dtype.kind == "i":
        # A model can fail only by an index out of range, and the message then names the node.
        negative = w.cast(w("Less", b, w.constant(0)), BOOL, INDEX)
        result = w("Gather", w.constant([1]), negative, note=_NO_NEGATIVE_POWERS)
    for bit in range(np.iinfo(node.dtype).max.bit_length()):
        mask = w.constant(np.uint64(2**bit).astype(INDEX))
        clear = w("Equal", w("BitwiseAnd", b, mask), w.constant(0))
        result, a = times(result, w("Where", clear, one, a)), times(a, a)
    return result


def divide_integers(w: Writer, node: Node, a: str, b: str) -> tuple[str, str]:
    """Return the floor of the quotient, and the remainder."""
    # The processor would end the process for a divisor of 0, and for the least integer over -1.
    traps = w("Or", *[w("Equal", b, w.constant(n)) for n in (0, -1)])
    divisor = w("Where", traps, w.constant(1), b)
    truncated, rest = w("Div", a, divisor), w("Mod", a, divisor)
    rounded_up = w("Not", w("Equal", w("Add", w("Mul", truncated, divisor), rest), a))
    floor = w("Sub", truncated, w.cast(rounded_up, BOOL, INDEX))
    return w("Where", traps, w("Mul", a, b), floor), rest
