"""Operands that are matrices."""

from numpy.linalg import LinAlgError

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import unguarded
from gradatim.ops.creation import eye
from gradatim.ops.operands import Operand, common_size, fitted, floats, repeated


def stack_of(name: str, x: Operand, square: bool = False) -> Tensor:
    """Return `x`, which must be a matrix or a stack of them, in the body of an operator."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise LinAlgError(f"{name}: expected a matrix or a stack of them, got the shape {x.shape}.")
    if not square:
        return x
    size = common_size(x.shape[-2:])
    if size is None:
        raise LinAlgError(f"{name}: the last two axes of {x.shape} must have one size.")
    return fitted(x, (*x.shape[:-2], size, size))


def matrices(name: str, x: Operand, square: bool = False) -> Tensor:
    """Return what `stack_of` does, with a floating-point dtype."""
    return floats(stack_of(name, x, square))


def is_wide(x: Tensor) -> bool:
    """Whether there are more columns than rows. Of two sizes, one not yet known is the larger."""
    rows, columns = x.shape[-2:]
    return not unguarded(rows) and (unguarded(columns) or rows < columns)


def adjoint(x: Tensor) -> Tensor:
    return emit(p.conj, x.mT)


def identity_like(x: Tensor) -> Tensor:
    return repeated(eye(x.shape[-1], dtype=x.dtype), x.shape)
