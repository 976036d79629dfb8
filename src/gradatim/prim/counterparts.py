"""Record a primitive's spelling as calls of operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from gradatim import primitives as p
from gradatim.core.context import Setting, recorder
from gradatim.core.dispatch import Specialization
from gradatim.core.recorder import Recorder
from gradatim.core.tensor import Tensor, wrap
from gradatim.ir import Array, Node, constant


class _Calls(Recorder):
    """Records each operator as one node. It keeps no tape."""

    def local(self, tensor: Tensor) -> Tensor:
        return tensor

    def adopt(self, node: Node) -> Tensor:
        return wrap(node, node.type, None, self)

    def array(self, array: Array) -> Tensor:
        return self.adopt(constant(array))

    def call(self, function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
        nodes = tuple(arg._value for arg in args)
        if len(args) == 1 and function.graph.outputs == function.graph.inputs:
            return [self.adopt(nodes[0])]
        return [self.adopt(node) for node in function.record(nodes)]


def as_operators(
    node: Node, args: Sequence[Node], spelling: Callable[..., Tensor] | None = None
) -> Node:
    """Return what the primitive of `node` gives for `args`, as calls of operators.

    `spelling` takes the place of the primitive's own.
    """
    write, calls = spelling or p.primitive_of(node).spelled, _Calls()
    with Setting(recorder, calls):
        result: Node = write(sys.modules["gradatim"], *map(calls.adopt, args), **node.params)._value
    assert result.type is node.type
    return result
