"""Complex functions in real primitives, with NumPy's results at infinities, NaN and signed zeros.

The imaginary part of a converted real number is a real zero, so products with it are kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.ir import Node, Op


def _method(op: p.Primitive) -> Callable[[Real, Real | float], Real]:
    return lambda a, b: a.apply(op, b)


@dataclass(frozen=True)
class Real:
    """A real or boolean node, with Python's operators."""

    node: Node

    def like(self, value: Real | float) -> Real:
        return value if isinstance(value, Real) else Real(p.full(self.node.type, value))

    def apply(self, op: p.Primitive, *others: Real | float) -> Real:
        return Real(op(self.node, *[self.like(other).node for other in others]))

    def unless(self, condition: Real, other: Real | float) -> Real:
        """Return `other` where `condition` holds, and this elsewhere."""
        return condition.apply(p.where, self.like(other), self)

    def with_sign_of(self, other: Real) -> Real:
        return abs(self).unless(other.apply(p.signbit), -abs(self))

    __add__, __sub__, __mul__, __truediv__ = map(_method, (p.add, p.sub, p.mul, p.div))
    __and__, __or__, __lt__, equals = map(_method, (p.logical_and, p.logical_or, p.less, p.equal))

    def __gt__(self, other: Real | float) -> Real:
        return self.like(other) < self

    def __neg__(self) -> Real:
        return self.apply(p.neg)

    def __invert__(self) -> Real:
        return self.apply(p.logical_not)

    def __abs__(self) -> Real:
        return self.apply(p.abs_)


class Pair(NamedTuple):
    real: Real
    imag: Real

    def unless(self, condition: Real, other: Pair) -> Pair:
        return Pair(*[a.unless(condition, b) for a, b in zip(self, other, strict=True)])


def product(z: Pair, w: Pair, times: Callable[[Real, Real], Real] = Real.__mul__) -> Pair:
    """Multiply by `times`, which is bilinear."""
    (a, b), (c, d) = z, w
    return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _quotient(z: Pair, w: Pair) -> Pair:
    """Divide by Smith's method, which squares nothing."""
    steep = abs(w.real) < abs(w.imag)
    large, small = w.unless(steep, Pair(w.imag, w.real))
    by_zero = large.equals(0) & small.equals(0)
    ratio = small / large
    factor = large.like(1) / (large + small * ratio)
    a, b = z
    flat = Pair(a + b * ratio, b - a * ratio)
    real, imag = flat.unless(steep, Pair(a * ratio + b, b * ratio - a)).unless(by_zero, z)
    factor = factor.unless(by_zero, math.inf)
    return Pair(real * factor, imag * factor)


def _waves(z: Pair) -> tuple[Real, Real]:
    """Return the cosine and the sine of the imaginary part.

    Beside an infinite real part, an angle that isn't finite has a cosine of one.
    """
    a, b = z
    cosine = b.apply(p.cos).unless(a.apply(p.isinf) & ~b.apply(p.isfinite), 1)
    return cosine, b.apply(p.sin)


def _overflows(a: Real) -> Real:
    return a > math.floor(math.log(np.finfo(a.node.dtype).max))


def _times(size: Real, wave: Real) -> Real:
    """Multiply, so that a zero on either side prevails over an infinity or NaN."""
    zero = size.like(0).with_sign_of(size) * wave.like(0).with_sign_of(wave)
    return (size * wave).unless(size.equals(0) | wave.equals(0), zero)


def _exp(z: Pair) -> Pair:
    # The result may be finite where exp(a) is not. Then that comes in as four factors.
    a, large = z.real, _overflows(z.real)
    size = a.unless(large, a * 0.25).apply(p.exp)
    rest = a.like(1).unless(large, size)
    cosine, sine = _waves(z)
    imag = (size * sine * rest * rest * rest).unless(a.equals(-math.inf), _times(size, sine))
    return Pair(size * cosine * rest * rest * rest, imag.unless(z.imag.equals(0), z.imag))


def _hyperbolic(z: Pair, with_cosine: p.Primitive, with_sine: p.Primitive) -> Pair:
    # Where they overflow, both functions are ±exp(|a|) / 2, or 8 cosh(a / 4)⁴.
    large = _overflows(abs(z.real))
    a = z.real.unless(large, z.real * 0.25)
    rest = a.like(1).unless(large, a.apply(p.cosh) * 2)
    cosine, sine = _waves(z)

    def grown(size: Real, wave: Real) -> Real:
        start = _times(size, wave)
        return (start * rest * rest * rest).unless(start.equals(0), start)

    return Pair(grown(a.apply(with_cosine), cosine), grown(a.apply(with_sine), sine))


