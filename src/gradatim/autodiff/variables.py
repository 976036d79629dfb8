"""Give each value that a gradient is asked for a node of its own, apart from equal values."""

import itertools
from collections.abc import Callable, Sequence

from gradatim import primitives as p
from gradatim.autodiff import diagonals
from gradatim.autodiff.requests import GRADIENT, Request
from gradatim.ir import Node, consumers, decompose, rebuild, toposort
from gradatim.ir.graph import PICK

_tags = itertools.count()

#: The names of the operators whose first two arguments are one value, computed along two paths. The
#: first path skips the other arguments. In a partial detour, they still get their own gradients.
DETOUR, PARTIAL_DETOUR = "gradatim.detour", "gradatim.partial_detour"


def without_detours(requests: Sequence[Request]) -> Callable[[Node, list[Node]], Node | None]:
    """Return a rule for `decompose` that replaces each detour past a node that `requests` need."""
    cuts = {node for request in requests for node in request.cuts}
    needed = {PARTIAL_DETOUR: cuts, DETOUR: cuts.union(*[request.inputs for request in requests])}

    def plain_path(node: Node, args: list[Node]) -> Node | None:
        named = needed.get(node.op.name)
        return args[1] if named and not named.isdisjoint(node.args[2:]) else None

    return plain_path


def mark_variables(outputs: Sequence[Node]) -> tuple[list[Node], dict[Node, str]]:
    """Decompose, keeping each value that a request names apart from equal ones.

    Also return the name of the operator that each primitive came from.
    """
    requests = [Request.of(node) for node in toposort(outputs) if node.op is GRADIENT]
    named = {node for request in requests for node in (*request.inputs, *request.cuts)}
    names: dict[Node, str] = {}

    def mark(old: Node, new: Node) -> Node:
        if requests:
            call = old.args[0] if old.op is PICK else old
            names.update(dict.fromkeys(toposort([new], names), call.op.name))
        return p.variable(new, tag=next(_tags)) if old in named else new

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op.name == diagonals.NAME:
            return Node(diagonals.WITH_DIAGONAL, tuple(args), {}, node.type)
        return plain_path(node, args)

    plain_path = without_detours(requests)
    marked = diagonals.read_diagonals(decompose(outputs, mark, replace))
    return (_merge_variables(marked) if len(named) > 1 else marked), names


def _merge_variables(outputs: Sequence[Node]) -> list[Node]:
    """Make one variable of two, where the first is only passed on to the second.

    That is what `lambda x: grad(f)(x)` does. Nested n deep, it then asks for one derivative of
    order n, and not for a mixed one with 2ⁿ below it.
    """
    nodes, results = toposort(outputs), set(outputs)
    readers = consumers(nodes)
    requests = [Request.of(node) for node in nodes if node.op is GRADIENT]
    cuts = {cut for request in requests for cut in request.cuts}
    read = results.union(cuts, *[(*request.outputs, *request.seeds) for request in requests])
    merged = set()
    for node in nodes:
        if node.op is p.variable and node not in read:
            users = [reader for reader in readers[node] if reader.op is not GRADIENT]
            if len(users) == 1 and users[0].op is p.variable and users[0] not in cuts:
                merged.add(users[0])
    return rebuild(outputs, lambda node, args: args[0] if node in merged else None)
