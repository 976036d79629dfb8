"""Matrix products."""

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.ops.operands import binary, broadcast_shapes, cast, fitted

__all__ = ["matmul"]


@binary
def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the matrix product `x1 @ x2`. Leading axes broadcast."""
    if not x1.ndim or not x2.ndim or not may_equal(x1.shape[-1], x2.shape[max(x2.ndim - 2, 0)]):
        raise ValueError(
            f"matmul: the shapes {x1.shape} and {x2.shape} don't fit. The last axis of the first "
            "must be as long as the second to last (or only) axis of the second."
        )
    batch = broadcast_shapes("matmul", x1.shape[:-2], x2.shape[:-2])
    dtype = dtypes.promote(x1.dtype, x2.dtype)
    rows = (len(batch),) if x1.ndim > 1 else ()
    columns = (len(batch) + len(rows),) if x2.ndim > 1 else ()

    def side(x: Tensor, matrix: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
        # An axis that broadcasts is left to the other side, so that nothing is repeated.
        leading = enumerate(x.shape[:-2], len(batch) - len(x.shape[:-2]))
        kept = {axis: size for axis, size in leading if size != 1 or batch[axis] == 1}
        squeezed = emit(p.reshape, cast(x, dtype), shape=(*kept.values(), *x.shape[-2:]))
        sizes = [x1.shape[-1] if i < 0 else n for i, n in zip(matrix, x.shape[-2:], strict=True)]
        return fitted(squeezed, (*[batch[axis] for axis in kept], *sizes)), (*kept, *matrix)

    (a, left), (b, right) = side(x1, (*rows, -1)), side(x2, (-1, *columns))
    return emit(p.contract, a, b, left=left, right=right)
