"""Products of vectors, matrices and tensors."""

import operator as python_operator
from collections.abc import Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.ops.applying import binary
from gradatim.ops.axes import normal_axes, normal_axis, part
from gradatim.ops.einsum import Term, contracted
from gradatim.ops.operands import broadcast_shapes, fitted, promoted

__all__ = ["cross", "dot", "inner", "kron", "matmul", "outer", "tensordot", "vecdot"]


@binary
def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the matrix product `x1 @ x2`. Leading axes broadcast."""
    if not x1.ndim or not x2.ndim or not may_equal(x1.shape[-1], x2.shape[max(x2.ndim - 2, 0)]):
        raise ValueError(
            f"matmul: the shapes {x1.shape} and {x2.shape} don't fit. The last axis of the first "
            "must be as long as the second to last (or only) axis of the second."
        )
    batch = broadcast_shapes("matmul", x1.shape[:-2], x2.shape[:-2])
    x1, x2 = promoted(x1, x2)
    rows = (len(batch),) if x1.ndim > 1 else ()
    columns = (len(batch) + len(rows),) if x2.ndim > 1 else ()

    def side(x: Tensor, matrix: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
        # An axis that broadcasts is left to the other side, so that nothing is repeated.
        leading = enumerate(x.shape[:-2], len(batch) - len(x.shape[:-2]))
        kept = {axis: size for axis, size in leading if size != 1 or batch[axis] == 1}
        squeezed = emit(p.reshape, x, shape=(*kept.values(), *x.shape[-2:]))
        sizes = [x1.shape[-1] if i < 0 else n for i, n in zip(matrix, x.shape[-2:], strict=True)]
        return fitted(squeezed, (*[batch[axis] for axis in kept], *sizes)), (*kept, *matrix)

    (a, left), (b, right) = side(x1, (*rows, -1)), side(x2, (-1, *columns))
    return emit(p.contract, a, b, left=left, right=right)


def _paired(
    name: str, x1: Tensor, x2: Tensor, first: Sequence[int], second: Sequence[int]
) -> Tensor:
    """Sum over pairs of axes. The result has the other axes of `x1`, then those of `x2`."""
    first, second = normal_axes(name, first, x1.ndim), normal_axes(name, second, x2.ndim)
    sizes = [x1.shape[axis] for axis in first], [x2.shape[axis] for axis in second]
    if len(first) != len(second) or not all(map(may_equal, *sizes)):
        raise ValueError(
            f"{name}: the axes {first} of {x1.shape} must be as long as the axes {second} of "
            f"{x2.shape}."
        )
    partners = dict(zip(second, first, strict=True))
    right = [partners.get(axis, x1.ndim + axis) for axis in range(x2.ndim)]
    out = [label for label in (*range(x1.ndim), *right) if label not in first]
    return contracted(name, [Term(x1, range(x1.ndim)), Term(x2, right)], out)


@operator
def tensordot(x1: Tensor, x2: Tensor, /, axes: int | Sequence[Any] = 2) -> Tensor:
    """Return the product summed over the last `axes` axes of `x1` and the first of `x2`.

    `axes` may also be a pair: the axes of `x1`, and those of `x2` that go with them.
    """
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if isinstance(axes, Sequence):
        first, second = axes
        return _paired("tensordot", x1, x2, first, second)
    count = python_operator.index(axes)
    if count < 0:
        raise ValueError(f"tensordot: the number of axes can't be negative, got {count}.")
    return _paired("tensordot", x1, x2, range(-count, 0), range(count))


@binary
def dot(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the product summed over the last axis of `x1` and the second to last of `x2`."""
    if not x1.ndim or not x2.ndim:
        return x1 * x2
    return _paired("dot", x1, x2, [-1], [max(x2.ndim - 2, 0)])


@binary
def inner(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the product summed over the last axis of each, with no conjugate."""
    return _paired("inner", x1, x2, [-1], [-1]) if x1.ndim and x2.ndim else x1 * x2


@binary
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the matrix of each entry of `x1` times each entry of `x2`."""
    return emit(p.reshape, x1, shape=(x1.size, 1)) * emit(p.reshape, x2, shape=(1, x2.size))


@binary
def kron(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the Kronecker product: a block `x2` for each entry of `x1`, scaled by it."""
    ndim = max(x1.ndim, x2.ndim)
    pairs = list(zip(p.aligned(x1.shape, ndim), p.aligned(x2.shape, ndim), strict=True))
    blocks = emit(p.reshape, x1, shape=tuple(n for a, _ in pairs for n in (a, 1)))
    within = emit(p.reshape, x2, shape=tuple(n for _, b in pairs for n in (1, b)))
    return emit(p.reshape, blocks * within, shape=tuple(a * b for a, b in pairs))


def _vector_axes(name: str, x1: Tensor, x2: Tensor, axis: int) -> tuple[int, int]:
    first, second = normal_axis(name, axis, x1.ndim), normal_axis(name, axis, x2.ndim)
    if not may_equal(x1.shape[first], x2.shape[second]):
        raise ValueError(f"{name}: axis {axis} of {x1.shape} and {x2.shape} must have one size.")
    return first, second


@operator
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Return the sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    first, second = _vector_axes("vecdot", x1, x2, axis)

    def term(x: Tensor, summed: int) -> Term:
        others = range(1 - x.ndim, 0)
        return Term(x, [*others[:summed], 0, *others[summed:]])

    out = range(1 - max(x1.ndim, x2.ndim), 0)
    return contracted("vecdot", [term(emit(p.conj, x1), first), term(x2, second)], out)


@operator
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Return the cross product of the vectors of three entries along `axis`."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    first, second = _vector_axes("cross", x1, x2, axis)

    def components(x: Tensor, along: int) -> list[Tensor]:
        if not may_equal(x.shape[along], 3):
            raise ValueError(f"cross: axis {axis} of the shape {x.shape} must have size 3.")
        before, after = x.shape[:along], x.shape[along + 1 :]
        x = fitted(x, (*before, 3, *after))
        return [emit(p.reshape, part(x, along, i), shape=before + after) for i in range(3)]

    a, b = components(x1, first), components(x2, second)
    shape = broadcast_shapes("cross", a[0].shape, b[0].shape)
    at = axis % (len(shape) + 1)
    pieces = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    pieces = [emit(p.reshape, piece, shape=(*shape[:at], 1, *shape[at:])) for piece in pieces]
    return emit(p.concat, *pieces, axis=at)
