"""Record the rule of a `custom_jvp` as a graph, so that the planner can carry it to any order."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar

from gradatim.autodiff.custom import CUSTOM, Slopes
from gradatim.autodiff.planner import lower
from gradatim.core.context import Setting, enable_grad, recorder
from gradatim.core.conversion import taped_node
from gradatim.core.tensor import Tensor
from gradatim.eager.opacity import shows_more_than_the_graph
from gradatim.eager.walk import Walk
from gradatim.func.steps import leaf_of
from gradatim.ir import Graph, Type, dependents, placeholder
from gradatim.tracing.trace import Trace

#: From the primals and their tangents to the tangent of each result.
Rule = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]

#: While a rule is being recorded: those met since the outermost call, which it may call again.
_met: ContextVar[dict[Hashable, Slopes] | None] = ContextVar("met", default=None)


def promised(name: str, key: Hashable, rule: Rule, types: Sequence[Type]) -> Slopes:
    """Return the rule known by `key`, for primals of these types. It is recorded when needed."""
    met = _met.get() or {}
    started = False

    def record() -> Graph:
        nonlocal started
        if started:
            raise TypeError(f"{name}: its rule differentiates the function that it is the rule of.")
        started = True
        try:
            with Setting(_met, met):
                return _recorded(name, rule, types)
        finally:
            started = False

    return met.setdefault(key, Slopes(record))


def is_sound(slopes: Slopes) -> bool:
    """Whether a rule, with all that it calls, can stand in a graph."""
    if _met.get():
        # The outermost call asks for them all.
        return True
    try:
        slopes.family()
    except Exception:
        # The tape runs such a rule on real values, and reports whatever is really wrong with it.
        return False
    return True


class _RuleTrace(Trace):
    has_rows = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._parent = recorder.get()

    def uses(self, holder: object) -> None:
        if self._parent:
            self._parent.uses(holder)


def _recorded(name: str, rule: Rule, types: Sequence[Type]) -> Graph:
    trace = _RuleTrace(f"the rule of {name}")
    inputs = tuple(placeholder(type) for type in (*types, *types))
    with Setting(recorder, trace), enable_grad():
        tensors = [
            leaf_of(trace, node) if node.type.inexact else trace.adopt(node) for node in inputs
        ]
        steps = [tensor._step for tensor in tensors if tensor._step]
        results = rule(tensors[: len(types)], tensors[len(types) :])
    walk = Walk([y._step for y in results if y._step], steps)
    if trace.outsiders or trace.arrays or trace.suppliers or shows_more_than_the_graph(walk, trace):
        raise TypeError(
            f"{name}: inside an operator, its rule can't read a tensor or an array from outside, "
            "draw random numbers, or use a hook or a PyLayer. Call it from a plain function."
        )
    nodes = [taped_node(y) for y in results]
    outputs, _ = lower(nodes, final=False)
    if any(node.op is CUSTOM for node in dependents(outputs, inputs[len(types) :])):
        raise TypeError(f"{name}: inside an operator, its rule can't give a tangent to another.")
    return Graph(inputs, tuple(outputs))
