"""Functions of a matrix by way of its spectrum. They are smooth where its values repeat."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.rows import row_axes
from gradatim.autodiff.spectral import SPECTRAL
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Type, array_type, dependents, placeholder
from gradatim.ir.bodies import Body, body_of
from gradatim.linalg._matrices import adjoint, is_wide, matrices
from gradatim.ops.manipulation import astype
from gradatim.primitives.linalg import algebra
from gradatim.primitives.linalg.roots import POLAR, SQRTM

__all__ = ["logm", "matrix_function", "polar", "sqrtm"]


class PolarResult(NamedTuple):
    U: Tensor
    P: Tensor


def _hermitian(x: Tensor) -> Tensor:
    return (x + adjoint(x)) * 0.5


@operator
def sqrtm(A: Tensor, /) -> Tensor:
    """Return the positive definite square root of the Hermitian part of `A`.

    >>> gd.linalg.sqrtm(gd.to_tensor([[5.0, 4.0], [4.0, 5.0]])).numpy().round(4).tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """
    return emit(SQRTM, matrices("sqrtm", A, square=True))


@functools.cache
def _logarithm(dtype: np.dtype) -> Body:
    x = placeholder(array_type((), dtype))
    return body_of([x], [p.log(x)])


@operator
def logm(A: Tensor, /) -> Tensor:
    """Return the logarithm of the Hermitian part of `A`, which must be positive definite.

    >>> gd.func.grad(lambda a: gd.linalg.logm(a)[0, 1])(2 * gd.eye(2)).numpy().tolist()
    [[0.0, 0.25], [0.25, 0.0]]
    """
    a = _hermitian(matrices("logm", A, square=True))
    body = _logarithm(np.finfo(a.dtype).dtype)
    return _hermitian(emit(SPECTRAL, a, body=body, along=(), wrt=0, depth=a.ndim - 2).mT)


@operator
def polar(A: Tensor, /) -> PolarResult:
    """Return `U` and the positive semidefinite `P` with `U @ P = A`.

    `U` is the nearest matrix with orthonormal columns, or rows if `A` is wide.

    >>> u, stretch = gd.linalg.polar(gd.to_tensor([[0.0, -3.0], [2.0, 0.0]]))
    >>> (u.numpy() + 0).tolist(), (stretch.numpy() + 0).tolist()
    ([[0.0, -1.0], [1.0, 0.0]], [[2.0, 0.0], [0.0, 3.0]])
    """
    a = matrices("polar", A)
    u = adjoint(emit(POLAR, adjoint(a))) if is_wide(a) else emit(POLAR, a)
    return PolarResult(u, _hermitian(adjoint(u) @ a))


def matrix_function(f: Callable[[Tensor], Tensor], A: Tensor) -> Tensor:
    """Return the matrix with the eigenvectors of `A`'s Hermitian part, and `f` of its eigenvalues.

    `f` is elementwise. It is recorded, and the tensors that it reads get derivatives too.

    >>> a = gd.to_tensor([[1.0, 2.0], [2.0, 1.0]])
    >>> gd.linalg.matrix_function(lambda x: gd.maximum(x, 0), a).numpy().round(4).tolist()
    [[1.5, 1.5], [1.5, 1.5]]
    """
    # Recording is slow to import, and nothing else here needs it.
    from gradatim.func.arguments import check_function
    from gradatim.func.bodies import run

    check_function("matrix_function", f)
    a = _square(A)
    body, captured = _recorded(f, array_type((), np.finfo(a.dtype).dtype))
    (y,), x = body.outputs, body.inputs[0]
    if y.ndim or np.finfo(y.dtype).dtype != x.dtype:
        # What it reads has a value for each matrix, or more digits.
        a = astype(a, np.promote_types(a.dtype, np.finfo(y.dtype).dtype))
        shape = (*map(int, a.shape[:-2]), 1) if y.ndim else ()
        body, captured = _recorded(f, array_type(shape, np.finfo(a.dtype).dtype))
        _check_elementwise(body)
    matrix, *others = inputs = [placeholder(x._type) for x in (a, *captured)]
    hermitian = algebra.in_dtype(algebra.hermitian(matrix), y.dtype)
    result = SPECTRAL(hermitian, *others, body=body, along=(), wrt=0, depth=a.ndim - 2)
    result = algebra.transposed(result)
    result = algebra.hermitian(result) if y.dtype.kind == "f" else result
    return run("matrix_function", dict(zip(inputs, (a, *captured), strict=True)), [result])[0]


@operator
def _square(a: Tensor) -> Tensor:
    return matrices("matrix_function", a, square=True)


def _recorded(f: Callable[[Tensor], Tensor], type: Type) -> tuple[Body, list[Tensor]]:
    """Return `f` as a function of its argument and of the tensors that it reads, and those."""
    from gradatim.func.bodies import Recorded, leaf_tensor
    from gradatim.func.subtrace import Subtrace

    trace = Subtrace("matrix_function", unknown="stands for any eigenvalue")
    argument, x = trace.argument(type)
    with trace.recording():
        y = leaf_tensor("matrix_function", "the result of f", f(x))
        y = astype(y, np.promote_types(y.dtype if y._type.inexact else type.dtype, type.dtype))
    recorded = Recorded(trace, [y]).require_a_graph()
    captured = [input for input in recorded.inputs if input is not argument]
    body = body_of(map(recorded.node, (argument, *captured)), recorded.outputs)
    return body, [input.outer for input in captured]


def _check_elementwise(body: Body) -> None:
    (y,), x = body.outputs, body.inputs[0]
    rows = row_axes(x, dependents([y], [x]))
    moved = any(at.get(y, axis) != axis for axis, at in rows.apart.items())
    if y.shape != x.shape or rows.mixed or moved:
        raise ValueError(
            "matrix_function: f must be elementwise, and treat a matrix's eigenvalues alike. "
            f"Given one of each matrix, as {x.type}, it "
            + (f"gave {y.type}." if y.shape != x.shape else "mixed them.")
        )
