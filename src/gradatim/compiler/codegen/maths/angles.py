"""Tangents, inverse trigonometric functions and hypot, on vectors, within 4 ulps."""

import math

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.maths.vector_math import FORMATS, cos, polynomial, sin

# fmt: off
#: (atan(t) / t - 1) / t², in t², for |t| ≤ tan(π / 8).
_ATAN = {
    "double": (-0.3333333333333333, 0.1999999999999548, -0.14285714284657894, 0.11111111014561013,
               -0.09090904549884611, 0.07692182535116648, -0.06664502215671447,
               0.058580687568615106, -0.05085030492810941, 0.03921955253255129,
               -0.019162068915902577),
    "float": (-0.3333333175381697, 0.1999953879477192, -0.14263897112598675, 0.1074309966767457,
              -0.06449835224591496),
}
# fmt: on
#: What rounding π / 4 loses.
_QUARTER_PI_ERROR = {"double": 3.061616997868383e-17, "float": -2.1855695000931214e-08}


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def _ordered(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """Return where `a` is the larger in magnitude, the smaller magnitude, and the larger."""
    first = abs(a) > abs(b)
    return first, first.select(abs(b), abs(a)), first.select(abs(a), abs(b))


def atan2(y: Value, x: Value) -> Value:
    steep, small, large = _ordered(y, x)
    # Scaling keeps the sum finite, and the test for the diagonal clear of subnormal numbers.
    scale = (large > 1).select(x.like(0.5), 2.0**64)
    low, high = small * scale, large * scale
    diagonal = (low * (1 + math.sqrt(2)) > high) | small.compare("oeq", math.inf)
    t = diagonal.select(low - high, small) / diagonal.select(low + high, large)
    t = small.compare("oeq", large).select(x.like(0), t)
    # The angle is a whole number of eighths of a turn, and atan(t).
    eighths = diagonal.select(x.like(1), 0)
    for mirrored, mirror in ((steep, 2), (x.as_integer() < 0, 4)):
        eighths, t = mirrored.select(mirror - eighths, eighths), mirrored.select(-t, t)
    rest = (
        t * (t * t) * polynomial(t * t, _ATAN[x.element]) + eighths * _QUARTER_PI_ERROR[x.element]
    )
    return (eighths * (math.pi / 4) + (rest + t)).intrinsic("copysign", y)


def atan(x: Value) -> Value:
    return atan2(x, x.like(1))


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def asin(x: Value) -> Value:
    return atan2(x, _other_leg(x))


def acos(x: Value) -> Value:
    return atan2(_other_leg(x), x)


def hypot(a: Value, b: Value) -> Value:
    bias = FORMATS[a.element].bias
    limit, factor = 2.0 ** (bias // 2 - 16), 2.0 ** (3 * bias // 4)
    large = _ordered(a, b)[2]

    def scale(up: float) -> Value:
        return (large > limit).select(a.like(1 / up), (large < 1 / limit).select(a.like(up), 1))

    x, y = a * scale(factor), b * scale(factor)
    length = (x * x + y * y).intrinsic("sqrt") * scale(1 / factor)
    infinite = abs(a).compare("oeq", math.inf) | abs(b).compare("oeq", math.inf)
    return infinite.select(a.like(math.inf), length)
