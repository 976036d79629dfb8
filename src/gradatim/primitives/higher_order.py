"""What the transforms need of a primitive with bodies. The primitives are in `control`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from gradatim.ir import Array, Graph, Node
from gradatim.primitives.tuples import Masked, MultipleResults

__all__ = ["BodyCompiler", "ControlFlow", "CustomCall", "HigherOrder", "JetRule", "Jets"]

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


class CustomCall(HigherOrder):
    """A call of a graph, with derivatives that are not the graph's own.

    Like a custom rule, it matters only to derivatives, and is inlined once they are all taken.
    """

    expands = True

    def graph(self, node: Node) -> Graph:
        """Return the graph from the arguments to the results."""
        raise NotImplementedError


class ControlFlow(HigherOrder):
    """It only decides which body runs on which values. A body has an input for each argument."""

    def push(self, node: Node, given: Jets, rule: JetRule) -> Jets:
        """Carry derivatives of the arguments to the results, all in one run of the bodies."""
        raise NotImplementedError
