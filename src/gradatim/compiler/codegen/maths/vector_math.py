"""Elementary functions on vectors, within 4 ulps. LLVM's own would call libm once for each lane.

Each polynomial is a Chebyshev fit (mpmath's `chebyfit`) of the expression named beside it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Value


class _Format(NamedTuple):
    mantissa: int
    bias: int
    #: exp is zero below the first, and infinite above the second.
    exp_range: tuple[float, float]
    #: Constants in parts. All but the last have few bits, so products with them are exact.
    ln2: Sequence[float]
    half_pi: Sequence[float]
    #: (expm1(r) - r) / r², for |r| ≤ ln 2 / 2.
    exp: Sequence[float]
    #: (sin(r) / r - 1) / r² and (cos(r) - 1 + r² / 2) / r⁴, in r², for |r| ≤ π / 4.
    sin: Sequence[float]
    cos: Sequence[float]
    #: (2 atanh(s) / s - 2) / s², in s², for |s| ≤ (√2 - 1) / (√2 + 1).
    log: Sequence[float]


# fmt: off
FORMATS = {
    "double": _Format(
        52, 1023, (-750.0, 710.0),
        ln2=(0.6931471805592082, 7.371002565167799e-13),
        half_pi=(1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21,
                 8.4784276603689e-32),
        exp=(0.5000000000000001, 0.16666666666666669, 0.041666666666623824, 0.008333333333330039,
             0.0013888888917367081, 0.00019841269863171557, 2.4801521057868204e-05,
             2.7557268276905696e-06, 2.7620201591031547e-07, 2.5100472505694996e-08),
        sin=(-0.16666666666666666, 0.0083333333333307, -0.00019841269836385435,
             2.7557315910939e-06, -2.5051092308431318e-08, 1.5915309183057952e-10),
        cos=(0.041666666666666664, -0.0013888888888887241, 2.480158729853226e-05,
             -2.7557317151858866e-07, 2.0876121534608454e-09, -1.1380868171449914e-11),
        log=(0.666666666666667, 0.3999999999989889, 0.28571428626253836, 0.22222211089379496,
             0.1818289243253687, 0.15331611722055008, 0.14617807153417325),
    ),
    "float": _Format(
        23, 127, (-108.0, 89.0),
        ln2=(0.693145751953125, 1.4286068203094173e-06),
        half_pi=(1.5707963267341256, 6.077100506506192e-11),
        exp=(0.5, 0.16666576666119928, 0.04166655421298415, 0.008363232883682618,
             0.0013926250831497611),
        sin=(-0.16666664539365847, 0.008332724613783694, -0.000195828306788358),
        cos=(0.04166666453632113, -0.0013888279330556918, 2.454287111087026e-05),
        log=(0.6666668509542907, 0.39988757716604845, 0.29580985929974424),
    ),
}
# fmt: on

# Beyond this, the parts of π / 2 no longer reduce an angle exactly, and libm takes over.
_LARGEST_REDUCED_ANGLE = 1e6
# Powers of two are built this much nearer to one, so that subnormal results come out right.
_HEADROOM = 64


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Estrin's scheme, whose chains are short, and the last few terms by Horner's."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    while len(terms) > 4:
        pairs = [high * x + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]
        x = x * x
    return functools.reduce(lambda high, low: x * high + low, reversed(terms))


def nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """Return the integer nearest to `x * factor`: as a float, and in the low bits of an integer."""
    shifter = 1.5 * 2.0 ** FORMATS[x.element].mantissa
    shifted = x * factor + shifter
    return shifted - shifter, shifted.as_integer()


def bounded(x: Value, low: float, high: float | None) -> Value:
    """Return `x`, kept between the bounds. NaN passes both."""
    x = (x < low).select(x.like(low), x)
    return x if high is None else (x > high).select(x.like(high), x)


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    """Return `function`, worked out in double precision whatever that of its arguments."""

    def widened(*args: Value, **params: int) -> Value:
        if args[0].element == "double":
            return function(*args, **params)
        result = function(*[arg.cast("fpext", "double") for arg in args], **params)
        return result.cast("fptrunc", "float")

    return widened


def expm1_near_zero(r: Value) -> Value:
    """Return exp(r) - 1, for |r| ≤ ln 2 / 2."""
    return r * r * polynomial(r, FORMATS[r.element].exp) + r


def exp_parts(x: Value) -> tuple[Value, Value]:
    """Return k (in the low bits) and q, with exp(x) = 2ᵏ (1 + q)."""
    format = FORMATS[x.element]
    k, bits = nearest(x, 1 / math.log(2))
    r = k * -format.ln2[1] + (k * -format.ln2[0] + x)
    return bits, expm1_near_zero(r)


def power_of_two(k: Value, element: str, extra: Value | int) -> Value:
    format = FORMATS[element]
    return ((k + (extra + format.bias)) << format.mantissa).as_float()


def times_power_of_two(q: Value, k: Value, small: Value) -> Value:
    """Return 2ᵏ (1 + q), which may be subnormal where `small` holds, and overflow elsewhere."""
    scale = power_of_two(k, q.element, small.select(k.like(_HEADROOM), -_HEADROOM))
    return (q * scale + scale) * small.select(q.like(2.0**-_HEADROOM), 2.0**_HEADROOM)


def exp(x: Value) -> Value:
    x = bounded(x, *FORMATS[x.element].exp_range)
    k, q = exp_parts(x)
    return times_power_of_two(q, k, x < 0)


def hyperbolic_parts(x: Value, rate: float = 2) -> tuple[Value, Value, Value]:
    """With e = exp(-rate · |x|), return 4e (even where e is subnormal), 1 - e and e."""
    most = -FORMATS[x.element].exp_range[0]
    # Doubling is an addition, which leaves the multipliers free.
    decay = (abs(x) * rate).rounded()
    k, q = exp_parts(-(decay > most).select(x.like(most), decay))
    raised = power_of_two(k, x.element, _HEADROOM)
    scale = (raised * 2.0**-_HEADROOM).rounded()
    four_e = (q * raised + raised) * 2.0 ** (2 - _HEADROOM)
    return four_e, (1 - scale) - q * scale, q * scale + scale


def tanh(x: Value, rate: float = 2) -> Value:
    _, numerator, e = hyperbolic_parts(x, rate)
    return (numerator / (e + 1)).intrinsic("copysign", x)


def sech2(x: Value, rate: float = 2) -> Value:
    # Squaring a reciprocal would spare tanh's division, but doubles two rounding errors.
    four_e, _, e = hyperbolic_parts(x, rate)
    return four_e / ((e + 2) * e + 1)


def log_parts(x: Value) -> tuple[Value, Value]:
    """Return k and f, with x = 2ᵏ (1 + f), for a positive, finite `x`."""
    format = FORMATS[x.element]
    subnormal = x.compare("olt", 2.0 ** (1 - format.bias))
    bits = subnormal.select(x * 2.0**format.mantissa, x).as_integer()
    # x = 2ᵏ m with √½ ≤ m < √2: adding the gap from √½ to 1 carries into the exponent.
    one = format.bias << format.mantissa
    gap = round((2 - math.sqrt(2)) * 2**format.mantissa)
    exponent = (bits + gap) >> format.mantissa
    f = (bits - (exponent << format.mantissa) + one).as_float() - 1
    shifter = 2.0**format.mantissa
    k = (exponent | x.like(shifter).as_integer()).as_float() - subnormal.select(
        x.like(shifter + format.bias + format.mantissa), shifter + format.bias
    )
    return k, f


def log_specials(x: Value, result: Value) -> Value:
    """Return `result` where `x` is positive and finite, and log(x) elsewhere."""
    result = x.compare("olt", math.inf).select(result, x)
    return x.compare("ole", 0).select(
        x.compare("oeq", 0).select(x.like(-math.inf), math.nan), result
    )


def log(x: Value) -> Value:
    format = FORMATS[x.element]
    k, f = log_parts(x)
    s = f / (f + 2)
    half_square = f * f * 0.5
    tail = s * (s * s * polynomial(s * s, format.log) + half_square) + k * format.ln2[1]
    return log_specials(x, k * format.ln2[0] + (f - (half_square - tail)))


def _quarter_turns(x: Value, name: str, turns: int) -> Value:
    """Return sin(x + turns · π / 2), which libm calls `name`."""
    format = FORMATS[x.element]
    r = x if x.element == "double" else x.cast("fpext", "double")
    k, quadrant = nearest(r, 2 / math.pi)
    for part in format.half_pi:
        r = r - k * part
    if x.element == "float":
        r, quadrant = r.cast("fptrunc", "float"), quadrant.cast("trunc", "i32")
    z = r * r
    sine = (r * z * polynomial(z, format.sin) + r).intrinsic("copysign", r)
    cosine = (z * polynomial(z, format.cos) - 0.5) * z + 1
    quadrant = quadrant + turns
    value = (quadrant & 1).compare("eq", 0).select(sine, cosine)
    value = (value.as_integer() ^ ((quadrant & 2) << (x.bits - 2))).as_float()
    large = x.intrinsic("fabs").compare("ogt", _LARGEST_REDUCED_ANGLE)
    with x.builder.when(large.any(), [value]) as result:
        result[0] = large.select(x.library_call(name), value)
    return result[0]


def sin(x: Value) -> Value:
    return _quarter_turns(x, "sin", 0)


def cos(x: Value) -> Value:
    return _quarter_turns(x, "cos", 1)
