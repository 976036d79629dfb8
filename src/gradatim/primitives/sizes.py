"""Primitives for symbolic sizes. Once the sizes are numbers, neither is left in a graph."""

from collections.abc import Sequence
from typing import Any

from gradatim.ir import DType, Node, Shape, Type, array_type, constant
from gradatim.ir.sizes import may_equal, symbolic
from gradatim.primitives.base import Labels, Primitive
from gradatim.primitives.structural import Linear, broadcast

__all__ = ["fit", "size"]


class Fit(Linear):
    """The same value, with a shape that has to turn out equal to its own."""

    def result_type(self, x: Type, *, shape: Shape) -> Type:
        if len(shape) != len(x.shape) or not all(map(may_equal, x.shape, shape)):
            raise ValueError(f"{self.name}: the shapes {x.shape} and {shape} must be equal.")
        return array_type(shape, x.dtype)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def simplify(self, type: Type, x: Node, *, shape: Shape) -> Node | None:
        return x if x.type is type else None

    def spelled(self, xp: Any, x: Any, *, shape: Shape) -> Any:
        return xp.broadcast_to(x, shape)

    def labels(self, node: Node) -> list[Labels]:
        return [tuple(range(node.ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], shape=(size, *node.shape))

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, shape=node.args[0].shape)


class SizeValue(Primitive):
    """A size, as a scalar."""

    differentiable = False

    def result_type(self, *, size: int, dtype: DType) -> Type:
        return array_type((), dtype)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def simplify(self, type: Type, *, size: int, dtype: DType) -> Node | None:
        return None if symbolic(size) else constant(size, dtype)

    def spelled(self, xp: Any, *, size: int, dtype: DType) -> Any:
        return xp.asarray(size, dtype=dtype)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return broadcast(node, shape=(size,))


fit = Fit("fit")
size = SizeValue("size")
