"""Powers and logarithms to other bases, on vectors.

They go through a logarithm in twice the precision, so a result that a float holds comes out
exactly: 3² is 9, and log10(1000) is 3.
"""

import math
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.maths.vector_math import (
    FORMATS,
    bounded,
    exp,
    in_double,
    log,
    log_parts,
    log_specials,
    nearest,
    polynomial,
    times_power_of_two,
)

_DOUBLE = FORMATS["double"]
# fmt: off
#: ((2 atanh(s) / s - 2) / s² - 2 / 3) / s², in s², for |s| ≤ (√2 - 1) / (√2 + 1).
_LOG_TAIL = (0.4, 0.2857142857142937, 0.22222222221652765, 0.18181818336099848,
             0.1538459488700718, 0.1333480879881234, 0.11706126464563398, 0.11724327060846747)
# fmt: on
# Each constant is followed by what its rounding lost.
_TWO_THIRDS = (2 / 3, 3.700743415417188e-17)
_LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
_LOG10_E = (0.4342944819032518, 1.098319650216765e-17)


class _Pair(NamedTuple):
    """A number, as the sum of a double and a much smaller one."""

    high: Value
    low: Value

    def times(self, high: Value | float, low: Value | float = 0) -> "_Pair":
        high = self.high.like(high)
        # The next line finds this very product's rounding error.
        product = (self.high * high).rounded()
        error = self.high.intrinsic("fma", high, -product) + self.low * high
        return _Pair(product, self.high * low + error if low else error)


def _sum(large: Value, small: Value, rest: Value) -> _Pair:
    """Add three numbers of falling size, of which the first may be zero."""
    high = large + small
    return _Pair(high, (large - high) + small + rest)


def _long_log(x: Value) -> _Pair:
    """Return log(x) to about 2⁻⁶⁴, for a positive, finite `x`."""
    k, f = log_parts(x)
    divisor = _sum(f.like(2), f, f.like(0))
    reciprocal = 1 / divisor.high
    quotient = (f * reciprocal).rounded()
    residual = (-quotient).intrinsic("fma", divisor.high, f) - quotient * divisor.low
    s = _Pair(quotient, residual * reciprocal)
    square = s.times(*s)
    cube = square.times(*s)
    cubic = cube.times(*_TWO_THIRDS)
    tail = cube.high * square.high * polynomial(square.high, _LOG_TAIL)
    series = _sum(s.high * 2, cubic.high, s.low * 2 + cubic.low + tail)
    high, low = _sum(k * _DOUBLE.ln2[0], series.high, k * _DOUBLE.ln2[1] + series.low)
    return _sum(high, low, low.like(0))


def _long_exp(x: _Pair) -> Value:
    """Return exp(x), with less than half an ulp of error before the last rounding."""
    high = bounded(x.high, *_DOUBLE.exp_range)
    low = high.compare("oeq", x.high).select(x.low, 0)
    k, bits = nearest(high, 1 / math.log(2))
    r = _sum(k * -_DOUBLE.ln2[0] + high, k * -_DOUBLE.ln2[1] + low, low.like(0))
    rest = r.high * r.high * polynomial(r.high, _DOUBLE.exp) + (r.low * r.high + r.low)
    mantissa = _sum(high.like(1), r.high, rest)
    # Taking one away is exact here, since the mantissa is between one half and two.
    return times_power_of_two(mantissa.high + mantissa.low - 1, bits, high < 0)


def _scaled_log(x: Value, factor: tuple[float, float]) -> Value:
    if x.element == "float":
        return in_double(lambda x: log(x) * factor[0])(x)
    high, low = _long_log(x).times(*factor)
    return log_specials(x, high + low)


def log2(x: Value) -> Value:
    return _scaled_log(x, _LOG2_E)


def log10(x: Value) -> Value:
    return _scaled_log(x, _LOG10_E)


def _is_whole(x: Value) -> Value:
    return x.intrinsic("floor").compare("oeq", x)


def power(a: Value, b: Value) -> Value:
    magnitude = abs(a)
    if a.element == "float":
        result = in_double(lambda a, b: exp(log(a) * b))(magnitude, b)
    else:
        high, low = _long_log(magnitude)
        result = _long_exp(_Pair(log_specials(magnitude, high), low).times(b))
    result = (magnitude.compare("oeq", 1) & b.compare("ord", b)).select(a.like(1), result)
    result = (_is_whole(b) & ~_is_whole(b * 0.5)).select(result.intrinsic("copysign", a), result)
    result = ((a < 0) & (a > -math.inf) & ~_is_whole(b)).select(a.like(math.nan), result)
    return (a.compare("oeq", 1) | b.compare("oeq", 0)).select(a.like(1), result)
