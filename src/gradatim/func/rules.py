"""Record the rule of a `custom_jvp` as a graph, so that the planner can carry it to any order."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NoReturn

from gradatim.autodiff.custom import CUSTOM, JvpRule, rules_in
from gradatim.autodiff.planner import lower
from gradatim.core.context import Setting, enable_grad, recorder
from gradatim.core.conversion import taped_node
from gradatim.core.tensor import Tensor
from gradatim.eager.opacity import shows_more_than_the_graph
from gradatim.eager.walk import Walk
from gradatim.func.subtrace import Subtrace
from gradatim.ir import Graph, Node, Type, dependents, placeholder, rebuild, toposort
from gradatim.ir.bodies import bodies_in
from gradatim.tracing.trace import Trace

#: From the primals and their tangents to the tangent of each result.
Rule = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


@dataclass
class _Family:
    """The rules met since the outermost call, which may call one another."""

    #: Where that call is. An operator's body has no such trace, and nothing outside it.
    trace: Trace | None
    rules: dict[Hashable, JvpRule] = field(default_factory=dict)
    #: The tensors of `trace` that the rules read, by the nodes that stand for them.
    read: dict[Node, Tensor] = field(default_factory=dict)

    def promised(self, name: str, key: Hashable, rule: Rule, types: Sequence[Type]) -> JvpRule:
        started = False

        def record() -> Graph:
            nonlocal started
            if started:
                raise TypeError(
                    f"{name}: its rule differentiates the function that it is the rule of."
                )
            started = True
            try:
                with Setting(_family, self):
                    return _recorded(name, self, rule, types)
            finally:
                started = False

        return self.rules.setdefault(key, JvpRule(record))


#: Set while a rule is being recorded.
_family: ContextVar[_Family | None] = ContextVar("family", default=None)


def for_an_operator(name: str, key: Hashable, rule: Rule, types: Sequence[Type]) -> JvpRule:
    """Return the rule known by `key`, for primals of these types. It is recorded when needed."""
    family = _family.get()
    # An operator's graph is kept, so it can't share a rule that reads from one trace.
    return (family if family and not family.trace else _Family(None)).promised(
        name, key, rule, types
    )


def for_a_trace(
    trace: Trace, name: str, key: Hashable, rule: Rule, types: Sequence[Type]
) -> tuple[JvpRule, list[Tensor]] | None:
    """Return the rule and its further primals, which it reads from outside. `None` if it can't."""
    if family := _family.get():
        # The outermost call asks for them all.
        return family.promised(name, key, rule, types), []
    family = _Family(trace)
    jvp_rule = family.promised(name, key, rule, types)
    try:
        rules = jvp_rule.family()
    except Exception:
        # The tape runs such a rule on real values, and reports whatever is really wrong with it.
        return None
    if not family.read:
        return jvp_rule, []
    bodies = [b for r in rules for n in toposort(r.graph.outputs) for b in bodies_in(n.params)]
    if any(rules_in(body.nodes) for body in bodies):
        # What the rules read can't be passed on inside a closed graph.
        return None
    return _closed(rules, tuple(family.read))[jvp_rule], list(family.read.values())


def _closed(rules: Sequence[JvpRule], read: tuple[Node, ...]) -> dict[JvpRule, JvpRule]:
    """Return `rules`, each of which takes `read` after its primals and passes it to the others."""

    def passing_on(node: Node, args: list[Node]) -> Node | None:
        if node.op is not CUSTOM:
            return None
        params = {**node.params, "jvp_rule": closed[node.params["jvp_rule"]]}
        return Node(CUSTOM, (*args, *read), params, node.type)

    def close(graph: Graph) -> JvpRule:
        half, unused = len(graph.inputs) // 2, [placeholder(node.type) for node in read]
        inputs = (*graph.inputs[:half], *read, *graph.inputs[half:], *unused)
        return JvpRule(lambda: Graph(inputs, tuple(rebuild(graph.outputs, passing_on))))

    closed = {rule: close(rule.graph) for rule in rules}
    return closed


def _recorded(name: str, family: _Family, rule: Rule, types: Sequence[Type]) -> Graph:
    def refuse(*args: object) -> NoReturn:
        raise TypeError(
            f"{name}: inside an operator, its rule can't read a tensor or an array from outside, "
            "draw random numbers, or use a hook or a PyLayer. Call it from a plain function."
        )

    trace = Subtrace(f"the rule of {name}", draw=refuse, unknown="isn't known when it is recorded")
    own, tensors = zip(*[trace.argument(type) for type in (*types, *types)], strict=True)
    inputs, steps = tuple(x.node for x in own), [x.step for x in own if x.step]
    with Setting(recorder, family.trace), trace.recording(may_write=True), enable_grad():
        results = rule(tensors[: len(types)], tensors[len(types) :])
        results = [result._local() for result in results]
    captured = [input for input in trace.inputs.values() if input not in own]
    walk = Walk([y._step for y in results if y._step], steps)
    if any(x.step or not family.trace for x in captured) or trace.writes:
        refuse()
    if shows_more_than_the_graph(walk, trace):
        refuse()
    family.read.update({input.node: input.outer for input in captured})
    outputs, _ = lower([taped_node(y) for y in results], final=False)
    if any(node.op is CUSTOM for node in dependents(outputs, inputs[len(types) :])):
        raise TypeError(f"{name}: inside an operator, its rule can't give a tangent to another.")
    return Graph(inputs, tuple(outputs))
