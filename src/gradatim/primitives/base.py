"""What every primitive declares."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from gradatim.ir import CONSTANT, Array, Node, Op, Type, constant, intern, pick
from gradatim.ir.graph import PICK
from gradatim.ir.sizes import symbolic

__all__ = [
    "Composite",
    "Labels",
    "LinearInRest",
    "Linearity",
    "Primitive",
    "Tangents",
    "primitive_of",
]

#: For each axis of an argument: the axis of the result that it runs along, a negative number if
#: it is summed away (equal numbers are summed together), or `None` if its entries move or mix.
Labels: TypeAlias = tuple[int | None, ...]
#: One tangent for each argument. `None` is a symbolic zero.
Tangents: TypeAlias = Sequence[Node | None]

_LARGEST_FOLDED = 64


class Linearity(enum.Enum):
    NONLINEAR = enum.auto()
    #: Linear in all its floating-point arguments together, like `add`.
    LINEAR = enum.auto()
    #: Linear in each of its two arguments, like `mul`.
    BILINEAR = enum.auto()


class Primitive(Op):
    """An operation with a type rule, a NumPy evaluation and first-order rules only.

    Calling one gives a simplified, interned node, so equal expressions are one node.
    """

    linearity = Linearity.NONLINEAR
    commutative = False
    #: Whether its transpose only moves or copies entries, so that it applies to a mask too.
    transposes_masks = False
    #: False if it is a tangent that can be transposed, but not computed.
    has_forward_mode = True
    #: True if it has no evaluator, and NumPy runs the primitives that it expands to.
    expands = False

    def __init__(self, name: str) -> None:
        super().__init__(f"{name}_p")

    def __call__(self, *args: Node, **params: Any) -> Node:
        type = self.result_type(*[arg.type for arg in args], **params)
        simpler = self.simplify(type, *args, **params)
        if simpler is not None:
            return simpler
        if _are_constants(args, type, params) and self._folds(type, args):
            with np.errstate(all="ignore"):
                values = [arg.params["value"] for arg in args]
                return constant(self.evaluator(*[arg.type for arg in args], **params)(*values))
        serials = [arg.serial for arg in args]
        if self.commutative:
            serials.sort()
        return intern((self, *serials, *params.items()), self, args, params, type)

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        """Whether the result should be computed at once, if all the arguments are constants."""
        return type.size <= _LARGEST_FOLDED

    def with_args(self, node: Node, args: Sequence[Node]) -> Node:
        return self(*args, **node.params)

    def check(self, node: Node) -> None:
        expected = self.result_type(*[arg.type for arg in node.args], **node.params)
        if expected is not node.type:
            raise TypeError(f"{self.name}: its result is {expected}, not {node.type}.")

    def result_type(self, *types: Any, **params: Any) -> Type:
        """Return the type of the result, or raise if the arguments don't fit."""
        raise NotImplementedError

    def evaluator(self, *types: Any, **params: Any) -> Callable[..., Array]:
        """Return the function that computes the result with NumPy, and writes to no argument."""
        raise NotImplementedError

    def spelled(self, xp: Any, *args: Any, **params: Any) -> Any:
        """Compute the result with the functions of `xp`, a namespace like `gradatim`.

        It turns programs back into operators, and runs them on other engines.
        """
        return getattr(xp, self.name.removesuffix("_p"))(*args, **params)

    def simplify(self, type: Type, *args: Any, **params: Any) -> Node | None:
        """Return a simpler node with the same IEEE meaning, if there is one."""
        return None

    def labels(self, node: Node) -> list[Labels]:
        """Say where each axis of each argument goes. By default, entries may mix in any way."""
        return [(None,) * arg.ndim for arg in node.args]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        """Return `size` results along a new first axis.

        An argument has that axis too, or is shared by all the results. At least one has it.
        """
        raise NotImplementedError(f"{self.name} has no batching rule.")

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        """Return the tangent of the result, linear in `tangents`. At least one is present."""
        raise NotImplementedError(f"{self.name} has no derivative.")

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        """Return the cotangent of argument `index`, in which the node is linear."""
        raise TypeError(f"{self.name} is not linear in argument {index}, so it has no transpose.")


def _are_constants(args: Sequence[Node], type: Type, params: dict[str, Any]) -> bool:
    return all(arg.op is CONSTANT for arg in args) and not symbolic((type.shape, *params.values()))


class LinearInRest(Primitive):
    """Linear in each argument but the first, as `solve(a, b)` is in `b`."""

    def nonlinear(self, node: Node) -> int:
        """Return how many arguments come before the linear ones."""
        return 1


class Composite(Primitive):
    """Made of other primitives, but with rules that hold where theirs would fail.

    It is expanded once no more derivatives will be taken, so no backend meets it.
    """

    expands = True

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def expanded(self, *args: Any, **params: Any) -> Node:
        raise NotImplementedError


def mixing(ndim: int, axis: int) -> Labels:
    """Return the labels of an argument whose entries move or mix along `axis` alone."""
    return tuple(None if other == axis else other for other in range(ndim))


class _Pick(Primitive):
    """The rules of `ir.pick`. Those of the call do the work."""

    def __call__(self, *args: Node, **params: Any) -> Node:
        return pick(args[0], params["index"])

    def evaluator(self, call: Type, *, index: int) -> Callable[..., Array]:
        return itemgetter(index)

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(*args, **node.params)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (packed,), index = tangents, node.params["index"]
        return pick(packed, index) if packed and index in packed.params["indices"] else None


_PICK_RULES = _Pick("pick")


def primitive_of(node: Node) -> Primitive:
    """Return the primitive that `node` applies."""
    if not isinstance(node.op, Primitive):
        if node.op is PICK:
            return _PICK_RULES
        raise TypeError(f"Expected a primitive, got {node.op.name}. Decompose the graph first.")
    return node.op
