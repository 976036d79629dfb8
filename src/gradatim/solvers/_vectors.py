"""A solver works on one real vector. This turns the user's nests and settings into its terms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import gradatim as gd
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import (
    NUMBERS,
    check_count,
    check_function,
    describe,
    sketch,
    tensors_of,
)
from gradatim.func.bodies import is_weak
from gradatim.ir import Array, DType, Type, array_type
from gradatim.tracing.trees import flatten

#: A function from a vector to a vector.
Map: TypeAlias = Callable[[Tensor], Tensor]


class Packing:
    """Where each leaf of a nest lies in a vector. A complex leaf is its two parts in turn."""

    def __init__(self, name: str, what: str, example: Any) -> None:
        self._name, self._what = name, what
        tensors, self._structure = tensors_of(name, what, example)
        if not any(x.size for x in tensors):
            raise ValueError(f"{name}: {what} has no entries.")
        weak = [is_weak(leaf) for leaf in flatten(example)[0]]
        floats = [(x, flag) for x, flag in zip(tensors, weak, strict=True) if x._type.inexact]
        # Integers and Python's numbers take the precision of the arrays beside them.
        given = [x.dtype for x, flag in floats if not flag] or [x.dtype for x, _ in floats]
        self.dtype: DType = np.finfo(np.result_type(*given or [gd.get_default_dtype()])).dtype
        if self.dtype.itemsize < 4:
            raise TypeError(f"{name}: {what} must be float32 or float64, got {self.dtype}.")
        self._types = [
            x._type
            if x._type.inexact and not flag
            else array_type(x.shape, np.result_type(self.dtype, 1j if _is_complex(x) else 1.0))
            for x, flag in zip(tensors, weak, strict=True)
        ]
        self.type = array_type((sum(t.size * _parts(t) for t in self._types),), self.dtype)

    def pack(self, tree: Any, what: str = "") -> Tensor:
        """Return a nest of this layout as a vector. `what` names it in an error."""
        pieces = []
        for leaf, type in zip(self._leaves(tree, what), self._types, strict=True):
            x = gd.asarray(
                leaf, dtype=type.dtype if is_weak(leaf) and not _is_complex(leaf) else None
            )
            if x.shape != type.shape:
                raise ValueError(
                    f"{self._name}: {what} must have the shapes of {self._what}, but has "
                    f"{x.shape} in place of {type.shape}."
                )
            if _is_complex(x) and not _is_complex(type):
                raise TypeError(
                    f"{self._name}: {what} is complex, so make {self._what} complex too."
                )
            x = x.astype(type.dtype).reshape(type.size)
            pieces += [gd.real(x), gd.imag(x)] if _is_complex(x) else [x]
        return self._joined(pieces)

    def unpack(self, vectors: Tensor) -> Any:
        """Return the nest in a vector. Any leading axes lead in each leaf too."""
        leaves, start = [], 0
        for type in self._types:
            x = vectors[..., start : start + type.size]
            if _is_complex(type):
                x = x + 1j * vectors[..., start + type.size : start + 2 * type.size]
            leaves.append(x.reshape((*vectors.shape[:-1], *type.shape)).astype(type.dtype))
            start += type.size * _parts(type)
        return self._structure.unflatten(leaves)

    def tolerance(self, what: str, value: Any) -> Tensor:
        """Return one number, or a vector from a nest whose leaves broadcast to this one's."""
        if isinstance(value, NUMBERS) and not np.ndim(value):
            return setting(self._name, what, value, self.dtype)
        pieces = []
        for leaf, type in zip(self._leaves(value, what), self._types, strict=True):
            x = gd.broadcast_to(_not_negative(self._name, what, leaf, self.dtype), type.shape)
            pieces += [x.reshape(type.size)] * _parts(type)
        return self._joined(pieces)

    def _joined(self, pieces: Sequence[Tensor]) -> Tensor:
        return gd.concat([x.astype(self.dtype) for x in pieces])

    def _leaves(self, tree: Any, what: str) -> list[Any]:
        try:
            leaves: list[Any] = self._structure.flatten_up_to(tree)
        except ValueError:
            raise TypeError(
                f"{self._name}: {what} must be nested as {self._what} is, {sketch(self._structure)}"
                f", got {sketch(flatten(tree)[1])}. A list is a nest: for a vector, use an array."
            ) from None
        if any(leaf is None for leaf in leaves):
            raise TypeError(f"{self._name}: {what} must hold tensors, arrays or floats, got None.")
        return leaves


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (hasattr(x, "dtype") and x.dtype.kind == "c")


def _parts(type: Type) -> int:
    return 1 + _is_complex(type)


def _not_negative(name: str, what: str, value: Any, dtype: DType) -> Tensor:
    if not isinstance(value, NUMBERS):
        raise TypeError(f"{name}: {what} must be a number, got {type(value).__name__}.")
    if not isinstance(value, Tensor) and not np.all(np.asarray(value) >= 0):
        raise ValueError(f"{name}: {what} must not be negative, got {value}.")
    return gd.asarray(value, dtype=dtype).detach()


def setting(name: str, what: str, value: Any, dtype: DType) -> Tensor:
    """Return a number that is not negative. As a tensor, it is no part of the recorded solver."""
    if (tensor := _not_negative(name, what, value, dtype)).ndim:
        raise TypeError(f"{name}: {what} must be one number, got the shape {tensor.shape}.")
    return tensor


def step_limit(name: str, max_steps: Any) -> Tensor:
    max_steps = max_steps.__index__() if hasattr(type(max_steps), "__index__") else max_steps
    check_count(name, "max_steps", max_steps, 0)
    return gd.asarray(max_steps, dtype=gd.int64)


def with_args(name: str, f: Any, args: Any) -> Callable[..., Any]:
    """Return `f`, with `args` after the arguments that the solver gives it."""
    check_function(name, f)
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"{name}: args must be a tuple, got {type(args).__name__}. Write (x,) for one argument."
        )
    return lambda *own: f(*own, *args)


def real_number(name: str, what: str, value: Any, remedy: str) -> Tensor:
    """Return the result of the function `what` as a scalar."""
    value = gd.asarray(value) if isinstance(value, NUMBERS) else value
    if not isinstance(value, Tensor) or value.size != 1 or value.dtype.kind != "f":
        raise TypeError(
            f"{name}: {what} must return one real number, got {describe(value)}. {remedy}"
        )
    return value.reshape(())


def eps(x: Tensor) -> float:
    return float(np.finfo(x.dtype).eps)


def tiny(x: Tensor) -> float:
    return float(np.finfo(x.dtype).tiny)


def largest(x: Tensor) -> Tensor:
    return gd.max(abs(x))


def length(x: Tensor) -> Tensor:
    return gd.sqrt(gd.sum(x * x))


def finite(x: Tensor) -> Tensor:
    """Return `x`, with zeros for its infinities and NaNs."""
    return gd.where(gd.isfinite(x), x, 0)


def combination(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    terms = [w * x for w, x in zip(weights, vectors, strict=False) if w]
    return functools.reduce(gd.add, terms)


def select(flag: Tensor, a: Any, b: Any) -> Any:
    return gd.tree.map(lambda x, y: gd.where(flag, x, y), a, b)


def generic(like: Tensor, seed: int = 0) -> Array:
    """Return fixed entries of about ±1 with no pattern, so that no symmetry hides anything."""
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, like.shape))
    entries = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return np.asarray(entries * (0.6 + 0.8j if _is_complex(like) else 1), like.dtype)
