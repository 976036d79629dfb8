"""Elementwise arithmetic and the elementary functions."""

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ops.operands import Operand, aligned, binary, cast, is_scalar, unary

__all__ = [
    "abs",
    "add",
    "cos",
    "divide",
    "exp",
    "log",
    "multiply",
    "negative",
    "positive",
    "pow",
    "reciprocal",
    "sign",
    "sin",
    "sqrt",
    "square",
    "subtract",
    "tanh",
]

# Up to here, repeated products are as accurate as a library's pow, to within a few ulps.
_LARGEST_MULTIPLIED_POWER = 8


@binary
def add(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 + x2`."""
    return emit(p.add, *aligned("add", x1, x2))


@binary
def subtract(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 - x2`."""
    return emit(p.sub, *aligned("subtract", x1, x2))


@binary
def multiply(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 * x2`."""
    return emit(p.mul, *aligned("multiply", x1, x2))


@binary
def divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 / x2`."""
    return emit(p.div, *aligned("divide", x1, x2, inexact=True))


@unary
def negative(x: Tensor, /) -> Tensor:
    """Return `-x`."""
    return emit(p.neg, x)


@unary
def positive(x: Tensor, /) -> Tensor:
    """Return `+x`."""
    return x


@unary
def square(x: Tensor, /) -> Tensor:
    """Return `x * x`."""
    return x * x


@unary
def abs(x: Tensor, /) -> Tensor:
    """Return the magnitude of `x`. Its derivative at zero is zero."""
    return emit(p.abs_, x)


@unary
def sign(x: Tensor, /) -> Tensor:
    """Return -1, 0 or 1, by the sign of `x`."""
    return emit(p.sign, x)


@unary
def reciprocal(x: Tensor, /) -> Tensor:
    """Return `1 / x`."""
    return 1 / x


@binary
def _pow(x1: Tensor, x2: Tensor, /) -> Tensor:
    return emit(p.pow_, *aligned("pow", x1, x2))


def _constant_power(x: Tensor, exponent: float) -> Tensor:
    x = cast(x, dtypes.with_scalar(x.dtype, type(exponent)))
    if exponent < 0 and x.dtype.kind != "f":
        raise ValueError(f"pow: integers have no negative powers, got {exponent}. Use floats.")
    if exponent == 0.5:
        return sqrt(x)
    if (
        exponent not in range(-_LARGEST_MULTIPLIED_POWER, _LARGEST_MULTIPLIED_POWER + 1)
        or not exponent
    ):
        return _pow(x, exponent)
    base, count = (x, int(exponent)) if exponent > 0 else (1 / x, -int(exponent))
    result = base
    for bit in bin(count)[3:]:
        result = result * result * base if bit == "1" else result * result
    return result


_constant_power.__name__ = "pow"
_constant_power = operator(_constant_power)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 ** x2`."""
    if isinstance(x2, int | float) and is_scalar(x2) and not is_scalar(x1):
        return _constant_power(as_tensor(x1), x2)
    return _pow(x1, x2)


def on_floats(primitive: p.Elementwise, x: Tensor) -> Tensor:
    """Apply `primitive`, in the body of an operator. Integers take the default dtype."""
    return emit(primitive, cast(x, dtypes.inexact(x.dtype)))


@unary
def exp(x: Tensor, /) -> Tensor:
    """Return e to the power `x`."""
    return on_floats(p.exp, x)


@unary
def log(x: Tensor, /) -> Tensor:
    """Return the natural logarithm of `x`."""
    return on_floats(p.log, x)


@unary
def sqrt(x: Tensor, /) -> Tensor:
    """Return the square root of `x`."""
    return on_floats(p.sqrt, x)


@unary
def sin(x: Tensor, /) -> Tensor:
    """Return the sine of `x`."""
    return on_floats(p.sin, x)


@unary
def cos(x: Tensor, /) -> Tensor:
    """Return the cosine of `x`."""
    return on_floats(p.cos, x)


@unary
def tanh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic tangent of `x`."""
    return on_floats(p.tanh, x)
