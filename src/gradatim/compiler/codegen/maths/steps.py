"""Functions with steps or kinks, on vectors. Each gives what NumPy does, exactly."""

import math

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.maths.vector_math import FORMATS


def sign(x: Value) -> Value:
    # What is left is NaN, or a zero that loses its sign as in NumPy.
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x + 0))


def _first_where(wins: Value, a: Value, b: Value) -> Value:
    return (wins | a.compare("uno", a) if a.is_float else wins).select(a, b)


def maximum(a: Value, b: Value) -> Value:
    return _first_where(a > b, a, b)


def minimum(a: Value, b: Value) -> Value:
    return _first_where(a < b, a, b)


def _nonzero(x: Value) -> Value:
    return x.compare("une" if x.is_float else "ne", 0)


def _harmless(b: Value) -> Value:
    """Return where an integer division by `b` can't trap: it is neither 0 nor -1."""
    return (b + 1).compare("ugt", 1)


def _truncated_quotient(a: Value, b: Value) -> Value:
    """Divide integers. Vectors have no such instruction, but doubles are exact for 32 bits."""
    if a.lanes == 1:
        return a.binary("sdiv", b)
    x, y = (n if n.bits == 32 else n.cast("trunc", "i32") for n in (a, b))
    # The one quotient of two such numbers that overflows, -2³¹ / -1, is never asked for.
    quotient = (x.cast("sitofp", "double") / y.cast("sitofp", "double")).cast("fptosi", "i32")
    if a.bits == 32:
        return quotient
    wide = x.cast("sext", "i64").compare("ne", a) | y.cast("sext", "i64").compare("ne", b)
    with a.builder.when(wide.any(), [quotient.cast("sext", "i64")]) as result:
        result[0] = a.binary("sdiv", b)
    return result[0]


def fmod(a: Value, b: Value) -> Value:
    if not a.is_float:
        b = _harmless(b).select(b, 1)
        return a - _truncated_quotient(a, b) * b
    quotient = (abs(a) / abs(b)).intrinsic("trunc")
    # The quotient may have been rounded up. Either way, the fused product leaves the exact rest.
    rest = (-quotient).intrinsic("fma", abs(b), abs(a))
    value = (rest < 0).select(rest + abs(b), rest).intrinsic("copysign", a)
    exact = (quotient < 2.0 ** FORMATS[a.element].mantissa) & (abs(b) < math.inf)
    with a.builder.when((~exact).any(), [value]) as result:
        result[0] = a.binary("frem", b)
    return result[0]


def _overshoots(rest: Value, b: Value) -> Value:
    """Return where the truncated quotient that left `rest` is above the floor."""
    return _nonzero(rest) & ((rest < 0) ^ (b < 0))


def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    rest = _overshoots(rest, b).select(rest + b, rest)
    return rest.intrinsic("copysign", b) if a.is_float else rest


def floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    excess = _overshoots(rest, b).select(a.like(1), 0)
    if not a.is_float:
        quotient = _truncated_quotient(a, _harmless(b).select(b, 1))
        return _harmless(b).select(quotient - excess, a * b)
    nearly = (a - rest) / b - excess
    whole = nearly.intrinsic("floor")
    whole = (nearly - whole > 0.5).select(whole + 1, whole).intrinsic("copysign", a / b)
    return ((abs(a) < math.inf) & (abs(b) < math.inf) & _nonzero(b)).select(whole, a / b)


def nextafter(a: Value, b: Value) -> Value:
    bits = a.as_integer()
    step = (bits + ((a < b) ^ (a < 0)).select(bits.like(1), -1)).as_float()
    step = _nonzero(a).select(step, bits.like(1).as_float().intrinsic("copysign", b))
    return a.compare("one", b).select(step, a.compare("uno", a).select(a, b))


def left_shift(a: Value, count: Value) -> Value:
    return count.compare("ult", a.bits).select(a.binary("shl", count), 0)


def right_shift(a: Value, count: Value) -> Value:
    return a.binary("ashr", count.compare("ult", a.bits).select(count, a.bits - 1))
