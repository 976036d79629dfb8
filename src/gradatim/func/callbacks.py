"""`callback`: Python on NumPy arrays, also inside a compiled function."""

from __future__ import annotations

import builtins
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradatim.control import callbacks
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import ARRAYS, Function, check_function, sketch
from gradatim.func.bodies import leaf_tensor, place, run
from gradatim.guards.reads import Reads
from gradatim.guards.watcher import current_watcher
from gradatim.ir import Array, Type, array_type, placeholder
from gradatim.ops.creation import zeros
from gradatim.tracing.trees import Structure, flatten


def callback(fn: Function, like: Any, *args: Any) -> Any:
    """Return `fn(*args)`, called with NumPy arrays each time that this runs.

    `like` has the shapes and dtypes of the result. `fn` must be pure: a call may be dropped, or
    repeated for a derivative. It has derivatives only inside a `custom_jvp` or a `custom_vjp`.

    >>> gd.jit(lambda x: gd.func.callback(np.cbrt, x, x))(np.array([8.0, 27.0])).tolist()
    [2.0, 3.0]
    """
    check_function("callback", fn)
    if watcher := current_watcher.get():
        _pin_what_it_holds(fn, watcher.reads)
    (leaves, given), (examples, returned) = flatten(args), flatten(like)
    tensors = [leaf_tensor("callback", "an argument", leaf) for leaf in leaves]
    # A node with no arguments passes for a constant.
    operands = {placeholder(x._type): x for x in tensors or [zeros(())]}
    types = list(map(_type_of, examples))
    outputs = callbacks.call(_OnArrays(_Identity(fn), given, returned), list(operands), types)
    return returned.unflatten(run("callback", operands, outputs))


def _pin_what_it_holds(fn: Function, reads: Reads) -> None:
    """The graph keeps `fn`, so it serves only the very objects that `fn` refers to."""
    pending, seen = [fn], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | CodeType | Tensor):
            continue
        seen.add(id(value))
        if reads.slot_of(value) is not None and not isinstance(value, tuple | MethodType):
            reads.pin(value)
        else:
            shared = (value.__globals__, vars(builtins)) if isinstance(value, FunctionType) else ()
            pending += [x for x in gc.get_referents(value) if not any(x is y for y in shared)]


def _type_of(example: Any) -> Type:
    if not isinstance(example, ARRAYS) and hasattr(example, "shape") and hasattr(example, "dtype"):
        return array_type(tuple(example.shape), dtypes.as_dtype(example.dtype))
    leaf_tensor("callback", "like", example)
    return as_tensor(example)._type


class _Identity:
    """Makes any function hashable."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.function is self.function


@dataclass(frozen=True)
class _OnArrays:
    """Calls the user's function, and checks what it returns."""

    wrapped: _Identity
    given: Structure
    returned: Structure

    def __repr__(self) -> str:
        return getattr(self.wrapped.function, "__name__", "a function")

    def __call__(self, types: Sequence[Type], *arrays: Array) -> list[Array]:
        # Copies, since the function may write to its arguments or keep its results.
        args: Any = self.given.unflatten([np.array(x) for x in arrays[: self.given.num_leaves]])
        result = self.wrapped.function(*args)
        try:
            leaves = self.returned.flatten_up_to(result)
        except ValueError:
            raise TypeError(
                f"callback: like is nested as {sketch(self.returned)}, but {self!r} returns "
                f"{sketch(flatten(result)[1])}."
            ) from None
        values = [np.array(leaf) for leaf in leaves]
        for index, (value, type) in enumerate(zip(values, types, strict=True)):
            if value.shape != type.shape or not np.can_cast(value.dtype, type.dtype, "same_kind"):
                raise TypeError(
                    f"callback: {place('like', self.returned, index)} is {type}, but {self!r} "
                    f"returns {value.dtype}{list(value.shape)}."
                )
        return [value.astype(type.dtype) for value, type in zip(values, types, strict=True)]
