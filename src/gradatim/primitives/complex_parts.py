"""The primitives that are linear over the reals, but not over the complex numbers.

Every transpose is for the pairing `real(cotangent * tangent)`, so that no holomorphic rule
conjugates. `autodiff.transpose.pull_back` turns that into PyTorch's convention.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np

from gradatim.ir import Array, DType, Node, Type, array_type
from gradatim.primitives.base import Linearity, Tangents
from gradatim.primitives.elementwise import Elementwise, neg
from gradatim.primitives.structural import Linear, full

__all__ = ["complex_", "conj", "imag", "real", "to_complex"]


def real_dtype(dtype: DType) -> DType:
    """Return the real dtype with the precision of a floating-point `dtype`."""
    return np.dtype(np.finfo(dtype).dtype)


def complex_dtype(dtype: DType) -> DType:
    """Return the complex dtype with the precision of a floating-point `dtype`."""
    return np.result_type(dtype, np.complex64)


class RealLinear(Elementwise):
    linearity = Linearity.LINEAR
    jvp = Linear.jvp


class Part(RealLinear):
    """The real or the imaginary part. The real part of a real number is the same node."""

    def result_type(self, x: Type) -> Type:
        return array_type(x.shape, real_dtype(super().result_type(x).dtype))

    def simplify(self, type: Type, x: Node) -> Node | None:
        if x.type is type:
            return x
        if x.op is complex_:
            return x.args[self is imag]
        if x.op is conj:
            return self(x.args[0]) if self is real else neg(self(x.args[0]))
        return super().simplify(type, x)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        if self is real:
            return to_complex(cotangent)
        return conj(complex_(full(cotangent.type, 0), cotangent))


class Conj(RealLinear):
    """The conjugate. That of a real number is the same node, so rules may apply it freely."""

    def simplify(self, type: Type, x: Node) -> Node | None:
        if type.dtype.kind != "c":
            return x
        return x.args[0] if x.op is self else super().simplify(type, x)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent)


class Complex(RealLinear):
    """Join two parts. `a + 1j * b` would make NaN of an infinite `b`."""

    def result_type(self, a: Type, b: Type) -> Type:
        return array_type(a.shape, complex_dtype(super().result_type(a, b).dtype))

    def spelled(self, xp: Any, a: Any, b: Any) -> Any:
        return a + 1j * b

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        # Taylor mode passes tangents that are only a part of the arguments.
        zero = full(next(tangent for tangent in tangents if tangent).type, 0)
        return self(*[tangent or zero for tangent in tangents])

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return imag(conj(cotangent)) if index else real(cotangent)


def to_complex(x: Node) -> Node:
    """Return a floating-point `x` as a complex number of the same precision."""
    return x if x.dtype.kind == "c" else complex_(x, full(x.type, 0))


def _joined(a: Array, b: Array) -> Array:
    result = np.empty(np.broadcast(a, b).shape, complex_dtype(a.dtype))
    result.real, result.imag = a, b
    return result


real = Part("real", attrgetter("real"))
imag = Part("imag", attrgetter("imag"), kinds="c")
conj = Conj("conj", np.conjugate, kinds="biufc")
complex_ = Complex("complex", _joined, kinds="f")
