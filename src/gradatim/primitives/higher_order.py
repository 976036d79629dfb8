"""What the transforms need of a primitive with bodies. The primitives are in `control`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from gradatim.ir import Array, Graph, Node
from gradatim.primitives.tuples import Masked, MultipleResults

__all__ = ["BodyCompiler", "ControlFlow", "HigherOrder", "JetRule", "Jets"]

#: Derivatives of some values, each by the position of its value and by which derivative it is.
Jets: TypeAlias = Mapping[tuple[int, Hashable], Masked]
#: Gives the derivatives of a body's outputs from those of its inputs.
JetRule: TypeAlias = Callable[[Graph, Jets], Jets]
BodyCompiler: TypeAlias = Callable[[Graph], Callable[..., Sequence[Array]]]


class HigherOrder(MultipleResults):
    """A primitive with bodies among its params. What they capture is among its arguments."""

    def mapped(
        self, node: Node, args: Sequence[Node], rewrite: Callable[[Graph], Sequence[Node]]
    ) -> Node:
        """Return the call with other arguments, and with what `rewrite` gives for each body."""
        raise NotImplementedError

    def runner(self, compile: BodyCompiler, **params: Any) -> Callable[..., Sequence[Array]]:
        """Return the function that computes the results, with bodies made by `compile`."""
        raise NotImplementedError


class ControlFlow(HigherOrder):
    """It only decides which body runs on which values. A body has an input for each argument."""

    def push(self, node: Node, given: Jets, rule: JetRule) -> Jets:
        """Carry derivatives of the arguments to the results, all in one run of the bodies."""
        raise NotImplementedError
