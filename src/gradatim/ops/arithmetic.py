"""Elementwise arithmetic, powers and signs."""

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import applied, binary, unary
from gradatim.ops.arguments import require_kinds
from gradatim.ops.comparison import where
from gradatim.ops.evenness import even, evenly, jointly_even
from gradatim.ops.operands import Operand, aligned, cast, floats, is_scalar
from gradatim.primitives.closed_forms import whole_power

__all__ = [
    "abs",
    "add",
    "copysign",
    "divide",
    "fabs",
    "multiply",
    "negative",
    "nextafter",
    "positive",
    "pow",
    "reciprocal",
    "sign",
    "square",
    "subtract",
]

# Up to here, repeated products are as accurate as a library's pow, to within a few ulps.
_LARGEST_MULTIPLIED_POWER = 8


@binary
def add(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 + x2`."""
    return applied("add", p.add, x1, x2)


@binary
def subtract(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 - x2`."""
    return applied("subtract", p.sub, x1, x2)


@jointly_even
@binary
def multiply(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 * x2`."""
    return applied("multiply", p.mul, x1, x2)


@binary
def divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 / x2`."""
    return applied("divide", p.div, x1, x2)


@unary
def negative(x: Tensor, /) -> Tensor:
    """Return `-x`."""
    return applied("negative", p.neg, x)


@unary
def positive(x: Tensor, /) -> Tensor:
    """Return `+x`."""
    return x


@even(lambda square: square)
@unary
def square(x: Tensor, /) -> Tensor:
    """Return `x * x`."""
    return x * x


@unary
def abs(x: Tensor, /) -> Tensor:
    """Return the magnitude of `x`. Its derivative at zero is zero."""
    if x.dtype.kind == "c":
        return emit(p.hypot, emit(p.real, x), emit(p.imag, x))
    return x if x.dtype.kind in "bu" else emit(p.abs_, x)


@unary
def sign(x: Tensor, /) -> Tensor:
    """Return -1, 0 or 1, by the sign of `x`. For a complex `x`, return `x / abs(x)`, or 0."""
    if x.dtype.kind != "c":
        return applied("sign", p.sign, x)
    a, b = emit(p.real, x), emit(p.imag, x)
    unit = emit(p.complex_, emit(p.over_hypot, a, b), emit(p.over_hypot, b, a))
    return where(x == 0, 0, unit)


@unary
def reciprocal(x: Tensor, /) -> Tensor:
    """Return `1 / x`."""
    return 1 / x


@binary
def _pow(x1: Tensor, x2: Tensor, /) -> Tensor:
    return applied("pow", p.pow_, x1, x2)


def _constant_power(x: Tensor, exponent: float) -> Tensor:
    x = cast(x, dtypes.with_scalar(x.dtype, type(exponent)))
    if exponent < 0 and x.dtype.kind not in "fc":
        raise ValueError(f"pow: integers have no negative powers, got {exponent}. Use floats.")
    if exponent == 0.5:
        return emit(p.sqrt, x)
    base, count = (1 / x, -exponent) if exponent < 0 else (x, exponent)
    if count in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return whole_power(base, int(count))
    return _pow(x, exponent)


_constant_power.__name__ = "pow"
_constant_power = operator(_constant_power)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 ** x2`."""
    if isinstance(x2, int | float) and is_scalar(x2) and not is_scalar(x1):
        if x2 % 2 or x2 <= 0:
            return _constant_power(as_tensor(x1), x2)
        return evenly(lambda x: _constant_power(x, x2), lambda s: s ** (x2 // 2), as_tensor(x1))
    return evenly(lambda x: _pow(x, x2), lambda s: _pow(s, divide(x2, 2).astype(s.dtype)), x1, x2)


@binary
def copysign(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the magnitude of `x1` with the sign of `x2`."""
    x1, x2 = aligned("copysign", x1, x2, inexact=True)
    require_kinds("copysign", x1, "f")
    return emit(p.where, emit(p.signbit, x2), -abs(x1), abs(x1))


@binary
def nextafter(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the float that follows `x1` in the direction of `x2`."""
    return applied("nextafter", p.nextafter, x1, x2)


@unary
def fabs(x: Tensor, /) -> Tensor:
    """Return the magnitude of a real `x`, as floats."""
    require_kinds("fabs", x, "biuf")
    return abs(floats(x))
