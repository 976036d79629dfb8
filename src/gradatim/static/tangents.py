"""Forward derivatives as they are recorded, and how every recorded derivative is worked out."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence

from gradatim import primitives as p
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.requests import GRADIENT, Request
from gradatim.autodiff.support import Supports
from gradatim.autodiff.variables import without_detours
from gradatim.ir import Node, Op, decompose, pick, rebuild, toposort
from gradatim.ir.graph import BUNDLE, PICK

#: The tangents of some outputs. Its arguments are laid out as a `Request`'s, with a seed for
#: each input.
TANGENT = Op("tangent")
DERIVATIVES = (GRADIENT, TANGENT)


def record_tangents(request: Request) -> list[Node]:
    """Return a node for the tangent of each output."""
    params = {"counts": tuple(len(group) for group in request)}
    call = Node(TANGENT, tuple(node for group in request for node in group), params, BUNDLE)
    return [pick(call, index, y.type) for index, y in enumerate(request.outputs)]


def _tangents(request: Request) -> list[Node]:
    seeds: dict[Node, Node] = {}
    for x, seed in zip(request.inputs, request.seeds, strict=True):
        seeds[x] = p.add(seeds[x], seed) if x in seeds else seed
    found = linearize(request.outputs, seeds, set(request.cuts), jvp=Supports().jvp)
    return [t or p.full(y.type, 0) for t, y in zip(found, request.outputs, strict=True)]


def expand(
    outputs: Sequence[Node], apart: Collection[Node] = (), postponed: Container[Node] = ()
) -> list[Node]:
    """Return `outputs` in primitives, with each derivative worked out unless it is `postponed`.

    The values in `apart`, like those that derivatives name, are kept apart from equal ones.
    """
    calls = [node for node in toposort(outputs) if node.op in DERIVATIVES]
    requests = [Request.of(call) for call in calls]
    named = {*apart, *[node for request in requests for node in (*request.inputs, *request.cuts)]}
    left: set[Node] = set()

    def mark(old: Node, new: Node) -> Node:
        if old in postponed:
            left.add(new)
        # The planner's own tags count up from zero.
        return p.variable(new, tag=-1 - old.serial) if old in named else new

    answers: dict[Node, list[Node]] = {}

    def answer(node: Node, args: list[Node]) -> Node | None:
        if node.op in DERIVATIVES and node not in left:
            request = Request.of(node, args)
            answers[node] = request.in_reverse() if node.op is GRADIENT else _tangents(request)
        if node.op is PICK and node.args[0] in answers:
            index: int = node.params["index"]
            return answers[node.args[0]][index]
        return None

    return rebuild(decompose(outputs, mark, without_detours(requests)), answer)


def without_tangents(outputs: Sequence[Node]) -> Sequence[Node]:
    """Work out the forward derivatives, and leave every gradient that can wait to the planner."""
    nodes = toposort(outputs)
    beneath = set(toposort(node for node in nodes if node.op is TANGENT))
    if not beneath:
        return outputs
    return expand(outputs, postponed={n for n in nodes if n.op is GRADIENT and n not in beneath})
