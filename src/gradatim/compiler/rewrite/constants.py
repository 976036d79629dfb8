"""Constants that depend on symbolic sizes. The host computes them once for each set of sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.ir import CONSTANT, Array, DType, Node, Shape, Type, array_type, constant, rebuild
from gradatim.ir.sizes import symbolic


class _Computed(p.Primitive):
    """The array `function(*sizes)`. If the sizes are numbers, it is a plain constant."""

    differentiable = False

    def result_type(self, *, shape: Shape, dtype: DType, **_: Any) -> Type:
        return array_type(shape, dtype)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def simplify(self, type: Type, **params: Any) -> Node | None:
        return None if symbolic(params["sizes"]) else constant(value_of(**params))

    def evaluator(self, **params: Any) -> Callable[..., Array]:
        value = value_of(**params)
        return lambda: value


COMPUTED = _Computed("computed")


def is_constant(node: Node) -> bool:
    return node.op is CONSTANT or node.op is COMPUTED


class SharedConstants:
    """Makes equal constants one node. Only the small ones are that already."""

    def __init__(self) -> None:
        self._known: dict[tuple[Type, bytes], Node] = {}

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        def shared(node: Node, args: list[Node]) -> Node | None:
            if node.op is not CONSTANT:
                return None
            return self._known.setdefault((node.type, node.params["value"].tobytes()), node)

        return rebuild(outputs, shared)


def value_of(function: Callable[..., Any], dtype: DType, sizes: Any, shape: Shape) -> Array:
    """Return the value of a `COMPUTED` node, from its params with numbers for their sizes."""
    value = np.asarray(function(*sizes), dtype, order="C").reshape(shape)
    value.flags.writeable = False
    return value


def size_as_number(size: int, dtype: DType) -> Node:
    return COMPUTED(function=int, sizes=(size,), shape=(), dtype=dtype)


def counting(shape: Shape) -> Node:
    """Return 0, 1, 2, … along the last axis of `shape`."""
    numbers = COMPUTED(function=np.arange, sizes=shape[-1:], shape=shape[-1:], dtype=p.INDEX)
    return p.broadcast(numbers, shape=shape)
