"""Comparisons, logic, and selection by a condition."""

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import BOOL
from gradatim.ops.applying import applied, binary, unary
from gradatim.ops.operands import Operand, aligned, as_operands, broadcast_shapes, cast, repeated

__all__ = [
    "allclose",
    "equal",
    "greater",
    "greater_equal",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "signbit",
    "where",
]


@binary
def equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 == x2`."""
    return applied("equal", p.equal, x1, x2)


@binary
def not_equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 != x2`."""
    return applied("not_equal", p.not_equal, x1, x2)


@binary
def less(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 < x2`."""
    return applied("less", p.less, x1, x2)


@binary
def less_equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 <= x2`."""
    return applied("less_equal", p.less_equal, x1, x2)


@binary
def greater(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 > x2`."""
    return applied("greater", p.less, x2, x1)


@binary
def greater_equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return `x1 >= x2`."""
    return applied("greater_equal", p.less_equal, x2, x1)


def _truths(name: str, x1: Tensor, x2: Tensor) -> list[Tensor]:
    return aligned(name, cast(x1, BOOL), cast(x2, BOOL))


@binary
def logical_and(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return where both `x1` and `x2` are true."""
    return emit(p.logical_and, *_truths("logical_and", x1, x2))


@binary
def logical_or(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return where `x1` or `x2` is true."""
    return emit(p.logical_or, *_truths("logical_or", x1, x2))


@binary
def logical_xor(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return where just one of `x1` and `x2` is true."""
    return emit(p.not_equal, *_truths("logical_xor", x1, x2))


@unary
def logical_not(x: Tensor, /) -> Tensor:
    """Return where `x` is false."""
    return emit(p.logical_not, cast(x, BOOL))


def _classified(predicate: p.Elementwise, x: Tensor) -> Tensor:
    return emit(predicate, x if x.dtype.kind in "fc" else cast(x, dtypes.float64))


@unary
def isnan(x: Tensor, /) -> Tensor:
    """Return where `x` is NaN."""
    return _classified(p.isnan, x)


@unary
def isinf(x: Tensor, /) -> Tensor:
    """Return where `x` is infinite."""
    return _classified(p.isinf, x)


@unary
def isfinite(x: Tensor, /) -> Tensor:
    """Return where `x` is neither infinite nor NaN."""
    return _classified(p.isfinite, x)


@unary
def signbit(x: Tensor, /) -> Tensor:
    """Return where the sign bit of `x` is set, as it is for -0.0."""
    return applied("signbit", p.signbit, x)


@operator
def _where(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    shape = broadcast_shapes("where", condition.shape, x1.shape, x2.shape)
    args = [cast(condition, BOOL), *aligned("where", x1, x2)]
    return emit(p.where, *[repeated(arg, shape) for arg in args])


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1` where `condition` holds and `x2` elsewhere.

    The branch not taken has no part in any derivative, even where it is NaN or infinite.
    """
    if type(x1) is Tensor and type(x2) is Tensor:
        return _where(as_tensor(condition), x1, x2)
    return _where(as_tensor(condition), *as_operands(x1, x2))


@unary
def isposinf(x: Tensor, /) -> Tensor:
    """Return where `x` is positive infinity."""
    return isinf(x) & ~applied("isposinf", p.signbit, x)


@unary
def isneginf(x: Tensor, /) -> Tensor:
    """Return where `x` is negative infinity."""
    return isinf(x) & applied("isneginf", p.signbit, x)


@operator
def _isclose(a: Tensor, b: Tensor, rtol: Operand, atol: Operand, equal_nan: bool) -> Tensor:
    a, b = aligned("isclose", a, b, inexact=True)
    close = (a == b) | (isfinite(b) & (abs(a - b) <= abs(b) * rtol + atol))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return where `abs(a - b) <= atol + rtol * abs(b)`."""
    a, b = as_operands(a, b)
    return _isclose(a, b, rtol, atol, equal_nan)


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether `isclose` holds everywhere, as a tensor."""
    return isclose(a, b, rtol, atol, equal_nan).all()
