"""Special functions on vectors. erf, erfc and ndtr are within 4 ulps, and have no branches.

The polynomial is a Chebyshev fit and the ratio a weighted least-squares fit, both in mpmath.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Value
from gradatim.compiler.codegen.maths.exponentials import log1p
from gradatim.compiler.codegen.maths.scipy_calls import each_lane
from gradatim.compiler.codegen.maths.vector_math import (
    bounded,
    exp,
    hyperbolic_parts,
    in_double,
    log,
    polynomial,
    sin,
)
from gradatim.ir import Op
from gradatim.primitives import closed_forms


class _Fits(NamedTuple):
    #: erf(x) / x - 1, in x², for |x| up to `_LARGEST_DIRECT`.
    erf: Sequence[float]
    #: P and Q, with erfc(x) = exp(-x²) / (1 + x (√π - P / Q)) for x ≥ 0. In this form the
    #: rounding errors of P / Q weigh little.
    numerator: Sequence[float]
    denominator: Sequence[float]


# fmt: off
_FITS = {
    "double": _Fits(
        erf=(0.1283791670955126, -0.3761263890318374, 0.11283791670954353, -0.026866170644942594,
             0.005223977623059443, -0.0008548326845690305, 0.00012055324561705379,
             -1.492538720169797e-05, 1.6456607597388118e-06, -1.6289242608284092e-07,
             1.4122777660357666e-08, -8.666276629203472e-10),
        numerator=(0.6440746838100033, 1.2496122937956, 1.2048465117459106, 0.7418894799976973,
                   0.31837020819311307, 0.09830422946376499, 0.021825366271752824,
                   0.0033688393881671857, 0.00033024650288711245, 1.5873029560058294e-05),
        denominator=(1.0, 2.364402571332831, 2.768446361272917, 2.075977815187844,
                     1.094147395875248, 0.42168660171644995, 0.1202143877794798,
                     0.02506727857703981, 0.0036739793802658084, 0.00034431360905771454,
                     1.5873029560153233e-05),
    ),
    "float": _Fits(
        erf=(0.1283791581332127, -0.37612554506584434, 0.11282496599586316, -0.02679294777783731,
             0.005034370663204096, -0.0006214585361977137),
        numerator=(0.6440739682788887, 0.5572408199096748, 0.22123803818568413,
                   0.038215839734405316),
        denominator=(1.0, 1.289394040529377, 0.7853572526597371, 0.25495094510094707,
                     0.038220782070181016),
    ),
}
# fmt: on

_LARGEST_DIRECT = 0.875


def _tail(x: Value, rate: float) -> Value:
    """Return erfc(|x| √(rate / 2)), where `rate` is a power of two."""
    x = bounded(x, -closed_forms.GAUSSIAN_REACH, closed_forms.GAUSSIAN_REACH)
    square, size = x * x, abs(x)
    # The same exponential as in the derivatives, which share it. It would magnify the rounding
    # error of the square, so that is put back.
    bell = exp(square * (-rate / 2))
    lost = x.intrinsic("fma", x, -square) * (rate / 2)
    fits, stretch = _FITS[x.element], math.sqrt(rate / 2)
    above = [c * stretch**k for k, c in enumerate(fits.numerator, 1)]
    below = [c * stretch**k for k, c in enumerate(fits.denominator)]
    ratio = polynomial(size, above) / polynomial(size, below)
    return (-lost * bell + bell) / (size * math.sqrt(math.pi * rate / 2) + (1 - size * ratio))


def _erf(x: Value) -> Value:
    near = x * polynomial(x * x, _FITS[x.element].erf) + x
    far = (1 - _tail(x, 2.0)).intrinsic("copysign", x)
    return (abs(x) < _LARGEST_DIRECT).select(near, far)


def _erfc(x: Value) -> Value:
    tail = _tail(x, 2.0)
    return (x < 0).select(2 - tail, tail)


def _ndtr(x: Value) -> Value:
    tail = _tail(x, 1.0) * 0.5
    return (x < 0).select(tail, 1 - tail)


def _silu(x: Value, order: int) -> Value:
    # One exponential serves all the orders.
    four_e, difference, e = hyperbolic_parts(x, 1)
    reciprocal = 1 / (e + 1)
    smaller, reach = four_e * 0.25 * reciprocal, closed_forms.LOGISTIC_REACH
    logistic = (x < 0).select(smaller, reciprocal)
    if order == 0:
        return bounded(x, -reach, None) * logistic
    half_tanh = (difference * reciprocal).intrinsic("copysign", x)
    parts = (bounded(x, -reach, reach), logistic, smaller * reciprocal, half_tanh)
    result: Value = closed_forms.silu_derivative(*parts, order)
    return result


#: What the closed forms ask of a namespace.
_VECTORS = SimpleNamespace(
    clip=bounded,
    exp=exp,
    ones_like=lambda x: x.like(1),
    round=lambda x: x.intrinsic("rint"),
    sin=sin,
    special=SimpleNamespace(erf=_erf, erfcx=functools.partial(each_lane, "erfcx"), ndtr=_ndtr),
    sqrt=lambda x: x.intrinsic("sqrt"),
    where=Value.select,
)


def _polygamma(x: Value, order: int) -> Value:
    result: Value = closed_forms.polygamma(_VECTORS, x, order) if order else each_lane("psi", x)
    return result


def _bessel(kind: str, x: Value, order: int) -> Value:
    if order < 2:
        return each_lane(f"{kind}{order}", x)
    return each_lane(f"{kind}v", x.like(order), x)


def _logit(x: Value) -> Value:
    # log(larger / smaller), where the difference of the two is exact if it is small.
    other, difference = 1 - x, x * 2 - 1
    smaller = (x < 0.5).select(x, other)
    ratio = abs(difference) / smaller
    size = ratio.compare("oeq", math.inf).select(-log(smaller), log1p(ratio))
    return x.compare("oeq", 0).select(x.like(-math.inf), size.intrinsic("copysign", difference))


def _unless_zero(x: Value, y: Value, result: Value) -> Value:
    return (x.compare("oeq", 0) & y.compare("ord", y)).select(x.like(0), result)


SPECIAL_FUNCTIONS: dict[Op, Callable[..., Value]] = {
    p.erf: functools.partial(closed_forms.erf, _VECTORS),
    p.erfc: _erfc,
    p.ndtr: functools.partial(closed_forms.ndtr, _VECTORS),
    p.gelu: functools.partial(closed_forms.gelu, _VECTORS),
    p.silu: _silu,
    p.erfinv: in_double(functools.partial(each_lane, "erfinv")),
    p.erfcx: in_double(functools.partial(closed_forms.erfcx, _VECTORS)),
    p.ndtri: in_double(functools.partial(each_lane, "ndtri")),
    p.gamma: in_double(functools.partial(each_lane, "gamma")),
    p.gammaln: in_double(functools.partial(each_lane, "gammaln")),
    p.polygamma: in_double(_polygamma),
    p.bessel_i: in_double(functools.partial(_bessel, "i")),
    p.bessel_j: in_double(functools.partial(_bessel, "j")),
    p.logit: _logit,
    p.over_power: functools.partial(closed_forms.over_power, _VECTORS),
    p.xlogy: lambda x, y: _unless_zero(x, y, x * log(y)),
    p.xlog1py: lambda x, y: _unless_zero(x, y, x * log1p(y)),
}
