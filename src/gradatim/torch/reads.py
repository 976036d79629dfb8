"""The values of lazy tensors, computed when Python asks for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradatim.torch.calls import Gradient, Refusal, Result, on_pytorch, usual_context
from gradatim.torch.graph import Node, Structure, Type, type_of
from gradatim.torch.lazy import Lazy, make_real, with_spent_history
from gradatim.torch.programs import NotFinite, Task, computed, in_layout
from gradatim.torch.runs import current
from gradatim.torch.snapshots import Snapshot

#: A result of this many entries is computed along with others, in case it is read later.
_SMALL = 64


def result_of(node: Node) -> Result | None:
    """Return what its call says of a computed node, unless it is a gradient."""
    call, index = (node.args[0].call, node.call) if type(node.call) is int else (node.call, 0)
    return None if type(call) is Gradient else call.results[index]


def by_products(structure: Structure) -> list[Node]:
    """Return the nodes that the user still holds and will probably read, such as the losses."""
    wanted = []
    for node in structure.nodes:
        if node.handle() is not None or node.aliases:
            type_ = node.type
            if not type_ or not node.args or node.base or node.value is not None:
                continue
            held = any(holder() is not None for holder in (node.handle, *node.aliases))
            if held and (type_.size <= _SMALL or not type_.requires_grad):
                wanted.append(node)
    return wanted


def _compute(node: Node) -> None:
    known = structure = Structure([node])
    if any(n.value is not None and n.args for n in structure.nodes):
        known = Structure([node], lambda n: n.value is not None and not n.snapshot)
    bundles = [n for n in known.nodes if type(n.call) is Gradient]
    if not bundles and not any(map(_needs_gradient, known.inputs)):
        # Arithmetic on results, as in a running mean of the loss, isn't worth compiling.
        _compute_on_pytorch(known, [node])
        return
    # The gradients of one call are mostly read one after the other.
    siblings = [alias() for bundle in bundles if bundle.call.inputs > 1 for alias in bundle.aliases]
    roots = [node, *[handle.node for handle in siblings if type(handle) is Lazy]]
    if len(roots) > 1:
        structure = Structure(roots)
    outputs = [n for n in dict.fromkeys([*roots, *by_products(structure)]) if n.value is None]
    try:
        values = computed(Task(structure, outputs), "a read")
    except Refusal as refusal:
        current().refuse(str(refusal), excused=type(refusal) is NotFinite)
        current().run.fallbacks += 1
        _compute_on_pytorch(structure, outputs)
        return
    for output, value in zip(outputs, values, strict=True):
        output.value = in_layout(value, output.type)


def _needs_gradient(node: Node) -> bool:
    return type(node.call) is Type and node.type.requires_grad and node.spent is None


def _compute_on_pytorch(structure: Structure, outputs: Sequence[Node]) -> None:
    values = structure.evaluate(lambda n: n.snapshot.copy() if n.snapshot else n.value, on_pytorch)
    for node in outputs:
        node.value = node.type.empty().copy_(values[node].detach())


def value_of(node: Node, kept: bool = True) -> Any:
    """Return a real tensor without history. If it may be `kept`, writes to it are watched for."""
    views = []
    while node.base:
        views.append(node)
        maker = node.args[0] if type(node.call) is int else node
        node = maker.args[result_of(node).alias]  # type: ignore[union-attr,index]
    if type(node.call) is Type:
        value = node.snapshot.alias  # type: ignore[union-attr]
    else:
        if node.value is None:
            with usual_context():
                _compute(node)
        value = node.value
        if kept and not node.snapshot:
            node.snapshot = Snapshot(value, type_of(value))
    for view in reversed(views):
        maker, alias = view.args[0] if type(view.call) is int else view, result_of(view).alias  # type: ignore[union-attr]
        args = [value if n == alias else arg.type.empty() for n, arg in enumerate(maker.args)]
        with usual_context():
            value = maker.call.run(args) if view is maker else maker.call.run(args)[view.call]
    return value.detach()


def with_history(node: Node, leaves: Sequence[Any] = (), kept: bool = True) -> Any:
    """Return the value of `node` as PyTorch would print it. No pass can enter its history."""
    value, result = value_of(node, kept), result_of(node)
    if not node.type.requires_grad:
        return value
    with usual_context():
        return with_spent_history(value, result.history if result else "GradientBackward", leaves)


def settle(handle: Lazy) -> bool:
    """Make `handle` real if no gradient can pass through it any more, and say whether it is."""
    leaves = _spent_leaves(handle.node) if handle.node.type.requires_grad else ()
    if leaves is not None:
        make_real(handle, with_history(handle.node, leaves))
    return leaves is not None


def _spent_leaves(top: Node) -> Sequence[Any] | None:
    """Return the leaves of a pass that has freed part of the history of `top`, if one has."""
    nodes, seen = [top], {top}
    for node in nodes:
        if node.spent is not None:
            return node.spent
        if type(node.call) is not Gradient:
            new = [a for a in node.args if a not in seen and (not a.type or a.type.requires_grad)]
            seen.update(new)
            nodes += new
    return None
