"""What the primitives on matrices share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from gradatim.ir import Array, DType, Node, Shape, TupleType, Type, array_type, tuple_type
from gradatim.ir.sizes import unguarded
from gradatim.primitives.base import Labels, Primitive, Tangents
from gradatim.primitives.structural import broadcast, full
from gradatim.primitives.tuples import MultipleResults, pack, results


def _each_matrix(
    function: Callable[..., Sequence[Array]], types: Sequence[Type], a: Array, *others: Array
) -> list[Array]:
    """Apply `function`. A matrix that it fails on gives NaN, and spoils no other."""
    with np.errstate(all="ignore"):
        # LAPACK may never converge on an entry that isn't finite.
        finite = np.isfinite(a).all(axis=(-2, -1))
        if finite.all():
            with contextlib.suppress(np.linalg.LinAlgError):
                pairs = zip(function(a, *others), types, strict=True)
                return [x.astype(type.dtype, copy=False) for x, type in pairs]
        results = [np.full(type.shape, np.nan, type.dtype) for type in types]
        for index in map(tuple, np.argwhere(finite)):
            with contextlib.suppress(np.linalg.LinAlgError):
                parts = function(a[index], *[other[index] for other in others])
                for result, part in zip(results, parts, strict=True):
                    result[index] = part
        return results


class OnMatrices(Primitive):
    """Works on each matrix of its first argument. The others, and the result, have its stack."""

    def check_matrices(self, a: Type, form: Literal["square", "tall", "any"]) -> None:
        if a.dtype.kind not in "fc":
            raise TypeError(f"{self.name}: {a.dtype} is not supported.")
        if (
            len(a.shape) < 2
            or (form == "square" and a.shape[-2] != a.shape[-1])
            or (form == "tall" and not unguarded(a.shape[-2:]) and a.shape[-2] < a.shape[-1])
        ):
            raise ValueError(f"{self.name}: expected {form} matrices, got {a}.")

    def on_numpy(self, *arrays: Any, **params: Any) -> Any:
        """Compute the result for finite matrices. It may raise `LinAlgError`."""
        return self.spelled(np, *arrays)

    def evaluator(self, *types: Type) -> Callable[..., Array]:
        # The rules compare types by identity, and those for sizes bound at a call aren't interned.
        result = [self.result_type(*[array_type(x.shape, x.dtype) for x in types])]
        return lambda *arrays: _each_matrix(lambda *xs: [self.on_numpy(*xs)], result, *arrays)[0]

    def simplify(self, type: Type, *args: Node) -> Node | None:
        return full(type, 0) if type.size == 0 else None

    def labels(self, node: Node) -> list[Labels]:
        stack = node.args[0].ndim - 2
        return [(*range(stack), *[None] * (arg.ndim - stack)) for arg in node.args]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        pairs = zip(args, node.args, strict=True)
        return self(*[broadcast(new, shape=(size, *old.shape)) for new, old in pairs])


class MatrixFunction(OnMatrices):
    """A function of one matrix.

    `shape` gives that of a result from the rows and columns, and `dtype` its dtype from the
    matrix's. `rule` takes the matrix, the result and a tangent. With none, no derivative
    passes.
    """

    def __init__(
        self,
        name: str,
        spelling: Callable[[Any, Any], Any],
        shape: Callable[[int, int], Shape],
        rule: Callable[[Node, Node, Node], Node] | None,
        form: Literal["square", "tall"] = "square",
        dtype: Callable[[DType], DType] = np.dtype,
    ) -> None:
        super().__init__(name)
        self.spelling, self.shape, self.rule, self.form = spelling, shape, rule, form
        self.dtype = dtype
        self.differentiable = rule is not None

    def result_type(self, a: Type) -> Type:
        self.check_matrices(a, self.form)
        return array_type((*a.shape[:-2], *self.shape(*a.shape[-2:])), self.dtype(a.dtype))

    def spelled(self, xp: Any, a: Any) -> Any:
        return self.spelling(xp, a)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        assert self.rule
        return tangents[0] and self.rule(node.args[0], node, tangents[0])


class Factorisation(MultipleResults, OnMatrices):
    """A function of one matrix that has several results.

    `parts` gives their shapes and dtypes from the rows, the columns and the dtype. `rule` takes the
    matrix, each result and a tangent.
    """

    def __init__(
        self,
        name: str,
        spelling: Callable[[Any, Any], Sequence[Any]],
        parts: Callable[[int, int, DType], Sequence[tuple[Shape, DType]]],
        rule: Callable[..., Tangents],
        form: Literal["square", "tall"],
    ) -> None:
        super().__init__(name)
        self.spelling, self.parts, self.rule, self.form = spelling, parts, rule, form

    def result_type(self, a: Type) -> TupleType:
        self.check_matrices(a, self.form)
        parts = self.parts(a.shape[-2], a.shape[-1], a.dtype)
        return tuple_type(array_type((*a.shape[:-2], *shape), dtype) for shape, dtype in parts)

    def evaluator(self, *types: Type) -> Callable[..., Any]:
        return partial(_each_matrix, self.on_numpy, self.result_type(*types).parts)

    def spelled(self, xp: Any, a: Any) -> Any:
        return tuple(self.spelling(xp, a))

    def simplify(self, type: Type, *args: Node) -> Node | None:
        assert isinstance(type, TupleType)
        return pack([full(part, 0) for part in type.parts]) if type.size == 0 else None

    def jvps(self, node: Node, tangents: Tangents) -> Tangents:
        return self.rule(node.args[0], *results(node), tangents[0])


def spelled_adjoint(xp: Any, a: Any) -> Any:
    return xp.conj(a.mT)


def spelled_hermitian(xp: Any, a: Any) -> Any:
    """Return the Hermitian part, which is exactly `a` if that is Hermitian."""
    return a + (spelled_adjoint(xp, a) - a) / 2
