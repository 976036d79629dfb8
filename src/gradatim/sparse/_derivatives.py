"""Sparse Jacobians and Hessians, as compiled functions that give SciPy's matrices."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p, tree
from gradatim.autodiff.custom import MARKERS
from gradatim.control.base import WithBodies
from gradatim.core.context import Setting, enable_grad, no_grad, recorder, user_line
from gradatim.core.conversion import origin
from gradatim.core.dispatch import watching
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Argnums, Chosen, Function, Returned, check_real, floats_of
from gradatim.func.bodies import Recorded, run
from gradatim.func.recording import Recording
from gradatim.func.reverse import Arguments, Derived, grad
from gradatim.func.staged import apply_writes
from gradatim.func.subtrace import Subtrace
from gradatim.ir import Array, Node, Type, array_type, placeholder, rebuild, tuple_type
from gradatim.ir.bodies import Body, body_of
from gradatim.ops.creation import zeros
from gradatim.sparse._passes import CompressedPasses
from gradatim.tracing.jit import jit
from gradatim.tracing.trace import Trace

_MOST_PATTERNS = 4


def jacobian(f: Function, argnums: Argnums = 0) -> SparseDerivative:
    """Return a compiled function that gives the Jacobian of `f` as a `scipy.sparse.csr_array`.

    Its rows are the flattened output, and its columns the flattened argument. The pattern holds
    for all values, so some stored entries may be zero.

    >>> gd.sparse.jacobian(lambda x: x[1:] * x[:-1])(np.array([1.0, 2.0, 3.0])).toarray()
    array([[2., 1., 0.],
           [0., 3., 2.]])
    """
    return SparseDerivative("sparse.jacobian", f, argnums, of_gradient=False)


def hessian(f: Function, argnums: Argnums = 0) -> SparseDerivative:
    """Return what `jacobian` does for the gradient of the scalar function `f`.

    >>> gd.sparse.hessian(lambda x: gd.sum(x**3))(np.array([1.0, 2.0])).toarray()
    array([[ 6.,  0.],
           [ 0., 12.]])
    """
    return SparseDerivative("sparse.hessian", f, argnums, of_gradient=True)


class SparseDerivative:
    """A function that gives a sparse matrix. `jacobian` and `hessian` make one."""

    def __init__(self, name: str, f: Function, argnums: Argnums, of_gradient: bool) -> None:
        record = functools.partial(_record, name, f, argnums, of_gradient)
        self._compiled = jit(Derived(name, f, record))
        functools.update_wrapper(self, f, updated=())
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)[0]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Make a call, and say how many entries the matrix has and how many passes it takes."""
        return self._run(args, kwargs)[1]

    def _run(self, args: Any, kwargs: Any) -> tuple[Any, str]:
        if recorder.get() is not None:
            raise TypeError(
                f"{user_line()}: {self._name} gives a SciPy matrix, which {recorder.get()} can't "
                "hold. Call it outside, where it is compiled already, or in gd.func.callback."
            )
        # Anomalies are looked for in numbers, and the result is none.
        with Setting(watching, None):
            result: tuple[Any, str] = self._compiled(*args, **kwargs)._value.item()
        return result


def _record(name: str, f: Function, argnums: Argnums, of_gradient: bool, call: Arguments) -> Tensor:
    """Record the derivative of `f` along any tangent, as the body of one `_MATRIX`."""
    chosen = Chosen(name, argnums, call.args)
    check_real(name, chosen.leaves)

    def function(leaves: list[Tensor]) -> Any:
        return f(*chosen.arguments(leaves), **call.kwargs)

    def scalar(leaves: list[Tensor]) -> Tensor:
        return Returned(name, function(leaves), has_aux=False).scalar(name)

    def flat(leaves: list[Tensor]) -> Tensor:
        value = grad(scalar)(leaves) if of_gradient else function(leaves)
        return tree.ravel(floats_of(name, "the function's output", value)[0])[0]

    trace = Subtrace(name)
    with trace.recording(may_write=True), enable_grad():
        leaves = [leaf._local() for leaf in chosen.leaves]
        vector, unravel = tree.ravel(leaves)
        tangent, direction = trace.argument(vector._type)
        _, (change,) = Recording(name, flat, leaves).along(unravel(direction), 1)
    recorded = Recorded(trace, [change])
    inputs = [input for input in recorded.inputs if input is not tangent]
    # A node with no arguments passes for a constant.
    operands = {recorded.node(input): input.outer for input in inputs}
    operands = operands or {placeholder(vector._type): zeros(vector.shape, vector.dtype)}
    body = body_of([recorded.node(tangent), *operands], _unmarked(recorded.outputs))
    structural = tuple(i for i, x in enumerate(operands.values()) if _is_structure(x))
    matrix = _MATRIX(*operands, body=body, structural=structural, symmetric=of_gradient)
    with no_grad():
        (result,) = run(name, operands, p.results(matrix))
    apply_writes(trace)
    return result


def _unmarked(outputs: Sequence[Node]) -> list[Node]:
    """Drop the markers, which have no transpose. A solver's call keeps its own rules."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if isinstance(node.op, p.HigherOrder) and not isinstance(node.op, p.CustomCall):
            return node.op.mapped(node, args, lambda body: _unmarked(body.outputs))
        return args[0] if node.op in MARKERS else None

    return rebuild(outputs, replace)


def _is_structure(x: Tensor) -> bool:
    """Whether an index may be made of `x`: integers, or an array that the function closes over."""
    held = [array.input for array in x._home.arrays] if isinstance(x._home, Trace) else []
    return x.dtype.kind in "iu" or (bool(held) and origin(x._value) in held)


class _Matrix(WithBodies):
    """The matrix of a body that is linear in its first input, and a line that describes it.

    The pattern is found in the first run, since it needs the values of the indices.
    """

    differentiable = False

    def result_type(self, *types: Type, **params: Any) -> Type:
        return tuple_type([array_type((), np.dtype(object))])

    def mapped(self, node: Node, args: Sequence[Node], rewrite: Any) -> Node:
        # The body may yet be transposed, so it keeps the rules that a final graph drops.
        return self.with_args(node, args)

    def _runner(self, compile: p.BodyCompiler, **params: Any) -> Callable[..., Any]:
        body: Body = params["body"]
        kept: list[CompressedPasses] = []

        def matrix(*values: Array) -> list[Array]:
            passes = next((passes for passes in kept if passes.serves(values)), None)
            if passes is None:
                given = {index: values[index] for index in params["structural"]}
                passes = CompressedPasses(body, given, params["symmetric"])
                kept[:] = [passes, *kept][:_MOST_PATTERNS]
            result = np.empty((), object)
            result[()] = passes.matrix(values), passes.summary
            return [result]

        return matrix


_MATRIX = _Matrix("sparse_matrix")
