"""The values on which a pattern may rest: constants, and the indices that a function is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.backends.numpy import evaluator_of, to_python
from gradatim.ir import CONSTANT, INPUT, Array, Node, toposort
from gradatim.ir.bodies import with_nested


def _is_plain(node: Node) -> bool:
    """Whether it runs no Python of the user's, and no solver."""
    return not isinstance(node.op, p.CustomCall) and not any(map(callable, node.params.values()))


def _but_indices(node: Node) -> Sequence[Node]:
    # The mask of the entries that a write replaces is its index in another form.
    return () if node.op is p.last_write else node.args


class Known:
    """Evaluates nodes on demand. The inputs in `given` may be read, and are then `pinned`."""

    def __init__(self, given: Mapping[Node, Array]) -> None:
        self._given = given
        self._knowable: dict[Node, bool] = dict.fromkeys(given, True)
        self._values: dict[Node, Any] = {}
        #: The inputs whose values the pattern is valid for, and for no others.
        self.pinned: dict[Node, Array] = {}

    def is_knowable(self, node: Node) -> bool:
        for step in toposort([node], self._knowable):
            self._knowable[step] = (
                step.op is not INPUT
                and all(self._knowable[arg] for arg in step.args)
                and all(map(_is_plain, with_nested([step])))
            )
        return self._knowable[node]

    def value(self, node: Node, pin: bool = False) -> Array | None:
        """Return the value of `node`, or `None` if it may vary. Only `pin` reads a new input."""
        if not self.is_knowable(node):
            return None
        if not pin and any(x.op is INPUT for x in toposort([node], self._values, _but_indices)):
            return None
        for step in toposort([node], self._values):
            self._values[step] = self._evaluated(step, [self._values[arg] for arg in step.args])
        value: Array = self._values[node]
        return value

    def _evaluated(self, node: Node, args: list[Any]) -> Any:
        if node.op is INPUT:
            return self.pinned.setdefault(node, self._given[node].copy())
        if node.op is CONSTANT:
            return node.params["value"]
        if node.op is p.position:
            # A bad index may be in a branch that is never taken. If not, the passes raise.
            return args[0].astype(p.INDEX) % max(node.params["size"], 1)
        return evaluator_of(node, [arg.type for arg in node.args], node.params, to_python)(*args)
