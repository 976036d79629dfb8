"""A value that carries a user's first-order rule in the graph, as a primitive carries its own."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.autodiff.batching import batch
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.rows import row_axes
from gradatim.ir import Array, Graph, Node, Op, Type, dependents, placeholder, rebuild, toposort
from gradatim.ir.bodies import with_nested
from gradatim.ir.locks import cached_property

# Rules that go on making new rules never close.
_MOST_RULES = 16


class JvpRule:
    """A rule, as a graph from the primals and then their tangents to each result's tangent.

    The graph is made when it is first needed, since it usually holds the rule itself.
    """

    def __init__(self, make: Callable[[], Graph]) -> None:
        self._make = make
        self._batched: dict[Any, JvpRule] = {}
        #: For each result, the labels of each primal.
        self._labels: list[list[p.Labels]] | None = None

    @cached_property
    def graph(self) -> Graph:
        return self._make()

    def _halves(self) -> tuple[Sequence[Node], Sequence[Node]]:
        inputs = self.graph.inputs
        return inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]

    def family(self) -> list[JvpRule]:
        """Return this rule and all that its higher orders need. Raise if there is no end."""
        found = [self]
        for rule in found:
            found += [x for x in rules_in(toposort(rule.graph.outputs)) if x not in found]
            if len(found) > _MOST_RULES:
                raise TypeError(f"A custom rule leads to more than {_MOST_RULES} others.")
        return found

    def tangent(self, index: int, primals: Sequence[Node], tangents: p.Tangents) -> Node | None:
        """Apply the rule. It is linear, so its own derivative is itself with symbolic zeros."""
        own_primals, own_tangents = self._halves()
        moving = {own: given for own, given in zip(own_tangents, tangents, strict=True) if given}
        seeds = {own: placeholder(own.type) for own in moving}
        (linear,) = linearize([self.graph.outputs[index]], seeds)
        known = dict(zip(own_primals, primals, strict=True))
        known |= {own: p.full(own.type, 0) for own in own_tangents}
        known |= {seeds[own]: given for own, given in moving.items()}
        return linear and rebuild([linear], known=known)[0]

    def batched(self, flags: tuple[bool, ...], size: int) -> JvpRule:
        made = JvpRule(lambda: batch(self.graph, flags * 2, size))
        return self._batched.setdefault((flags, size), made)

    def labels(self, index: int) -> list[p.Labels]:
        """Return where each axis of each primal goes, at every order.

        A rule may apply itself, so the labels are found by fixed-point iteration. They start as
        those of the tangents, and an axis loses its label if the primal's differs.
        """
        if self._labels is None:
            rules = [rule for rule in self.family() if rule._labels is None]
            for rule in rules:
                rule._labels = rule._followed(first=True)
            while changed := [(r, new) for r in rules if (new := r._followed(False)) != r._labels]:
                for rule, new in changed:
                    rule._labels = new
        assert self._labels is not None
        return self._labels[index]

    def _followed(self, first: bool) -> list[list[p.Labels]]:
        primals, tangents = self._halves()
        outputs = self.graph.outputs
        if first:
            return [[labels_between(t, y, (None,) * t.ndim) for t in tangents] for y in outputs]
        return [
            [
                tuple(
                    a if a == b else None
                    for a, b in zip(old, labels_between(x, y, old), strict=True)
                )
                for x, old in zip(primals, labels, strict=True)
            ]
            for y, labels in zip(outputs, self._labels or (), strict=True)
        ]


def labels_between(x: Node, y: Node, unreached: p.Labels) -> p.Labels:
    """Return where each axis of `x` goes in `y`, or `unreached` if no derivative gets there."""
    path = dependents([y], [x])
    if not path:
        return unreached
    apart = row_axes(x, path).apart
    return tuple(apart[axis][y] if axis in apart else None for axis in range(x.ndim))


class Custom(p.Primitive):
    """Its first argument, with the derivative for the others that `jvp_rule` gives at `index`."""

    def result_type(self, value: Type, *primals: Type, jvp_rule: JvpRule, index: int) -> Type:
        return value

    def evaluator(self, *types: Type, **params: Any) -> Callable[..., Array]:
        return lambda value, *primals: value

    def labels(self, node: Node) -> list[p.Labels]:
        return [tuple(range(node.ndim)), *node.params["jvp_rule"].labels(node.params["index"])]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        flags = tuple(new.ndim > old.ndim for new, old in zip(args, node.args, strict=True))
        jvp_rule = node.params["jvp_rule"].batched(flags[1:], size)
        value = p.broadcast(args[0], shape=(size, *node.shape))
        return self(value, *args[1:], jvp_rule=jvp_rule, index=node.params["index"])

    def jvp(self, node: Node, tangents: p.Tangents) -> Node | None:
        jvp_rule: JvpRule = node.params["jvp_rule"]
        return jvp_rule.tangent(node.params["index"], node.args[1:], tangents[1:])


CUSTOM = Custom("custom")
#: The primitives that give their first argument, and matter only to derivatives.
MARKERS = (p.variable, p.stop_gradient, CUSTOM)


def without_markers(outputs: Sequence[Node], markers: Container[Op] = MARKERS) -> list[Node]:
    """Drop what only matters to derivatives that are still to be taken."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if isinstance(node.op, p.CustomCall) and CUSTOM in markers:
            graph = node.op.graph(node)
            return p.pack(
                Graph(graph.inputs, tuple(without_markers(graph.outputs, markers))).apply(args)
            )
        if isinstance(node.op, p.Composite) and p.stop_gradient in markers:
            expanded = node.op.expanded(*args, **node.params)
            return rebuild([expanded], replace, {arg: arg for arg in args})[0]
        if isinstance(node.op, p.HigherOrder):
            return node.op.mapped(node, args, lambda body: without_markers(body.outputs, markers))
        return args[0] if node.op in markers else None

    return rebuild(outputs, replace)


def rules_in(nodes: Iterable[Node]) -> list[JvpRule]:
    """Return the custom rules of `nodes`, and of their bodies."""
    return list(dict.fromkeys(n.params["jvp_rule"] for n in with_nested(nodes) if n.op is CUSTOM))


def has_forward_mode(nodes: Iterable[Node]) -> bool:
    """Whether no custom rule among `nodes` is for reverse mode alone."""
    tangents = with_nested(toposort(y for rule in rules_in(nodes) for y in rule.graph.outputs))
    return all(getattr(node.op, "has_forward_mode", True) for node in tangents)
