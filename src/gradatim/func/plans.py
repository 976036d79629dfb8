"""The planned graph of a subtrace. A later call that records the same operations shares it."""

from collections.abc import Callable, Hashable, Sequence, Set

from gradatim.autodiff.custom import CUSTOM
from gradatim.autodiff.jacobian import Jacobian
from gradatim.autodiff.planner import lower
from gradatim.core.dispatch import Specialization, remember
from gradatim.func.subtrace import Input
from gradatim.ir import INPUT, Graph, Node, Type, placeholder, toposort
from gradatim.ir.fingerprints import fingerprint

_MOST_PLANS = 128
#: A plan keeps its graphs alive, so a long record, which is seldom repeated, is not kept.
_MOST_NODES = 2000


class SubtracePlan:
    """`outputs` in primitives, with their gradients worked out, and the functions made of that."""

    def __init__(
        self, name: str, outputs: Sequence[Node], inputs: Sequence[Input], tracked: Set[Input]
    ) -> None:
        lowered, self.notes = lower(outputs, final=False)
        read = set(toposort(lowered))
        #: The positions of the inputs that the graph takes: all that it reads, and the `tracked`.
        self.kept = [index for index, i in enumerate(inputs) if i.node in read or i in tracked]
        self.graph = Graph(tuple(inputs[index].node for index in self.kept), tuple(lowered))
        self._name = name
        self._functions: dict[Hashable, Specialization] = {}
        self._jacobians: dict[Hashable, Jacobian] = {}

    def function(self, key: Hashable, make: Callable[[], Graph]) -> Specialization:
        """Return the operator for the graph that `make` derives, and that `key` names."""
        found: Specialization = self._functions.get(key) or remember(
            self._functions, key, Specialization(self._name, make())
        )
        return found

    def jacobian(self, index: int, inputs: tuple[Node | Type, ...]) -> Jacobian:
        """Return the Jacobian of one output. A type among the `inputs` stands for an unused one."""
        key = (index, inputs)
        if key not in self._jacobians:
            nodes = [x if isinstance(x, Node) else placeholder(x) for x in inputs]
            self._jacobians[key] = Jacobian(self.graph.outputs[index], nodes)
        return self._jacobians[key]


_plans: dict[Hashable, SubtracePlan] = {}


def plan_for(
    name: str, outputs: Sequence[Node], inputs: Sequence[Input], tracked: Set[Input]
) -> SubtracePlan:
    key = _fingerprint(outputs, inputs, tracked)
    if key is None:
        return SubtracePlan(name, outputs, inputs, tracked)
    plan: SubtracePlan = _plans.get((name, key)) or remember(
        _plans, (name, key), SubtracePlan(name, outputs, inputs, tracked), _MOST_PLANS
    )
    return plan


def _fingerprint(
    outputs: Sequence[Node], inputs: Sequence[Input], tracked: Set[Input]
) -> Hashable | None:
    """Return what is equal for two records just when one can stand for the other."""
    nodes = toposort(outputs, {input.node for input in inputs})
    # A custom rule is recorded anew on each call.
    if len(nodes) > _MOST_NODES or any(node.op is INPUT or node.op is CUSTOM for node in nodes):
        return None
    structure, constants = fingerprint(outputs, [input.node for input in inputs])
    if any(node.type.size > _MOST_NODES for node in constants):
        return None
    values = [node.params["value"].tobytes() for node in constants]
    return structure, *[(input.batched, input in tracked) for input in inputs], *values