def _sinh(z: Pair) -> Pair:
    return _hyperbolic(z, p.sinh, p.cosh)


def _cosh(z: Pair) -> Pair:
    return _hyperbolic(z, p.cosh, p.sinh)


def _tanh(z: Pair) -> Pair:
    # (sinh a cosh a + i sin b cos b) / (sinh² a + cos² b), with both divided by cosh² a.
    a, b = z
    cosine, sine = _waves(z)
    level, slope = a.apply(p.tanh), a.apply(p.sech2)
    divisor = level * level + cosine * cosine * slope
    imag = (sine * cosine * slope / divisor).unless(a.apply(p.isinf), _times(slope, sine * cosine))
    return Pair((level / divisor).unless(a.equals(0), a), imag.unless(b.equals(0), b))


def _sech2(z: Pair) -> Pair:
    a, b = _exp(Pair(-z.real, -z.imag).unless(z.real < 0, z))
    square = product(Pair(a, b), Pair(a, b))
    sech = _quotient(Pair(a * 2, b * 2), Pair(square.real + 1, square.imag))
    return product(sech, sech)


def _times_i(z: Pair) -> Pair:
    return Pair(-z.imag, z.real)


def _over_i(z: Pair) -> Pair:
    return Pair(z.imag, -z.real)


def _log(z: Pair) -> Pair:
    a, b = map(abs, z)
    large, small = a.apply(p.maximum, b), a.apply(p.minimum, b)
    ratio = (small / large).unless(large.equals(0), 0)
    # The logarithm of the length would lose digits near one, and the length can overflow.
    real = large.apply(p.log) + (ratio * ratio).apply(p.log1p) * 0.5
    return Pair(real.unless(_either(p.isinf)(z), math.inf), z.imag.apply(p.atan2, z.real))


def _sqrt(z: Pair) -> Pair:
    a, b = z
    # Scaled, so that the sum neither overflows nor is subnormal.
    small = (abs(a) < 1) & (abs(b) < 1)
    up, down = a.like(0.25).unless(small, 2.0**60), a.like(2).unless(small, 2.0**-30)
    half_sum = (abs(a * up) + (a * up).apply(p.hypot, b * up)) * 0.5
    larger = half_sum.apply(p.sqrt) * down
    lesser = (b / (larger * 2)).unless(larger.equals(0), b)
    root = Pair(larger, lesser).unless(a < 0, Pair(abs(lesser), larger.with_sign_of(b)))
    return root.unless(b.apply(p.isinf), Pair(abs(b), b))


def _either(test: p.Primitive) -> Callable[..., Real]:
    return lambda *pairs: _tested(test, pairs, 0) | _tested(test, pairs, 1)


def _both(test: p.Primitive) -> Callable[..., Real]:
    return lambda *pairs: _tested(test, pairs, 0) & _tested(test, pairs, 1)


def _tested(test: p.Primitive, pairs: tuple[Pair, ...], part: int) -> Real:
    return Real(test(*[pair[part].node for pair in pairs]))


#: Those that take NumPy many times as long as a product.
FUNCTIONS: dict[Op, Callable[[Pair], Pair]] = {
    p.exp: _exp,
    p.log: _log,
    p.sqrt: _sqrt,
    p.sinh: _sinh,
    p.cosh: _cosh,
    p.tanh: _tanh,
    p.sech2: _sech2,
    p.sin: lambda z: _over_i(_sinh(_times_i(z))),
    p.cos: lambda z: _cosh(_times_i(z)),
    p.tan: lambda z: _over_i(_tanh(_times_i(z))),
}
#: Each takes a `Pair` for a complex argument and a `Real` for another, and returns likewise.
FORMULAS: dict[Op, Callable[..., Pair | Real]] = {
    **FUNCTIONS,
    p.mul: product,
    p.div: _quotient,
    p.complex_: Pair,
    p.real: lambda z: z.real,
    p.imag: lambda z: z.imag,
    p.conj: lambda z: Pair(z.real, -z.imag),
    p.equal: _both(p.equal),
    p.not_equal: _either(p.not_equal),
    p.isfinite: _both(p.isfinite),
    p.isinf: _either(p.isinf),
    p.isnan: _either(p.isnan),
}
