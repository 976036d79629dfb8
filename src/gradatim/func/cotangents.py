"""Forward mode through a custom backward step is that step's own derivative, for its cotangent.

A step that cuts the cotangent's history has none, which must not pass for a derivative of zero.
"""

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM
from gradatim.core.tape import RESULT
from gradatim.core.tensor import Tensor
from gradatim.func.subtrace import Subtrace
from gradatim.ir import Node, toposort
from gradatim.ir.graph import BUNDLE


def carries_cotangent(tensor: Tensor) -> bool:
    """Whether `tensor` is computed from a seed that forward mode is about to differentiate for."""
    trace = tensor._home
    return isinstance(trace, Subtrace) and tensor._value in _carriers(trace, [tensor])


def _carriers(trace: Subtrace, tensors: Sequence[Tensor]) -> set[Node]:
    found = set(trace.cotangents)
    for node in toposort(tensor._value for tensor in tensors if found):
        if not found.isdisjoint(node.args) and (node.type.inexact or node.type is BUNDLE):
            found.add(node)
    return found


def check_history(trace: Subtrace, gradients: Sequence[Tensor]) -> None:
    """Raise unless the tape follows each way in which `gradients` depend on the seeds."""
    carriers = _carriers(trace, gradients)
    pending = [gradient._value for gradient in gradients]
    while pending:
        node = pending.pop()
        if node not in carriers:
            continue
        carriers.remove(node)
        step = trace.steps.get(node)
        call = step.parents[0] if step and step.rule is RESULT else None
        if call and call.rule and call.rule.opaque:
            # The graph is cut inside a custom step, and the step stands in for what is missing.
            pending += [n for parent in call.parents if parent for n in trace.nodes_of(parent)]
        elif node.op is CUSTOM:
            pending += node.args[1:]
        elif node.op is p.stop_gradient:
            raise TypeError(
                "Forward mode differentiates the backward step of each PyLayer and hook, but one "
                "detaches its gradient or computes under no_grad. Let it keep the history, write "
                "the rule with gd.func.custom_jvp, or use reverse mode."
            )
        else:
            pending += node.args
