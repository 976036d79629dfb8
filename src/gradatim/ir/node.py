"""Nodes, and the operations that they apply."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gradatim.ir.limits import CHARGED_TOGETHER, charge
from gradatim.ir.locks import Lock
from gradatim.ir.types import Array, DType, Shape, Type, array_type

NO_PARAMS: Mapping[str, Any] = {}
LARGEST_INTERNED_CONSTANT = 64
_serials = itertools.count()


class Op:
    """What a node does. Primitives and operators are both `Op`s."""

    #: Whether a derivative can pass from the arguments to the result.
    differentiable = True

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def with_args(self, node: Node, args: Sequence[Node]) -> Node:
        """Return what `node` computes when it is given other arguments."""
        return Node(self, tuple(args), node.params, node.type)

    def sources(self, node: Node, index: int) -> Sequence[Node]:
        """Return the arguments from which a derivative can pass to one of several results."""
        return node.args

    def check(self, node: Node) -> None:
        """Raise `TypeError` unless the node's type follows from its arguments."""


class Node:
    """One immutable value of a graph. It is younger (`serial`) than all that it reads."""

    __slots__ = ("__weakref__", "args", "op", "params", "serial", "type")

    def __init__(
        self, op: Op, args: tuple[Node, ...], params: Mapping[str, Any], type: Type
    ) -> None:
        self.op = op
        self.args = args
        self.params = params
        self.type = type
        self.serial = serial = next(_serials)
        if not serial % CHARGED_TOGETHER:
            charge(CHARGED_TOGETHER)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


INPUT = Op("input")
CONSTANT = Op("constant")

_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_interning = Lock()


def intern(
    key: Hashable, op: Op, args: tuple[Node, ...], params: Mapping[str, Any], type: Type
) -> Node:
    """Return the live node known by `key`, making it if there is none."""
    if known := _interned.get(key):
        return known
    with _interning.held:
        return _interned.setdefault(key, Node(op, args, params, type))


def next_serial() -> int:
    """Return a number above the serial of every node so far, and below that of every later one."""
    return next(_serials)


def placeholder(type: Type) -> Node:
    """Return a new input, equal to no other."""
    return Node(INPUT, (), NO_PARAMS, type)


def constant(value: Any, dtype: DType | None = None) -> Node:
    """Return a node that holds a copy of `value`."""
    array: Array = np.array(value, dtype=dtype, order="C")
    array.flags.writeable = False
    type = array_type(array.shape, array.dtype)
    if array.size > LARGEST_INTERNED_CONSTANT:
        return Node(CONSTANT, (), {"value": array}, type)
    # Keyed by bits, since 0.0 == -0.0.
    return intern((type, array.tobytes()), CONSTANT, (), {"value": array}, type)
